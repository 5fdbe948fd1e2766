//! Passes on a process's requests for captures of its whole job.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use sliceprof_core::Spec;
use sliceprof_core::spec::{JobRef, Length, Tracer};
use sliceprof_proto::link::{CaptureQuery, JobCapture};

use super::api::{HttpError, JobApi, answer};
use super::caller::Caller;

/// An option that this agent does not know is refused, never ignored.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CaptureOptions {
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
    State(api): State<Arc<JobApi>>,
    caller: Caller,
    Json(options): Json<CaptureOptions>,
) -> Result<String, HttpError> {
    let spec = Spec {
        length: Length::from_fields(
            options.duration_ns.map(Duration::from_nanos),
            options.steps,
            None,
            options.open_ended,
        )?,
        logdir: options.logdir,
        hosts: options.hosts.map(|text| text.parse()).transpose()?.unwrap_or_default(),
        min_hosts: options.min_hosts.map(|text| text.parse()).transpose()?,
        tracer: options.tracer,
        // The coordinator says which job the process belongs to.
        ..Spec::new(JobRef::Named(String::new()))
    };
    if options.only_from_rank_0 && caller.identify(&api).await?.1 != 0 {
        return Ok("null".into());
    }
    let request = JobCapture {
        process: Some(caller.process),
        spec: Some(spec.into()),
        request_id: options.request_id,
        trigger: options.trigger,
    };
    Ok(answer(api.connect().await?.start_capture(request)).await?.json)
}

pub async fn follow(
    State(api): State<Arc<JobApi>>,
    caller: Caller,
    Path(id): Path<String>,
    Query(until): Query<Until>,
) -> Result<String, HttpError> {
    let query = CaptureQuery { process: Some(caller.process), id, until_recording: until.recording };
    Ok(answer(api.connect().await?.follow_capture(query)).await?.json)
}

pub async fn stop(
    State(api): State<Arc<JobApi>>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<String, HttpError> {
    let query = CaptureQuery { process: Some(caller.process), id, until_recording: false };
    Ok(answer(api.connect().await?.stop_capture(query)).await?.json)
}
