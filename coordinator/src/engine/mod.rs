//! Runs captures: admits requests, gives each a driver, and answers questions about them.

mod admit;
mod digests;
mod driver;
mod ended;
mod jobs;
mod late;
mod ledgers;
mod open;
mod resolve;
mod rows;
mod searches;
mod spool_index;
mod spools;
mod submitted;
mod summaries;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sliceprof_core::capture::{
    CaptureError, Event, ExpectedTarget, Phase, Record, Slot, Submission, Target, View,
};
use sliceprof_core::ledger::Incident;
use sliceprof_core::link::StatusReport;
use sliceprof_core::queue::Queue;
use sliceprof_core::spec::{JobRef, Workload};
use sliceprof_core::{ApiError, Spec};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use self::admit::{NewCapture, check_request_id, new_id};
pub use self::spool_index::Spooled;
use crate::Policy;
use crate::metrics::Metrics;
use crate::registry::Registry;
use crate::store::Store;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// Finds the targets of a Kubernetes workload.
#[async_trait::async_trait]
pub trait Workloads: Send + Sync {
    /// Every target that the workload should have, sorted by rank, in bounded time. One that cannot be profiled now
    /// says why in `missing`. A failure with reason `JobNotFound` refuses the request, unless it waits for the job.
    async fn targets(
        &self,
        workload: &Workload,
        spec: &Spec,
        agents: &Registry,
    ) -> Result<Vec<ExpectedTarget>, CaptureError>;

    /// Holds the targets that a workload has declared under `sliceprof run` against its pods, and adds those it lacks.
    async fn account_for_pods(&self, workload: &Workload, targets: &mut Vec<ExpectedTarget>);

    /// The workload of the pod that calls `agent` from `ip`, and that pod's own targets. `None` unless exactly one
    /// pod that `agent` serves has that address. Answers are cached for a few seconds.
    async fn pod_targets(
        &self,
        agent: &str,
        ip: IpAddr,
    ) -> Result<Option<(JobRef, Vec<ExpectedTarget>)>, ApiError>;

    /// The node of the pod that last joined the workload under this host name.
    fn node_of(&self, workload: &Workload, host: &str) -> Option<String>;

    /// Tells the workload's users of an incident, in bounded time.
    async fn publish_incident(&self, workload: &Workload, incident: &Incident);
}

pub struct Engine {
    pub policy: Policy,
    pub store: Arc<dyn Store>,
    pub registry: Registry,
    pub metrics: Arc<Metrics>,
    /// Once cancelled, no new capture is admitted.
    pub shutdown: CancellationToken,
    pub(crate) workloads: Option<Arc<dyn Workloads>>,
    pub(crate) notes: crate::oncall::Notes,
    /// The last time at which the webhook lacked no message.
    pub(crate) paged: tokio::sync::watch::Sender<sliceprof_core::RefInstant>,
    captures: Mutex<HashMap<String, Entry>>,
    queue: Mutex<Queue>,
    admission: tokio::sync::Mutex<()>,
    last_ended: LastEnded,
    pub(crate) digests: digests::Digests,
    spools: spool_index::Spools,
    searches: searches::Searches,
    news: tokio::sync::broadcast::Sender<(JobRef, sliceprof_core::ledger::News)>,
    jobs: jobs::Jobs,
}

#[derive(Clone)]
struct Entry {
    /// As last saved, with progress since.
    record: watch::Receiver<Record>,
    /// Closed once the capture has ended.
    inbox: mpsc::WeakSender<Input>,
}

impl Engine {
    /// Replaces a capture's entry with one that holds nothing but its last record.
    fn remember(&self, record: Record) {
        let id = record.request.id.clone();
        self.searches.consider(&record);
        let entry = Entry { record: watch::channel(record).1, inbox: mpsc::channel(1).0.downgrade() };
        self.captures.lock().insert(id.clone(), entry);
        self.spools.review(id);
    }

    fn entry(&self, id: &str) -> Result<Entry, ApiError> {
        self.captures.lock().get(id).cloned().ok_or_else(|| {
            let message = format!("there is no capture {id:?}, or it has passed its retention; `sliceprof list` shows those kept");
            ApiError::not_found(message)
        })
    }

    /// The capture's record as it changes. The sender is dropped once it has ended.
    pub fn watch(&self, id: &str) -> Result<watch::Receiver<Record>, ApiError> {
        Ok(self.entry(id)?.record)
    }

    pub fn record(&self, id: &str) -> Result<Record, ApiError> {
        Ok(self.watch(id)?.borrow().clone())
    }

    /// The records that `wanted` picks, newest first.
    pub fn records(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let pick = |entry: &Entry| {
            Some(entry.record.borrow()).filter(|record| wanted(record)).map(|record| record.clone())
        };
        let mut records: Vec<_> = self.captures.lock().values().filter_map(pick).collect();
        records.sort_by(|a, b| (b.request.created, &b.request.id).cmp(&(a.request.created, &a.request.id)));
        records
    }

    /// The capture with all its targets.
    pub async fn view(&self, id: &str) -> Result<View, ApiError> {
        match self.ask(id, Input::View).await? {
            Some(view) => Ok(view),
            None => self.ended_view(id).await,
        }
    }

    /// Asks the capture's driver. `None` if the capture has ended.
    async fn ask<T>(
        &self,
        id: &str,
        input: impl FnOnce(oneshot::Sender<T>) -> Input,
    ) -> Result<Option<T>, ApiError> {
        let (reply, answer) = oneshot::channel();
        let asked = async {
            self.tell(id, input(reply)).await;
            answer.await.ok()
        };
        timeout(ANSWER_TIMEOUT, asked).await.map_err(|_| {
            ApiError::unavailable(format!(
                "capture {id} is waiting for the state store or the logdir; try again"
            ))
        })
    }

    /// Waits for the capture to end, which its own deadlines bound.
    pub async fn ended(&self, id: &str) -> Result<View, ApiError> {
        let _ = self.watch(id)?.wait_for(|record| record.phase == Phase::Done).await;
        self.view(id).await
    }

    /// Ends the window early and keeps the data. A capture that is past its window is left as it is.
    pub async fn stop(&self, id: &str) -> Result<View, ApiError> {
        let Record { request, phase, .. } = self.record(id)?;
        let backend = request.spec.backend;
        if phase == Phase::Recording && !backend.abilities().early_stop {
            let message = format!(
                "the {backend} backend cannot be stopped early; wait for the window to end, or cancel"
            );
            return Err(ApiError::precondition(message));
        }
        self.steer(id, Event::Stop).await
    }

    pub async fn cancel(&self, id: &str) -> Result<View, ApiError> {
        self.steer(id, Event::Cancel).await
    }

    async fn steer(&self, id: &str, event: Event) -> Result<View, ApiError> {
        let _ = timeout(ANSWER_TIMEOUT, self.tell(id, Input::Event(event))).await;
        self.view(id).await
    }

    /// Does nothing if the capture has ended. Waits while its driver is behind.
    pub async fn tell(&self, id: &str, input: Input) {
        let inbox = self.captures.lock().get(id).and_then(|entry| entry.inbox.upgrade());
        if let Some(inbox) = inbox {
            let _ = inbox.send(input).await;
        }
    }

    /// Waits until no capture is in flight.
    pub async fn drained(&self) {
        while !self.records(|record| record.phase != Phase::Done).is_empty() {
            sleep(Duration::from_millis(50)).await;
        }
    }
}

pub enum Input {
    Event(Event),
    Report {
        agent: String,
        report: StatusReport,
        summary: Bytes,
    },
    /// The agent came or went. The registry knows which, whatever order these arrive in.
    Presence(String),
    View(oneshot::Sender<View>),
    Submit(Submission, oneshot::Sender<Option<Slot>>),
}

/// The targets of the capture last asked about: a fetch asks once for each. Its lock keeps a reader from meeting an
/// amendment halfway.
#[derive(Default)]
struct LastEnded(tokio::sync::Mutex<(String, Arc<[Target]>)>);
