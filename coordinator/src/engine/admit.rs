//! Whether a request becomes a capture. Every refusal here comes before any profiler is touched.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use sliceprof_core::capture::{Capture, Phase, Record, Request, View};
use sliceprof_core::spec::Length;
use sliceprof_core::time::human;
use sliceprof_core::{ApiError, ErrorCode, Reason, Spec};

use super::Engine;
use super::driver::Driver;
use crate::access::{audit, audit_refusal};
use crate::now;
use crate::store::captures::{self, Chunks};

const MAX_REQUEST_ID: usize = 256;
/// For each tenant.
const MAX_WAITING: usize = 256;
const ID_LENGTH: usize = 12;
/// Without the letters that look like digits.
const ID_ALPHABET: &[u8] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// A request from a caller whose right to the job has been checked.
#[derive(Clone, Debug)]
pub struct NewCapture {
    pub caller: String,
    /// The same caller and id give the same capture, so a door may submit again after any doubt or restart.
    pub request_id: Option<String>,
    /// Why the capture is taken, where no person asked for this one.
    pub trigger: Option<String>,
    pub spec: Spec,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Check,
    /// At the tenant's limit.
    Refuse,
    Queue,
}

impl Engine {
    /// Returns the capture's id once it is durable.
    pub async fn create(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        self.admit(new, Mode::Refuse).await
    }

    /// The same for a caller who is not there to try again: at its tenant's limit the capture waits for its turn.
    pub async fn enqueue(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        self.admit(new, Mode::Queue).await
    }

    /// Prepares every target and records nothing.
    pub async fn check(self: &Arc<Self>, new: NewCapture) -> Result<View, ApiError> {
        let id = self.admit(NewCapture { request_id: None, ..new }, Mode::Check).await?;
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
    pub fn validate(&self, spec: &Spec) -> Result<String, ApiError> {
        spec.validate(&self.policy.limits)?;
        let logdir = self.policy.roots.logdir_for(spec)?.to_string();
        spec.backend.check_logdir(&logdir).map(|()| logdir)
    }

    async fn admit(self: &Arc<Self>, new: NewCapture, mode: Mode) -> Result<String, ApiError> {
        if let Some(id) = self.repeated(&new)? {
            return Ok(id);
        }
        let logdir = self.validate(&new.spec).map_err(|refusal| audit_refusal(&new.caller, refusal))?;
        self.check_job(&new.spec).await?;
        // A task of its own: a caller who hangs up must not leave a capture that is saved but not running.
        let engine = self.clone();
        let accept = async move { engine.accept(new, logdir, mode).await };
        tokio::spawn(accept).await.map_err(|cause| ApiError::unavailable(cause.to_string()))?
    }

    async fn accept(
        self: Arc<Self>,
        new: NewCapture,
        logdir: String,
        mode: Mode,
    ) -> Result<String, ApiError> {
        let _turn = self.admission.lock().await;
        if let Some(id) = self.repeated(&new)? {
            return Ok(id);
        }
        self.check_load(&new, mode)?;
        let dry_run = mode == Mode::Check;
        let NewCapture { caller, request_id, trigger, spec } = new;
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
        let chunks = captures::save(&*self.store, capture.record(), &[], Chunks::default()).await?;
        let request = &capture.record().request;
        audit(&request.caller, if dry_run { "check" } else { "create" }, &request.spec.job, &id);
        Driver::start(self.clone(), capture, chunks).await;
        Ok(id)
    }

    fn repeated(&self, new: &NewCapture) -> Result<Option<String>, ApiError> {
        let Some(request_id) = &new.request_id else { return Ok(None) };
        check_request_id(request_id)?;
        match self.find(&new.caller, request_id).map(|record| record.request) {
            Some(Request { id, spec, .. }) if spec != new.spec => Err(ApiError::new(
                ErrorCode::Conflict,
                format!(
                    "request id {request_id:?} belongs to capture {id}, which has another spec; use a new id"
                ),
            )),
            earlier => Ok(earlier.map(|request| request.id)),
        }
    }

    /// Refuses a job that does not exist, unless the spec waits for it.
    pub async fn check_job(&self, spec: &Spec) -> Result<(), ApiError> {
        match self.targets(spec).await {
            Err(failure) if failure.reason == Reason::JobNotFound && spec.wait_for_job.is_none() => {
                Err(ApiError::new(ErrorCode::NotFound, failure.message))
            }
            Err(failure) if failure.reason == Reason::InvalidSpec => Err(ApiError::invalid(failure.message)),
            _ => Ok(()),
        }
    }

    /// The captures of `tenant` that have not ended.
    pub(super) fn in_flight(&self, tenant: &str) -> impl Iterator<Item = Record> + use<> {
        let is_theirs = |Record { request, .. }: &Record| request.spec.tenant(&request.caller) == tenant;
        self.records(|record| record.phase != Phase::Done && is_theirs(record)).into_iter()
    }

    pub(super) fn at_limit(&self, tenant: &str) -> String {
        let most = self.policy.limits.max_in_flight;
        format!(
            "{tenant} has {most} captures running, which is the limit; let one end, or raise --max-in-flight"
        )
    }

    fn check_load(&self, NewCapture { caller, spec, .. }: &NewCapture, mode: Mode) -> Result<(), ApiError> {
        let (limits, job, tenant) = (&self.policy.limits, &spec.job, spec.tenant(caller));
        let limit = |message| Err(ApiError::new(ErrorCode::Limit, message));
        let is_waiting = |record: &Record| {
            record.round == 0 && (record.note.is_some() || record.request.spec.wait_for_job.is_some())
        };
        let (waiting, running): (Vec<_>, Vec<_>) = self.in_flight(&tenant).partition(is_waiting);
        let may_wait = mode == Mode::Queue
            || spec.wait_for_job.is_some()
            || waiting.iter().any(|record| record.request.spec.job == *job);
        if self.shutdown.is_cancelled() {
            return Err(ApiError::unavailable("the coordinator is shutting down; try again"));
        } else if mode != Mode::Queue && running.len() >= limits.max_in_flight {
            return limit(self.at_limit(&tenant));
        } else if may_wait && waiting.len() >= MAX_WAITING {
            return limit(format!(
                "{tenant} has {MAX_WAITING} captures waiting, which is the limit; cancel some"
            ));
        } else if mode == Mode::Check {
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
            return Err(ApiError::new(ErrorCode::Precondition, message));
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

pub fn check_request_id(request_id: &str) -> Result<(), ApiError> {
    if request_id.len() > MAX_REQUEST_ID {
        return Err(ApiError::invalid(format!(
            "the request id is over {MAX_REQUEST_ID} bytes; use a shorter one"
        )));
    }
    Ok(())
}
