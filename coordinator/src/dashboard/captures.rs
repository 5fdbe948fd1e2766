//! Taking a capture from the page, following it, and showing what it found.

use axum::extract::{Query, Request, State};
use axum::http::header;
use axum::response::{Html, IntoResponse};
use serde::Deserialize;
use serde_json::json;
use sliceprof_core::capture::{Phase, Record, View};
use sliceprof_core::spec::{Backend, JobRef, Length};
use sliceprof_core::{ApiError, Spec};
use sliceprof_logdir::Session;
use sliceprof_report::SessionSummary;
use tokio::runtime::Handle;

use super::requests::{Answer, Dashboard, Shared, Viewer};
use super::views::{capture_row, merged};
use crate::access::audit;
use crate::engine::NewCapture;
use crate::http::read_json;

const STEPS: u32 = 5;
/// A full report reads every trace. A larger capture is for the command line, not for the process that watches jobs.
const MAX_REPORT_HOSTS: u32 = 256;
const MAX_REPORT_BYTES: u64 = 1 << 30;
/// The report brings its own script, so it runs as a site of its own, with no way out.
const REPORT_POLICY: &str = "sandbox allow-scripts; default-src 'none'; style-src 'unsafe-inline'; \
    script-src 'unsafe-inline'; frame-ancestors 'none'";

pub(super) async fn take(State(dashboard): Shared, viewer: Viewer, request: Request) -> Answer {
    #[derive(Deserialize)]
    struct Wanted {
        job: JobRef,
        is_stacks: bool,
    }
    let Wanted { job, is_stacks } = read_json(request).await.map_err(ApiError::invalid)?;
    viewer.caller.check(&job).await?;
    let spec = match is_stacks {
        true => Spec { backend: Backend::Stacks, ..Spec::new(job) },
        false => Spec { length: Length::Steps { count: STEPS, max_step_time: None }, ..Spec::new(job) },
    };
    let new = NewCapture { caller: viewer.caller.name.clone(), request_id: None, trigger: None, spec };
    viewer.answer(json!({"id": dashboard.service.engine.create(new).await?}).to_string())
}

#[derive(Deserialize)]
pub(super) struct Chosen {
    id: String,
}

async fn allowed(dashboard: &Dashboard, viewer: &Viewer, id: &str) -> Result<Record, ApiError> {
    let record = dashboard.service.engine.record(id)?;
    viewer.caller.check(&record.request.spec.job).await.map(|()| record)
}

pub(super) async fn show(
    State(dashboard): Shared,
    viewer: Viewer,
    Query(Chosen { id }): Query<Chosen>,
) -> Answer {
    let record = allowed(&dashboard, &viewer, &id).await?;
    let View { manifest, path, .. } = record.view(&[]);
    let engine = &dashboard.service.engine;
    let more = json!({
        "summary": engine.digests.read(&engine.policy.roots, &record).await,
        "has_report": report_path(&record).is_some(),
        "path": path,
        "trigger": manifest.trigger,
        "caller": manifest.requested_by,
        "warnings": manifest.warnings,
    });
    viewer.answer(merged(capture_row(&record), more).to_string())
}

fn report_path(record: &Record) -> Option<String> {
    let is_small = record.tally.captured <= MAX_REPORT_HOSTS && record.tally.bytes <= MAX_REPORT_BYTES;
    let has_traces = record.phase == Phase::Done && record.request.spec.backend.abilities().steps;
    record.view(&[]).path.filter(|_| is_small && has_traces)
}

pub(super) async fn full_report(
    State(dashboard): Shared,
    viewer: Viewer,
    Query(Chosen { id }): Query<Chosen>,
) -> Answer {
    let record = allowed(&dashboard, &viewer, &id).await?;
    let remedy = format!("try `sliceprof fetch {id} --logdir logs && sliceprof report logs`");
    let path = report_path(&record)
        .ok_or_else(|| ApiError::precondition(format!("capture {id} has no page here; {remedy}")))?;
    dashboard.service.engine.policy.roots.open(&record.request.logdir)?;
    audit(&viewer.caller.name, "report", &record.request.spec.job, &id);
    let turn = dashboard.reading.clone().acquire_owned().await;
    let page = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        Handle::current().block_on(render(&path, &id))
    });
    let page = page.await.unwrap_or_else(|cause| Err(cause.into()));
    let page = page.map_err(|cause| ApiError::not_found(format!("{cause}; {remedy}")))?;
    Ok(([(header::CONTENT_SECURITY_POLICY, REPORT_POLICY)], Html(page)).into_response())
}

async fn render(path: &str, id: &str) -> Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>> {
    let session = Session::find(path).await?;
    // Without its manifest, the folders beside it would be read too, and they may be another's.
    if !matches!(session.manifest(), Ok(Some(manifest)) if manifest.id == id) {
        return Err("the session has lost its manifest".into());
    }
    let mut page = Vec::new();
    SessionSummary::read(session, None).await?.write_html(&mut page).await?;
    Ok(page)
}
