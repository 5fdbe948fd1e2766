//! Spools a trace that a process recorded itself. From there it is delivered like any other.
//!
//! The answer comes only once the trace is stored. Until then the process keeps its file, and may send it again.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use backon::{ConstantBuilder, Retryable};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use sliceprof_core::artifact::Artifacts;
use sliceprof_core::link::SpoolEntry;
use sliceprof_core::spec::Backend;
use sliceprof_core::{ApiError, ErrorCode, HostInstant, Outcome, RefInstant, TargetResult, session_path};
use sliceprof_proto::link::{TraceOffer, TraceSlot};
use sliceprof_proto::v1;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::api::{HttpError, JobApi, answer};
use super::caller::Caller;
use crate::inspect;
use crate::spool::{self, Draft, Key, Spool};
use crate::uplink::FAILOVER_TIMEOUT;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(600);
const OFFER_RETRY: Duration = Duration::from_millis(500);
/// How often to ask whether the coordinator has given the target an outcome without us.
const ASK_EVERY: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Upload {
    label: String,
    backend: Backend,
    all_processes: bool,
    #[serde(default)]
    logdir: String,
    #[serde(default)]
    subfolder: String,
    /// On this host's clock. An XSpace knows better.
    start_ns: i64,
    duration_ns: u64,
    bytes: u64,
    #[serde(default)]
    keep_constants: bool,
}

#[derive(Serialize)]
pub struct Receipt {
    id: String,
    /// The session's folder or URL.
    path: String,
    /// Why the trace was not stored.
    problem: Option<String>,
}

pub async fn receive(
    State(api): State<Arc<JobApi>>,
    caller: Caller,
    Query(upload): Query<Upload>,
    body: Body,
) -> Result<Json<Receipt>, HttpError> {
    // No stranger gets to fill the spool.
    caller.identify(&api).await?;
    let (agent, format) = (&api.agent, upload.backend.format());
    let mut draft = write_draft(&agent.spool, upload.bytes, body).await?;
    draft.keeps_constants = upload.keep_constants;
    let path = draft.file.path().to_owned();
    let scanned = tokio::task::spawn_blocking(move || spool::scan(&path, format)).await;
    let scanned = (scanned.unwrap_or_else(|cause| Err(cause.into())))
        .map_err(|cause| ApiError::invalid(format!("the trace is damaged: {cause}")))?;
    let facts = scanned.as_ref().map(|(facts, _)| facts);

    let clocks = timeout(FAILOVER_TIMEOUT, agent.clock.measure(1)).await;
    let clock = clocks.map_err(|_| ApiError::unavailable("the agent has no link to the coordinator"))?.offset;
    let offer = TraceOffer {
        process: Some(caller.process),
        label: upload.label,
        all_processes: upload.all_processes,
        logdir: upload.logdir,
        subfolder: upload.subfolder,
        backend: v1::Backend::from(upload.backend).into(),
        start: clock
            .to_reference(facts.and_then(|facts| facts.start).unwrap_or(HostInstant(upload.start_ns)))
            .0,
        duration_ns: upload.duration_ns,
        why_empty: facts.and_then(|facts| inspect::check_events(facts).err()).map(|error| error.message),
    };
    let slot = make_offer(&api, &offer).await?;
    let SpoolEntry { capture, round, target, origin } = slot.entry.clone().unwrap_or_default().try_into()?;
    let key = Key { capture, round, target };

    let settled = agent.outbox.settled(&key);
    if slot.result.is_none() && !agent.spool.holds(&key) {
        let artifacts = Artifacts::of_target(&key.target, format);
        let mut result = TargetResult {
            outcome: Outcome::Captured,
            artifacts,
            stopped_on_host: true,
            ..TargetResult::default()
        };
        if let Some(facts) = facts {
            let time_zero = clock.to_host(RefInstant(slot.time_zero));
            inspect::align(facts, time_zero, Duration::from_nanos(upload.duration_ns), &mut result);
        }
        let kept = agent.spool.keep(&key, draft, result.with_clock(clock), scanned, origin).await;
        kept.map_err(|error| ApiError::unavailable(error.message))?;
    }
    let result = tokio::select! {
        Ok(result) = settled => result,
        result = outcome(&api, &offer, slot.clone()) => result?,
    };
    let problem = result.message.filter(|_| result.outcome != Outcome::Captured);
    Ok(Json(Receipt { id: key.capture, path: session_path(&slot.logdir, &slot.session), problem }))
}

async fn write_draft(spool: &Spool, bytes: u64, body: Body) -> Result<Draft, ApiError> {
    let draft = spool.draft(bytes).map_err(|error| ApiError::limit(error.message))?;
    let unwritable = |cause| ApiError::unavailable(spool.unwritable(&cause).message);
    let mut file = tokio::fs::File::from_std(draft.file.reopen().map_err(unwritable)?);
    let (mut body, mut left) = (body.into_data_stream(), bytes);
    while left > 0 {
        let Ok(Some(Ok(chunk))) = timeout(STALL_TIMEOUT, body.next()).await else {
            return Err(ApiError::invalid(format!("the trace broke off {left} bytes before its end")));
        };
        left = (left.checked_sub(chunk.len() as u64)).ok_or_else(|| {
            ApiError::invalid(format!("the trace is longer than the {bytes} bytes announced"))
        })?;
        file.write_all(&chunk).await.map_err(unwritable)?;
    }
    file.flush().await.map_err(unwritable).map(|()| draft)
}

/// Outlasts a coordinator's restart, so that the process does not write a session of its own meanwhile.
async fn make_offer(api: &JobApi, offer: &TraceOffer) -> Result<TraceSlot, ApiError> {
    let call = || async { answer(api.connect().await?.join_session(offer.clone())).await };
    let mut first_failure = None;
    let may_pass = |error: &ApiError| {
        error.kind == ErrorCode::Unavailable
            && first_failure.get_or_insert_with(Instant::now).elapsed() < FAILOVER_TIMEOUT
    };
    call.retry(ConstantBuilder::new().with_delay(OFFER_RETRY).without_max_times()).when(may_pass).await
}

/// The outcome as the coordinator has it.
async fn outcome(api: &JobApi, offer: &TraceOffer, mut slot: TraceSlot) -> Result<TargetResult, ApiError> {
    let (began, session) = (Instant::now(), slot.session.clone());
    loop {
        if slot.session != session {
            return Err(ApiError::unavailable(format!(
                "the coordinator has lost session {session}; try again"
            )));
        } else if let Some(result) = slot.result {
            return Ok(result.into());
        } else if began.elapsed() > DELIVERY_TIMEOUT {
            let message = format!("it is not in session {session} yet; the agent has it, and keeps trying");
            return Ok(TargetResult::failure(Outcome::Undelivered, message));
        }
        tokio::time::sleep(ASK_EVERY).await;
        slot = make_offer(api, offer).await.unwrap_or(slot);
    }
}
