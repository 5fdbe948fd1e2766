//! The real coordinator, agents and client in one process, on paused time, with parts that fail on demand.
//!
//! ```ignore
//! #[tokio::test(start_paused = true)]
//! async fn a_day_without_a_logdir_loses_nothing() {
//!     let rig = Rig::start(Setup::default()).await;
//!     let id = rig.recording(window(2 * SECOND)).await;
//!     rig.bucket.health.set(Health::Failing);
//!     pass(DAY).await;
//!     rig.bucket.health.set(Health::Up);
//!     assert_eq!(rig.fetch(&id).await.outcomes(), [Captured, Captured]);
//! }
//! ```
//!
//! Only the profilers, the state store, the bucket, the network and the wall clocks are simulated. The spools are real
//! folders. `RIG_LOG=debug` prints the logs, stamped with the rig's time.
#![cfg(test)]

mod bucket;
mod coordinator;
mod health;
mod host;
mod network;
mod profiler;
mod scenarios;
mod simulation;
mod store;
mod time;

use std::time::Duration;

use futures::future::join_all;
use sliceprof_client::{Client, Quiet, Stub, fetch, request_id_or_new};
use sliceprof_coordinator::{Policy, Roots};
use sliceprof_core::capture::{Phase, Timing, View};
use sliceprof_core::spec::{Length, Limits};
use sliceprof_core::{ApiError, ErrorCode, Outcome, Spec};
use sliceprof_proto::v1;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use self::bucket::Bucket;
use self::coordinator::Coordinator;
use self::host::Host;
use self::network::Link;
use self::store::StateStore;
use self::time::{DAY, HOUR, MILLISECOND};

const JOB: &str = "train";

/// As the flags' defaults are, but for the spools, which outlast an outage of days.
pub struct Setup {
    pub hosts: u32,
    /// Agents send their traces through the coordinator, as to a logdir on its disk.
    pub relay: bool,
    pub timing: Timing,
    pub history: usize,
    pub retention: Duration,
    /// Of the network each way, and of a commit to the store.
    pub latency: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            hosts: 2,
            relay: false,
            timing: Timing::default(),
            history: 1000,
            retention: 30 * DAY,
            latency: MILLISECOND,
        }
    }
}

impl Setup {
    /// Waiting out the usual hour costs seconds of CPU.
    pub fn with_delivery_timeout(delivery_timeout: Duration) -> Self {
        Self { timing: Timing { delivery_timeout, ..Timing::default() }, ..Self::default() }
    }
}

pub struct Rig {
    pub coordinator: Coordinator,
    pub hosts: Vec<Host>,
    pub store: StateStore,
    pub bucket: Bucket,
    pub client: Client,
    pub client_link: Link,
    _state_dirs: TempDir,
}

/// A capture as `fetch` left it in an empty logdir.
pub struct Fetched {
    pub view: View,
    pub logdir: Bucket,
}

pub trait Outcomes {
    fn outcomes(&self) -> Vec<Outcome>;
}

impl Outcomes for View {
    fn outcomes(&self) -> Vec<Outcome> {
        self.manifest.targets.iter().map(|target| target.outcome).collect()
    }
}

impl Outcomes for Fetched {
    fn outcomes(&self) -> Vec<Outcome> {
        self.view.outcomes()
    }
}

pub fn window(duration: Duration) -> Spec {
    Spec { length: Length::Duration(duration), ..Spec::new(JOB.parse().unwrap()) }
}

impl Rig {
    /// Returns once every agent is connected.
    pub async fn start(setup: Setup) -> Self {
        time::log_if_asked();
        let (store, bucket) = (StateStore::new(setup.latency.max(MILLISECOND)), Bucket::default());
        let policy = Policy {
            on_call: Default::default(),
            roots: Roots::new(bucket::URL, &[]).unwrap(),
            limits: Limits::default(),
            timing: setup.timing,
            retention: setup.retention,
            history: setup.history,
            stall_after: Duration::ZERO,
        };
        let coordinator = Coordinator::new(policy, store.clone(), bucket.clone());
        coordinator.start();
        // In memory where that can be had: agents flush their spools.
        let state_dirs = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let host = |rank| {
            Host::new(rank, &setup, state_dirs.path(), coordinator.link(setup.latency), bucket.clone())
        };
        let hosts: Vec<_> = (0..setup.hosts).map(host).collect();
        join_all(hosts.iter().map(Host::start)).await;
        let client_link = coordinator.link(setup.latency);
        let client = Client::new(client_link.dialer(), None);
        let rig = Self { coordinator, hosts, store, bucket, client, client_link, _state_dirs: state_dirs };
        rig.all_connected().await;
        rig
    }

    pub async fn all_connected(&self) {
        let connected = async {
            loop {
                sleep(200 * MILLISECOND).await;
                let jobs = self.client.call(Stub::list_jobs, v1::ListJobsRequest::default()).await;
                if jobs.is_ok_and(|all| all.jobs.iter().any(|job| job.connected as usize == self.hosts.len()))
                {
                    return;
                }
            }
        };
        timeout(HOUR, connected).await.expect("the agents do not connect");
    }

    /// Submits `spec` as the CLI does, and again with the same request id for as long as the coordinator is away.
    pub async fn submit(&self, spec: Spec) -> Result<String, ApiError> {
        let request_id = request_id_or_new(None);
        loop {
            match self.client.create(&spec, Some(&request_id)).await {
                Err(error) if error.kind == ErrorCode::Unavailable => {}
                answer => return answer.map(|view| view.manifest.id),
            }
        }
    }

    /// Starts a capture, and returns its id a moment after its window has opened.
    pub async fn recording(&self, spec: Spec) -> String {
        let id = self.submit(spec).await.unwrap();
        self.reached(&id, Phase::Recording).await.unwrap();
        sleep(500 * MILLISECOND).await;
        id
    }

    pub async fn reached(&self, id: &str, phase: Phase) -> Result<View, ApiError> {
        let reached = self.client.watch(id, |view| view.is_some_and(|view| view.phase >= phase));
        timeout(3 * HOUR, reached)
            .await
            .unwrap_or_else(|_| Err(ApiError::unavailable(format!("it is never {phase}"))))
    }

    pub async fn ended(&self, id: &str) -> View {
        self.reached(id, Phase::Done).await.unwrap()
    }

    pub async fn capture(&self, spec: Spec) -> View {
        self.ended(&self.submit(spec).await.unwrap()).await
    }

    /// `sliceprof fetch`.
    pub async fn fetch(&self, id: &str) -> Fetched {
        let logdir = Bucket::default();
        let view = fetch(&self.client, self.ended(id).await, &logdir.as_logdir(), &Quiet).await.unwrap();
        Fetched { view, logdir }
    }
}
