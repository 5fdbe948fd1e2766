//! Passes on a process's requests for captures of its whole job.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use sliceprof_core::Spec;
use sliceprof_core::spec::{JobRef, Length, Tracer};
use sliceprof_proto::link::{CaptureQuery, JobCapture};

use super::caller::Caller;
use super::{Door, Refused, answer};

/// An option that this agent does not know is refused, never ignored.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asked {
    request_id: String,
    trigger: Option<String>,
    /// Every process runs the periodic hook, and one capture is wanted.
    only_from_rank_0: bool,
    duration_ns: Option<u64>,
    steps: Option<u32>,
    open_ended: bool,
    logdir: Option<String>,
    hosts: Option<String>,
    min_hosts: Option<String>,
    tracer: Tracer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Until {
    recording: bool,
}

/// Answers with the capture's JSON, or with `null` where it is another rank's to ask.
pub async fn start(
    State(door): State<Arc<Door>>,
    caller: Caller,
    Json(asked): Json<Asked>,
) -> Result<String, Refused> {
    let spec = Spec {
        length: Length::from_fields(
            asked.duration_ns.map(Duration::from_nanos),
            asked.steps,
            None,
            asked.open_ended,
        )?,
        logdir: asked.logdir,
        hosts: asked.hosts.map(|text| text.parse()).transpose()?.unwrap_or_default(),
        min_hosts: asked.min_hosts.map(|text| text.parse()).transpose()?,
        tracer: asked.tracer,
        // The coordinator says which job the process belongs to.
        ..Spec::new(JobRef::Named(String::new()))
    };
    if asked.only_from_rank_0 && caller.identify(&door).await?.1 != 0 {
        return Ok("null".into());
    }
    let request = JobCapture {
        process: Some(caller.process),
        spec: Some(spec.into()),
        request_id: asked.request_id,
        trigger: asked.trigger,
    };
    Ok(answer(door.connect().await?.start_capture(request)).await?.json)
}

pub async fn follow(
    State(door): State<Arc<Door>>,
    caller: Caller,
    Path(id): Path<String>,
    Query(until): Query<Until>,
) -> Result<String, Refused> {
    let query = CaptureQuery { process: Some(caller.process), id, until_recording: until.recording };
    Ok(answer(door.connect().await?.follow_capture(query)).await?.json)
}

pub async fn stop(
    State(door): State<Arc<Door>>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<String, Refused> {
    let query = CaptureQuery { process: Some(caller.process), id, until_recording: false };
    Ok(answer(door.connect().await?.stop_capture(query)).await?.json)
}
