//! Captures that a job asks for. It may follow and stop those, and no others.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use sliceprof_core::capture::{Phase, Record, View};
use sliceprof_core::spec::Length;
use sliceprof_core::{ApiError, Manifest, Reason, Spec};
use sliceprof_proto::link::{CaptureJson, CaptureQuery, JobCapture};
use sliceprof_proto::v1::CaptureSpec;
use tokio::time::{sleep, timeout};

use super::members::{Member, forbidden};
use crate::access::audit;
use crate::engine::{Engine, NewCapture};
use crate::now;

const MAX_WAIT: Duration = Duration::from_secs(5);
/// A profiler starts a little after it is told to, and the job's next lines should be in the trace.
const START_MARGIN: Duration = Duration::from_millis(20);
const MAX_TRIGGER: usize = 200;

pub async fn start(
    engine: &Arc<Engine>,
    member: &Member,
    asked: JobCapture,
) -> Result<CaptureJson, ApiError> {
    let spec = Spec::try_from(CaptureSpec { job: member.job.to_string(), ..asked.spec.unwrap_or_default() })?;
    let caller = member.caller();
    // In a queue it would hold up the job, which waits for an open-ended capture to begin.
    let is_in_the_way = |Record { request, phase, .. }: &Record| {
        request.spec.job == member.job
            && request.caller != caller
            && request.records()
            && *phase <= Phase::Recording
    };
    let is_open_ended = matches!(spec.length, Length::OpenEnded(_));
    if is_open_ended && let Some(Record { request, .. }) = engine.records(is_in_the_way).pop() {
        let message = format!("capture {} by {} is using the job's profilers", request.id, request.caller);
        return Err(ApiError::conflict(message));
    }
    let request_id = Some(asked.request_id).filter(|id| !id.is_empty());
    let trigger =
        asked.trigger.map(|text| text.chars().filter(|c| !c.is_control()).take(MAX_TRIGGER).collect());
    let id = match engine.create(NewCapture { caller, request_id, trigger, spec }).await {
        // Another of its processes was first. Every process runs the same lines, so that must not raise in the rest.
        Err(error) if is_open_ended && error.reason == Some(Reason::JobBusy) => {
            return Err(ApiError::conflict(error.message));
        }
        created => created?,
    };
    json(engine.view(&id).await?)
}

pub async fn follow(engine: &Engine, member: &Member, query: &CaptureQuery) -> Result<CaptureJson, ApiError> {
    check_own(engine, member, &query.id)?;
    let wanted = if query.until_recording { Phase::Recording } else { Phase::Done };
    let mut records = engine.watch(&query.id)?;
    let _ = timeout(MAX_WAIT, records.wait_for(|record| record.phase >= wanted)).await;
    let record = engine.record(&query.id)?;
    if let Some(window) = record.window.filter(|_| record.phase == Phase::Recording) {
        sleep((window.start + START_MARGIN).since(now())).await;
    }
    json(if record.phase == Phase::Done { engine.view(&query.id).await? } else { record.view(&[]) })
}

pub async fn stop(engine: &Engine, member: &Member, id: &str) -> Result<CaptureJson, ApiError> {
    check_own(engine, member, id)?;
    audit(&member.caller(), "stop", &member.job, id);
    json(engine.stop(id).await?)
}

fn check_own(engine: &Engine, member: &Member, id: &str) -> Result<(), ApiError> {
    let request = engine.record(id)?.request;
    if request.spec.job == member.job && request.caller == member.caller() {
        return Ok(());
    }
    Err(forbidden(format!("job {} did not ask for capture {id}; use the command line for it", member.job)))
}

fn json(View { manifest, phase, path, .. }: View) -> Result<CaptureJson, ApiError> {
    #[derive(Serialize)]
    struct Shown {
        #[serde(flatten)]
        manifest: Manifest,
        phase: Phase,
        path: Option<String>,
    }
    let json = serde_json::to_string(&Shown { manifest, phase, path });
    json.map(|json| CaptureJson { json }).map_err(|cause| ApiError::unavailable(cause.to_string()))
}
