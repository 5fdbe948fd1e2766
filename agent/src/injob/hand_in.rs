//! Takes a trace that a process recorded itself to the session that it shares with the job's other processes.
//!
//! The answer comes only once the trace is stored. Until then the process keeps its file, and may send it again.

use std::io::BufReader;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use sliceprof_core::link::{Status, StatusReport, TraceStats};
use sliceprof_core::spec::Backend;
use sliceprof_core::{ApiError, ErrorCode, HostInstant, Outcome, RefInstant, TargetResult};
use sliceprof_logdir::{Hasher, Location, Stored};
use sliceprof_proto::link::hand_in_part::{Begin, Part};
use sliceprof_proto::link::{HandInPart, Process, Seat, SessionQuery};
use sliceprof_proto::{error_from_status, v1};
use sliceprof_trace::xspace;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::caller::Caller;
use super::{Client, Door, Refused, answer};
use crate::deliver::chunks;
use crate::spool::{Draft, Spooled};
use crate::{Agent, inspect};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CLOCK_TIMEOUT: Duration = Duration::from_secs(5);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(600);
const TURN_RETRY: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub struct Handed {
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
}

#[derive(Serialize)]
pub struct Receipt {
    /// The session's folder or URL.
    path: String,
    /// Why the trace was not worth storing.
    problem: Option<String>,
}

pub async fn receive(
    State(door): State<Arc<Door>>,
    caller: Caller,
    Query(handed): Query<Handed>,
    body: Body,
) -> Result<Json<Receipt>, Refused> {
    // No stranger gets to fill the spool.
    caller.identify(&door).await?;
    let draft = write_draft(&door.agent, handed.bytes, body).await?;
    let trace = scan(&draft, &handed).await?;
    let delivered = timeout(DELIVERY_TIMEOUT, deliver(&door, caller.process, handed, trace)).await;
    Ok(Json(delivered.map_err(|_| ApiError::unavailable("the trace was not stored in time"))??))
}

async fn write_draft(agent: &Agent, bytes: u64, body: Body) -> Result<Draft, ApiError> {
    let draft = agent.spool.draft(bytes).map_err(|error| ApiError::new(ErrorCode::Limit, error.message))?;
    let unwritable = |cause| ApiError::unavailable(agent.spool.unwritable(&cause).message);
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

async fn scan(draft: &Draft, handed: &Handed) -> Result<Spooled, ApiError> {
    let (path, bytes, is_xspace) =
        (draft.file.path().to_owned(), handed.bytes, handed.backend != Backend::Nsys);
    let scan = move || {
        let file = BufReader::with_capacity(1 << 18, std::fs::File::open(&path)?);
        let scanned = is_xspace.then(|| xspace::scan(file, bytes)).transpose()?;
        let result = TargetResult { outcome: Outcome::Captured, ..TargetResult::default() };
        std::io::Result::Ok(Spooled::new(path, bytes, result, scanned))
    };
    let scanned = tokio::task::spawn_blocking(scan).await.unwrap_or_else(|cause| Err(cause.into()));
    scanned.map_err(|cause| ApiError::invalid(format!("the trace is damaged: {cause}")))
}

async fn deliver(
    door: &Door,
    process: Process,
    handed: Handed,
    mut trace: Spooled,
) -> Result<Receipt, ApiError> {
    let agent = &door.agent;
    let client = door.connect().await?;
    let clocks = timeout(CLOCK_TIMEOUT, agent.clock.measure()).await;
    let clock = clocks.map_err(|_| ApiError::unavailable("the agent has no link to the coordinator"))?.offset;
    let start =
        trace.scanned.as_ref().and_then(|(facts, _)| facts.start).unwrap_or(HostInstant(handed.start_ns));
    let query = SessionQuery {
        process: Some(process.clone()),
        label: handed.label,
        all_processes: handed.all_processes,
        logdir: handed.logdir,
        subfolder: handed.subfolder,
        backend: v1::Backend::from(handed.backend).into(),
        start: clock.to_reference(start).0,
        duration_ns: handed.duration_ns,
    };
    let seat = answer(client.clone().join_session(query)).await?;
    let logdir = agent.logdirs.open(&seat.logdir);
    let path = format!("{}/plugins/profile/{}", seat.logdir.trim_end_matches('/'), seat.session);

    let (evidence, _) = inspect::read(agent, &trace).await;
    let delivery = Delivery { client, process, seat, evidence };
    let result = &mut trace.result;
    if let Some((facts, _)) = &trace.scanned {
        let origin = clock.to_host(RefInstant(delivery.seat.origin));
        if let Err(error) = inspect::judge(facts, origin, Duration::from_nanos(handed.duration_ns), result) {
            let problem = Some(error.message.clone());
            return delivery.tell(error.into()).await.map(|()| Receipt { path, problem });
        }
    }
    let file = handed.backend.format().file_name(&delivery.seat.name);
    result.artifacts =
        sliceprof_core::artifact::Artifacts::of_target(&delivery.seat.name, handed.backend.format());
    result.clock_offset_us = Some(clock.nanos / 1000);
    result.clock_uncertainty_us = Some(clock.uncertainty_nanos.saturating_add(999) / 1000);

    let _turn = agent.deliveries.acquire().await;
    if Location::is_url(&delivery.seat.logdir) && !agent.config.always_relay {
        let store = async {
            let mut upload = logdir?.upload(&delivery.seat.session, &file);
            let mut chunks = pin!(chunks(&trace, &delivery.seat.name)?);
            while let Some(chunk) = chunks.try_next().await? {
                upload.write(chunk).await.map_err(|cause| cause.to_string())?;
            }
            upload.finish(None).await.map_err(|cause| cause.to_string())
        };
        match store.await {
            Ok(stored) => {
                return delivery
                    .tell(stored_as(&trace, stored))
                    .await
                    .map(|()| Receipt { path, problem: None });
            }
            Err(cause) => trace.result.warnings.push(format!(
                "sent through the coordinator, which is slower, because agent {} {cause}",
                agent.config.name
            )),
        }
    }
    loop {
        match delivery.relay(&trace).await {
            Err(no_turn) if no_turn.kind == ErrorCode::Conflict => {
                sleep(TURN_RETRY.mul_f64(rand::random())).await
            }
            relayed => return relayed.map(|()| Receipt { path, problem: None }),
        }
    }
}

struct Delivery {
    client: Client,
    process: Process,
    seat: Seat,
    evidence: TraceStats,
}

impl Delivery {
    /// Reports a result that leaves the coordinator nothing to store.
    async fn tell(&self, result: TargetResult) -> Result<(), ApiError> {
        let parts = futures::stream::iter([self.begin(false), self.end(result)]);
        answer(self.client.clone().hand_in(parts)).await.map(drop)
    }

    async fn relay(&self, trace: &Spooled) -> Result<(), ApiError> {
        let (parts, outbound) = mpsc::channel(1);
        // A send fails when the call has ended, and its answer then says why.
        let send = async {
            let _ = parts.send(self.begin(true)).await;
            let mut hasher = Hasher::default();
            let mut chunks = pin!(chunks(trace, &self.seat.name)?);
            while let Some(chunk) = chunks.try_next().await? {
                hasher.update(chunk.clone()).await.map_err(|cause| cause.to_string())?;
                let _ = parts.send(HandInPart { part: Some(Part::Data(chunk)) }).await;
            }
            let stored = hasher.finish().await.map_err(|cause| cause.to_string())?;
            let _ = parts.send(self.end(stored_as(trace, stored))).await;
            Ok::<_, String>(())
        };
        let mut client = self.client.clone();
        tokio::select! {
            answer = client.hand_in(ReceiverStream::new(outbound)) => answer.map(drop).map_err(error_from_status),
            Err(cause) = send => Err(ApiError::unavailable(cause)),
        }
    }

    fn begin(&self, has_data: bool) -> HandInPart {
        let begin =
            Begin { process: Some(self.process.clone()), session: self.seat.session.clone(), has_data };
        HandInPart { part: Some(Part::Begin(begin)) }
    }

    fn end(&self, result: TargetResult) -> HandInPart {
        let status = Status::Settled { result: Box::new(result), evidence: self.evidence.clone() };
        let report = StatusReport {
            capture: self.seat.session.clone(),
            round: 0,
            target: self.seat.name.clone(),
            status,
        };
        HandInPart { part: Some(Part::End(report.into())) }
    }
}

fn stored_as(trace: &Spooled, Stored { bytes, sha256 }: Stored) -> TargetResult {
    TargetResult { artifacts: trace.result.artifacts.clone().stored(bytes, sha256), ..trace.result.clone() }
}
