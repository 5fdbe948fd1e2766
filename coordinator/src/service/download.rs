//! Streams a trace to a caller: from the logdir, or from the spool of an agent that could not deliver it.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sliceprof_core::capture::{Phase, Record, Target};
use sliceprof_core::{ApiError, ErrorCode, Outcome, TargetResult};
use sliceprof_proto::link::relay_part::Part;
use sliceprof_proto::link::{Recover, to_agent};
use sliceprof_proto::v1::{self, DownloadTraceResponse};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::tickets::MAX_DOWNLOADS;
use super::{Replies, Service};
use crate::registry::send;

/// Long enough for an agent to check a trace of 2 GiB again before it sends the first byte.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
/// A caller who takes nothing for this long is dropped, with the file and the buffers that it held.
const CALLER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 64 << 10;

impl Service {
    pub(super) async fn download(
        &self,
        record: &Record,
        name: &str,
    ) -> Result<Replies<DownloadTraceResponse>, ApiError> {
        let slot = self.downloads.slots.clone().try_acquire_owned().map_err(|_| {
            ApiError::unavailable(format!(
                "the coordinator is sending {MAX_DOWNLOADS} traces already; try again"
            ))
        })?;
        let mut parts = self.open_trace(record, name).await?;
        let (caller, replies) = mpsc::channel(1);
        tokio::spawn(async move {
            let _slot = slot;
            // A reply that ends without its target tells the caller that the download broke off.
            while let Ok(Ok(room)) = timeout(CALLER_TIMEOUT, caller.reserve()).await
                && let Some(part) = parts.next().await
            {
                room.send(part);
            }
        });
        Ok(ReceiverStream::new(replies).boxed())
    }

    async fn open_trace(
        &self,
        record: &Record,
        name: &str,
    ) -> Result<Replies<DownloadTraceResponse>, ApiError> {
        let request = &record.request;
        let id = &request.id;
        if record.phase != Phase::Done {
            return Err(ApiError::precondition(format!(
                "capture {id} has not ended; `sliceprof wait {id}` first"
            )));
        }
        let targets = self.engine.ended_targets(id).await?;
        let target = targets.iter().find(|target| target.expected.name == name);
        let target =
            target.ok_or_else(|| ApiError::not_found(format!("capture {id} has no target {name:?}")))?;
        let result = target.result();
        match result.outcome {
            Outcome::Captured if result.artifacts.file().is_some() => {
                // The name is made here: what an agent reported must not choose which file is read.
                let file = request.spec.backend.format().file_name(name);
                let logdir = self.engine.policy.roots.open(&request.logdir)?;
                let gone = |cause: sliceprof_logdir::Error| ApiError::not_found(cause.to_string());
                let chunks = logdir.read(&request.session, &file).await.map_err(gone)?;
                let chunks = chunks
                    .map_err(|cause| Status::unavailable(cause.to_string()))
                    .map_ok(messages)
                    .try_flatten();
                Ok(chunks.chain(stream::iter([Ok(last(result))])).boxed())
            }
            outcome if outcome.may_be_spooled() && !target.expected.agent.is_empty() => {
                self.recover(record, target).await
            }
            outcome => {
                Err(ApiError::not_found(format!("{name} is {outcome}, and has no file in the session")))
            }
        }
    }

    async fn recover(
        &self,
        record: &Record,
        target: &Target,
    ) -> Result<Replies<DownloadTraceResponse>, ApiError> {
        let agent = &target.expected.agent;
        let away = || {
            // Unavailable has the caller wait, which is right while agents are still finding this coordinator.
            let is_early = self.engine.registry.is_warming_up();
            let kind = if is_early { ErrorCode::Unavailable } else { ErrorCode::NotFound };
            ApiError::new(kind, format!("agent {agent} is not connected; fetch again when it is back"))
        };
        let outbound = self.engine.registry.outbound(agent).ok_or_else(away)?;
        let (ticket, parts) = self.downloads.issue(agent);
        let wanted = Recover {
            ticket,
            capture: record.request.id.clone(),
            round: record.round,
            target: target.expected.name.clone(),
        };
        timeout(AGENT_TIMEOUT, send(&outbound, to_agent::Message::Recover(wanted)))
            .await
            .ok()
            .flatten()
            .ok_or_else(away)?;

        let next = async |state: Option<(mpsc::Receiver<Part>, Target)>| {
            let (mut parts, mut target) = state?;
            Some(match timeout(AGENT_TIMEOUT, parts.recv()).await {
                Ok(Some(Part::Data(chunk))) => (Ok(data(chunk)), Some((parts, target))),
                Ok(Some(Part::End(result))) if result.outcome() == v1::Outcome::Captured => {
                    target.status = sliceprof_core::link::Status::settled(result.into());
                    (Ok(last(target.result())), None)
                }
                Ok(Some(Part::End(result))) => (Err(Status::not_found(result.message())), None),
                _ => (Err(Status::unavailable("the agent broke off")), None),
            })
        };
        Ok(stream::unfold(Some((parts, target.clone())), next).boxed())
    }
}

fn messages(mut chunk: Bytes) -> impl futures::Stream<Item = Result<DownloadTraceResponse, Status>> {
    let next =
        move || (!chunk.is_empty()).then(|| Ok(data(chunk.split_to(MAX_MESSAGE_BYTES.min(chunk.len())))));
    stream::iter(std::iter::from_fn(next))
}

fn data(data: Bytes) -> DownloadTraceResponse {
    DownloadTraceResponse { data, target: None }
}

fn last(result: TargetResult) -> DownloadTraceResponse {
    DownloadTraceResponse { data: Bytes::new(), target: Some(result.into()) }
}
