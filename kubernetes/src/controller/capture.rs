//! A ProfileCapture's life: submit it once, follow it to its end, and delete it when its time is up.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::DynamicObject;
use kube::runtime::events::EventType;
use sliceprof_core::capture::Phase;
use sliceprof_core::{ApiError, ErrorCode, Outcome, Reason};
use tokio::time::{sleep, timeout};

use super::{Census, Object, STATUS_PACE, reason_for};
use crate::crd::ProfileCaptureSpec;
use crate::crd::status::CaptureStatus;
use sliceprof_coordinator::Leader;
use sliceprof_coordinator::NewCapture;

/// A kubelet needs a moment to report what ended a process.
const KUBELET_LAG: Duration = Duration::from_secs(2);

pub fn is_at_rest(object: &DynamicObject) -> bool {
    !object.data["status"]["completionTime"].is_null()
        && object.data["spec"]["ttlSecondsAfterFinished"].is_null()
}

pub async fn tend(service: &Leader, object: &mut Object) -> Result<(), ApiError> {
    let (spec, mut status) = (object.spec::<ProfileCaptureSpec>(), object.status::<CaptureStatus>()?);
    if status.completion_time.is_none() {
        status = match capture_id(service, object, &spec, &status).await {
            Ok(id) => {
                follow(service, object, &id, spec.as_ref().is_ok_and(|spec| spec.stop == Some(true))).await?
            }
            Err(NotRun::Ever { reason, message }) => status.failed(&reason, &message),
            Err(NotRun::Yet(refusal)) => {
                object.set_status(&CaptureStatus::waiting(&reason_for(&refusal), &refusal.message)).await?;
                return Err(refusal);
            }
        };
        object.set_status(&status).await?;
        let place = status.path.as_ref().map(|path| format!("; the session is {path}"));
        let note = [status.message.clone(), place].into_iter().flatten().collect::<String>();
        match &status.reason {
            Some(reason) => object.announce(EventType::Warning, reason, &note).await,
            None => object.announce(EventType::Normal, "Succeeded", &note).await,
        }
    }
    if let Some((ended, ttl)) =
        status.completion_time.zip(spec.ok().and_then(|spec| spec.ttl_seconds_after_finished))
    {
        let age = Timestamp::now().duration_since(ended.0).try_into().unwrap_or_default();
        sleep(Duration::from_secs(ttl.into()).saturating_sub(age)).await;
        object.delete().await?;
    }
    Ok(())
}

enum NotRun {
    Yet(ApiError),
    Ever { reason: String, message: String },
}

impl From<ApiError> for NotRun {
    fn from(refusal: ApiError) -> Self {
        match refusal.kind {
            ErrorCode::Unavailable | ErrorCode::Limit => Self::Yet(refusal),
            _ => Self::Ever { reason: reason_for(&refusal), message: refusal.message },
        }
    }
}

/// The object's one capture, which is created only if there has never been one.
async fn capture_id(
    service: &Leader,
    object: &Object,
    spec: &Result<ProfileCaptureSpec, ApiError>,
    status: &CaptureStatus,
) -> Result<String, NotRun> {
    if let Some(record) = service.engine.find(&object.caller(), &object.uid()) {
        return Ok(record.request.id);
    } else if let Some(id) = &status.capture_id {
        let message = format!(
            "the coordinator no longer knows capture {id}, and will not record it again; any traces are still in the \
             logdir. Create another ProfileCapture, and give the coordinator a volume or etcd for its state"
        );
        return Err(NotRun::Ever { reason: "StateLost".into(), message });
    }
    let ProfileCaptureSpec { request, stop, .. } = spec.as_ref().map_err(ApiError::clone)?;
    if *stop == Some(true) {
        let message = "it was stopped before it started; create it without spec.stop".into();
        return Err(NotRun::Ever { reason: Reason::Cancelled.to_string(), message });
    }
    let spec = request.to_spec(object.namespace())?;
    let submission =
        NewCapture { caller: object.caller(), request_id: Some(object.uid()), trigger: None, spec };
    Ok(service.engine.enqueue(submission).await?)
}

/// Writes the status as the capture runs, and gives the last one.
async fn follow(
    service: &Leader,
    object: &mut Object,
    id: &str,
    stop: bool,
) -> Result<CaptureStatus, ApiError> {
    if stop {
        match service.engine.stop(id).await {
            Err(refusal) if refusal.kind == ErrorCode::Precondition => {
                object.announce(EventType::Warning, "CannotStop", &refusal.message).await;
            }
            stopped => drop(stopped?),
        }
    }
    let mut records = service.engine.watch(id)?;
    loop {
        let view = records.borrow_and_update().view(&[]);
        if view.phase == Phase::Done {
            break;
        }
        let (before, status) = (object.status::<CaptureStatus>()?, CaptureStatus::running(&view));
        object.set_status(&status).await?;
        if before.capture_id.is_none() {
            object
                .announce(EventType::Normal, "Accepted", &format!("capture {id} of {}", view.spec.job))
                .await;
        }
        if view.phase == Phase::Recording && before.phase != status.phase {
            object
                .announce(EventType::Normal, "Recording", &format!("{} targets", view.tally.expected))
                .await;
        }
        if records.changed().await.is_err() {
            break;
        }
        let _ = timeout(STATUS_PACE, records.wait_for(|record| record.phase != view.phase)).await.map(drop);
    }

    let view = service.engine.ended(id).await?;
    let is_cut_short = |outcome| matches!(outcome, Outcome::Lost | Outcome::TimedOut);
    let start = view.manifest.window.as_ref().and_then(|window| window.start.parse().ok());
    let mut upsets = HashMap::new();
    if let Some(start) =
        start.filter(|_| view.manifest.targets.iter().any(|target| is_cut_short(target.outcome)))
    {
        sleep(KUBELET_LAG).await;
        upsets = object.cluster.discovery.upsets(&view.spec, start).await;
    }
    Ok(CaptureStatus::ended(&view, &upsets))
}

/// Cancels the captures whose object is gone.
pub async fn sweep(service: &Leader, census: &Census) {
    let orphans = service.engine.records(|record| {
        record.phase < Phase::Cancelling
            && census.has_lost(&record.request.caller, record.request.request_id.as_deref())
    });
    for request in orphans.into_iter().map(|record| record.request) {
        sliceprof_coordinator::access::audit(&request.caller, "cancel", &request.spec.job, &request.id);
        if let Err(refusal) = service.engine.cancel(&request.id).await {
            tracing::warn!(capture = request.id, "cannot cancel it yet: {refusal}");
        }
    }
}
