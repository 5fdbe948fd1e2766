//! Stores a trace for an agent that cannot reach the logdir itself.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use sliceprof_core::link::{Assignment, Stage};
use sliceprof_core::spec::Backend;
use sliceprof_core::{ApiError, check_name};
use sliceprof_logdir::Upload;
use sliceprof_proto::link::relay_part::{Begin, Part};
use sliceprof_proto::link::{RelayPart, RelayReply};
use sliceprof_proto::status_from;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::link::OPENING_TIMEOUT;
use super::{Replies, Service};
use crate::access::Presented;
use crate::engine::Engine;

const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// Above any trace or report, and below most disks.
const MAX_FILE: u64 = 32 << 30;

type Replier = mpsc::Sender<Result<RelayReply, Status>>;

impl Service {
    pub(super) async fn begin_relay(
        &self,
        presented: Presented,
        mut parts: Streaming<RelayPart>,
    ) -> Result<Replies<RelayReply>, ApiError> {
        let Ok(Ok(Part::Begin(begin))) = timeout(OPENING_TIMEOUT, next(&mut parts)).await else {
            return Err(ApiError::invalid("the relay did not open with a beginning"));
        };
        check_name("agent name", &begin.agent)?;
        self.access.agent(&presented, &begin.agent).await?;

        let (replier, replies) = mpsc::channel(2);
        let service = self.clone();
        let turn = begin.turn.and_then(|number| self.turns.granted.lock().remove(&number));
        tokio::spawn(async move {
            let _turn = turn;
            let relay = async {
                match begin.ticket {
                    Some(ticket) => service.forward(ticket, &begin, parts, &replier).await,
                    None => service.store(&begin, parts, &replier).await,
                }
            };
            let relayed = tokio::select! {
                relayed = relay => relayed,
                never = show_progress(&replier) => never,
            };
            let _ = replier.send(relayed.map(|()| RelayReply::default()).map_err(status_from)).await;
        });
        Ok(ReceiverStream::new(replies).boxed())
    }

    async fn store(
        &self,
        begin: &Begin,
        mut parts: Streaming<RelayPart>,
        replier: &Replier,
    ) -> Result<(), ApiError> {
        // Stacks are small, so more of them can wait for a busy disk together.
        let mib = if self.assignment_for(begin)?.backend == Backend::Stacks { 1 } else { 4 };
        // The agent sends nothing until we are ready, so that those who wait cost no buffers.
        let _writer = tokio::select! {
            permit = self.relays.acquire_many(mib) => permit,
            () = replier.closed() => return Ok(()),
        };
        let assignment = self.assignment_for(begin)?;
        let name = assignment.backend.format().file_name(&begin.target);
        let mut file = RelayedFile::create(&self.engine, &assignment.logdir, &assignment.session, &name)?;
        let _ = replier.send(Ok(RelayReply::default())).await;
        loop {
            match next(&mut parts).await? {
                Part::Data(chunk) => file.write(chunk).await?,
                Part::End(result) => {
                    self.assignment_for(begin)?;
                    return file.finish(result.sha256()).await;
                }
                Part::Begin(_) => return Err(ApiError::invalid("the relay's parts are out of order")),
            }
        }
    }

    /// An agent stores only what its present assignment has it deliver.
    fn assignment_for(&self, begin: &Begin) -> Result<Assignment, ApiError> {
        let is_due = |assignment: &Assignment| {
            assignment.round == begin.round
                && matches!(assignment.stage, Stage::Record(recording) if !recording.hold)
                && assignment.targets.iter().any(|target| target.name == begin.target)
        };
        self.engine.registry.assignment(&begin.agent, &begin.capture).filter(is_due).ok_or_else(|| {
            let Begin { agent, capture, target, .. } = begin;
            ApiError::forbidden(format!("capture {capture} expects no trace of {target} from agent {agent}"))
        })
    }

    /// Passes a recovered trace on to the caller who asked for it.
    async fn forward(
        &self,
        ticket: u64,
        begin: &Begin,
        mut parts: Streaming<RelayPart>,
        replier: &Replier,
    ) -> Result<(), ApiError> {
        let gone = || ApiError::not_found("nobody is waiting for this trace");
        let caller = self.downloads.redeem(ticket, &begin.agent).ok_or_else(gone)?;
        let _ = replier.send(Ok(RelayReply::default())).await;
        loop {
            let part = next(&mut parts).await?;
            let is_last = matches!(part, Part::End(_));
            caller.send_timeout(part, STALL_TIMEOUT).await.map_err(|_| gone())?;
            if is_last {
                return Ok(());
            }
        }
    }
}

/// An agent that hears from us sends no ping, which on a slow path would wait behind its own data.
async fn show_progress<Never>(replier: &Replier) -> Never {
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let _ = replier.try_send(Ok(RelayReply { progress: true }));
    }
}

/// A file on its way from an agent into a session.
struct RelayedFile {
    upload: Upload,
    bytes: u64,
}

impl RelayedFile {
    fn create(engine: &Engine, logdir: &str, session: &str, name: &str) -> Result<Self, ApiError> {
        Ok(Self { upload: engine.policy.roots.open(logdir)?.upload(session, name), bytes: 0 })
    }

    async fn write(&mut self, chunk: Bytes) -> Result<(), ApiError> {
        self.bytes += chunk.len() as u64;
        if self.bytes > MAX_FILE {
            return Err(ApiError::invalid(format!(
                "the trace is over {} GiB; use a shorter window",
                MAX_FILE >> 30
            )));
        }
        self.upload.write(chunk).await.map_err(not_stored)
    }

    async fn finish(self, sha256: &str) -> Result<(), ApiError> {
        self.upload.finish(Some(sha256)).await.map(drop).map_err(not_stored)
    }
}

fn not_stored(cause: sliceprof_logdir::Error) -> ApiError {
    ApiError::unavailable(format!("the coordinator {cause}"))
}

async fn next(parts: &mut Streaming<RelayPart>) -> Result<Part, ApiError> {
    let message = timeout(STALL_TIMEOUT, parts.message()).await.ok().and_then(|message| message.ok()?);
    let message = message.ok_or_else(|| ApiError::unavailable("the relay stalled or broke off"))?;
    message.part.ok_or_else(|| ApiError::invalid("the relay has an empty part"))
}
