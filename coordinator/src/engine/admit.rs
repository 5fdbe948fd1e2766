//! Whether a request becomes a capture. Every refusal here comes before any profiler is touched.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use sliceprof_core::capture::{Capture, Phase, Record, Request, View};
use sliceprof_core::spec::Length;
use sliceprof_core::time::human;
use sliceprof_core::{Reason, Refusal, RefusalKind, Spec};

use super::Engine;
use super::driver::Driver;
use crate::access::audit;
use crate::now;
use crate::store::captures::{self, Shelf};

const LONGEST_REQUEST_ID: usize = 256;
const ID_LENGTH: usize = 12;
/// Without the letters that look like digits.
const ID_ALPHABET: &[u8] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// A request from a caller whose right to the job has been checked.
#[derive(Clone, Debug)]
pub struct Submission {
    pub caller: String,
    /// The same caller and id give the same capture, so a door may submit again after any doubt or restart.
    pub request_id: Option<String>,
    /// Why the capture is taken, where no person asked for this one.
    pub trigger: Option<String>,
    pub spec: Spec,
}

impl Engine {
    /// Returns the capture's id once it is durable.
    pub async fn create(self: &Arc<Self>, submission: Submission) -> Result<String, Refusal> {
        self.admit(submission, false).await
    }

    /// Prepares every target and records nothing.
    pub async fn check(self: &Arc<Self>, submission: Submission) -> Result<View, Refusal> {
        let id = self.admit(Submission { request_id: None, ..submission }, true).await?;
        let view = self.ended(&id).await?;
        self.forget(&id).await.map(|()| view)
    }

    /// The capture that `caller` made with `request_id`, while it is kept.
    pub fn find(&self, caller: &str, request_id: &str) -> Option<Record> {
        self.records(|record| {
            record.request.caller == caller && record.request.request_id.as_deref() == Some(request_id)
        })
        .pop()
    }

    /// The checks that depend on nothing but the spec and the operator's policy. Gives the logdir.
    pub fn validate(&self, spec: &Spec) -> Result<String, Refusal> {
        spec.validate(&self.policy.limits)?;
        let logdir = self.policy.roots.logdir_for(spec)?.to_string();
        spec.backend.check_logdir(&logdir).map(|()| logdir)
    }

    async fn admit(self: &Arc<Self>, submission: Submission, dry_run: bool) -> Result<String, Refusal> {
        if let Some(id) = self.repeated(&submission)? {
            return Ok(id);
        }
        let logdir = self.validate(&submission.spec)?;
        self.check_job(&submission.spec).await?;
        // A task of its own: a caller who hangs up must not leave a capture that is saved but not running.
        let engine = self.clone();
        let accept = async move { engine.accept(submission, logdir, dry_run).await };
        tokio::spawn(accept).await.map_err(|cause| Refusal::unavailable(cause.to_string()))?
    }

    async fn accept(
        self: Arc<Self>,
        submission: Submission,
        logdir: String,
        dry_run: bool,
    ) -> Result<String, Refusal> {
        let _turn = self.admission.lock().await;
        if let Some(id) = self.repeated(&submission)? {
            return Ok(id);
        }
        self.check_load(&submission.spec, dry_run)?;
        let Submission { caller, request_id, trigger, spec } = submission;
        let created = now();
        let (id, session) = loop {
            let id = new_id();
            let session = format!("{}_{}", created.timestamp().strftime("%Y_%m_%d_%H_%M_%S"), &id[..4]);
            if self.records(|record| record.request.session == session).is_empty() {
                break (id, session);
            }
        };
        let request =
            Request { id: id.clone(), session, caller, request_id, trigger, spec, logdir, created, dry_run };
        let capture = Capture::new(request, self.policy.timing);
        let shelf = captures::save(&*self.store, capture.record(), &[], Shelf::default()).await?;
        let request = &capture.record().request;
        audit(&request.caller, if dry_run { "check" } else { "create" }, &request.spec.job, &id);
        Driver::start(self.clone(), capture, shelf).await;
        Ok(id)
    }

    fn repeated(&self, submission: &Submission) -> Result<Option<String>, Refusal> {
        let Some(request_id) = &submission.request_id else { return Ok(None) };
        check_request_id(request_id)?;
        match self.find(&submission.caller, request_id).map(|record| record.request) {
            Some(Request { id, spec, .. }) if spec != submission.spec => Err(Refusal::new(
                RefusalKind::Conflict,
                format!(
                    "request id {request_id:?} belongs to capture {id}, which has another spec; use a new id"
                ),
            )),
            earlier => Ok(earlier.map(|request| request.id)),
        }
    }

    /// Refuses a job that does not exist, unless the spec waits for it.
    pub async fn check_job(&self, spec: &Spec) -> Result<(), Refusal> {
        match self.targets(spec).await {
            Err(failure) if failure.reason == Reason::JobNotFound && spec.wait_for_job.is_none() => {
                Err(Refusal::new(RefusalKind::NotFound, failure.message))
            }
            Err(failure) if failure.reason == Reason::InvalidSpec => Err(Refusal::invalid(failure.message)),
            _ => Ok(()),
        }
    }

    fn check_load(&self, spec: &Spec, dry_run: bool) -> Result<(), Refusal> {
        let (limits, job) = (&self.policy.limits, &spec.job);
        let limit = |message| Err(Refusal::new(RefusalKind::Limit, message));
        if self.shutdown.is_cancelled() {
            return Err(Refusal::unavailable("the coordinator is shutting down; try again"));
        } else if self.metrics.in_flight.get() >= limits.max_in_flight.try_into().unwrap_or(i64::MAX) {
            let most = limits.max_in_flight;
            return limit(format!(
                "{most} captures are in flight, which is the limit; wait for one to end, or raise --max-in-flight"
            ));
        } else if dry_run {
            return Ok(());
        }
        let of_job = |record: &Record| record.request.spec.job == *job && !record.request.dry_run;
        let is_open = |record: &Record| {
            matches!(record.request.spec.length, Length::OpenEnded(_))
                && record.phase <= Phase::Recording
                && !record.stopped
        };
        if let Some(Record { request: Request { id, .. }, .. }) =
            self.records(|record| of_job(record) && is_open(record)).pop()
        {
            let message = format!(
                "capture {id} of {job} is already started and open-ended; `sliceprof stop {id}` first"
            );
            return Err(Refusal::new(RefusalKind::Precondition, message));
        }
        let age = |record: &Record| now().since(record.request.created);
        match self.records(|record| of_job(record) && age(record) < limits.min_gap).first() {
            Some(recent) => limit(format!(
                "capture {} of {job} is within the least gap of {} (--min-gap); try again in {}",
                recent.request.id,
                human(limits.min_gap),
                human(limits.min_gap.saturating_sub(age(recent)))
            )),
            None => Ok(()),
        }
    }
}

pub fn new_id() -> String {
    (0..ID_LENGTH)
        .filter_map(|_| ID_ALPHABET.choose(&mut rand::rng()))
        .map(|byte| char::from(*byte))
        .collect()
}

pub fn check_request_id(request_id: &str) -> Result<(), Refusal> {
    if request_id.len() > LONGEST_REQUEST_ID {
        return Err(Refusal::invalid(format!(
            "the request id is over {LONGEST_REQUEST_ID} bytes; use a shorter one"
        )));
    }
    Ok(())
}
