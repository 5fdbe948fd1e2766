//! Whether a request becomes a capture. Every refusal here comes before any profiler is touched.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use sliceprof_core::admission::AtLimit;
use sliceprof_core::capture::{Capture, Kind, Record, Request, View};
use sliceprof_core::spec::Backend;
use sliceprof_core::{ApiError, Reason, Spec};

use super::Engine;
use super::driver::Driver;
use crate::access::{audit, audit_refusal};
use crate::now;
use crate::store::captures::{self, Chunks};

const MAX_REQUEST_ID: usize = 256;
const ID_LENGTH: usize = 12;
/// Without the letters that look like digits.
const ID_ALPHABET: &[u8] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// A request from a caller whose right to the job has been checked.
#[derive(Clone, Debug)]
pub struct NewCapture {
    pub caller: String,
    /// The same caller and id give the same capture, so a caller may submit again after any doubt or restart.
    pub request_id: Option<String>,
    /// Why the capture is taken, where no person asked for this one.
    pub trigger: Option<String>,
    pub spec: Spec,
}

impl From<NewCapture> for Request {
    /// It gets its id, session and logdir when it is admitted.
    fn from(NewCapture { caller, request_id, trigger, spec }: NewCapture) -> Self {
        Self { caller, request_id, trigger, ..Self::new(String::new(), spec, now()) }
    }
}

impl Engine {
    /// Returns the capture's id once it is durable.
    pub async fn create(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        self.admit(new.into(), AtLimit::Refuse).await
    }

    /// The same for a caller who is not there to try again: at its tenant's limit the capture waits for its turn.
    pub async fn enqueue(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        self.admit(new.into(), AtLimit::Queue).await
    }

    /// The same for the slow-step trigger, which counts its own captures.
    pub(super) async fn trigger(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        self.admit(Request { kind: Kind::Triggered, ..new.into() }, AtLimit::Refuse).await
    }

    /// Prepares every target and records nothing.
    pub async fn check(self: &Arc<Self>, new: NewCapture) -> Result<View, ApiError> {
        let id =
            self.admit(Request { request_id: None, dry_run: true, ..new.into() }, AtLimit::Refuse).await?;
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

    async fn admit(self: &Arc<Self>, mut request: Request, at_limit: AtLimit) -> Result<String, ApiError> {
        if request.spec.backend == Backend::default() && request.kind != Kind::Triggered {
            request.spec.backend = self.default_backend(&request.spec.job);
        }
        if let Some(id) = self.repeated(&request)? {
            return Ok(id);
        }
        let logdir = self.validate(&request.spec).map_err(|error| audit_refusal(&request.caller, error))?;
        self.check_job(&request.spec).await?;
        self.admitting(async move |engine| {
            if let Some(id) = engine.repeated(&request)? {
                return Ok(id);
            }
            let created = now();
            let (id, session) = loop {
                let id = new_id();
                let prefix = request.spec.backend.session_prefix();
                let session = format!("{prefix}{}_{}", created.session_stamp(), &id[..4]);
                if engine.records(|record| record.request.session == session).is_empty() {
                    break (id, session);
                }
            };
            let request = Request { id: id.clone(), session, logdir, created, ..request };
            let pace = engine.read_ledger(&request.spec.job, |ledger| ledger.current_pace(created)).flatten();
            engine
                .start(Capture::new(request, engine.policy.timing).with_pace(pace), at_limit)
                .await
                .map(|()| id)
        })
        .await
    }

    /// Runs `admit` alone, so that limits and request ids cannot race, and in a task of its own, so that a caller
    /// who hangs up leaves no capture that is saved but not running.
    pub(super) async fn admitting<T: Send + 'static, F: Future<Output = Result<T, ApiError>> + Send>(
        self: &Arc<Self>,
        admit: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) -> Result<T, ApiError> {
        let engine = self.clone();
        let alone = async move {
            let _turn = engine.admission.lock().await;
            admit(engine.clone()).await
        };
        tokio::spawn(alone).await.map_err(|cause| ApiError::unavailable(cause.to_string()))?
    }

    pub(super) async fn start(self: &Arc<Self>, capture: Capture, at_limit: AtLimit) -> Result<(), ApiError> {
        let (request, limits) = (&capture.record().request, &self.policy.limits);
        if self.shutdown.is_cancelled() {
            return Err(ApiError::unavailable("the coordinator is shutting down; try again"));
        }
        limits.admit(request, at_limit, &self.records(|other| limits.bears_on(request, other)))?;
        let chunks =
            captures::save(&*self.store, capture.record(), capture.targets(), &Chunks::default()).await?;
        audit(
            &request.caller,
            if request.dry_run { "check" } else { "create" },
            &request.spec.job,
            &request.id,
        );
        Driver::start(self.clone(), capture, chunks).await;
        Ok(())
    }

    fn repeated(&self, request: &Request) -> Result<Option<String>, ApiError> {
        let Some(request_id) = &request.request_id else { return Ok(None) };
        check_request_id(request_id)?;
        match self.find(&request.caller, request_id).map(|record| record.request) {
            Some(Request { id, spec, .. }) if !spec.came_from(&request.spec) => {
                Err(ApiError::conflict(format!(
                    "request id {request_id:?} belongs to capture {id}, which has another spec; use a new id"
                )))
            }
            earlier => Ok(earlier.map(|request| request.id)),
        }
    }

    /// Refuses a job that does not exist, unless the spec waits for it.
    pub async fn check_job(&self, spec: &Spec) -> Result<(), ApiError> {
        match self.targets(spec).await {
            Err(failure)
                if failure.reason == Reason::JobNotFound
                    && (spec.wait_for_job.is_none() || failure.is_final) =>
            {
                Err(ApiError::not_found(failure.message).because(failure.reason))
            }
            Err(failure) if failure.reason == Reason::InvalidSpec => Err(ApiError::invalid(failure.message)),
            _ => Ok(()),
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
