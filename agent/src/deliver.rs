//! Takes a spooled trace to the logdir: straight there where this host can, else through the coordinator.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use sliceprof_core::link::Assignment;
use sliceprof_core::{ApiError, Outcome, TargetResult, check_name};
use sliceprof_logdir::{Hasher, Location, Logdir, StoreFault, Stored};
use sliceprof_proto::error_from_status;
use sliceprof_proto::link::link_client::LinkClient;
use sliceprof_proto::link::relay_part::{Begin, Part};
use sliceprof_proto::link::{Recover, RelayPart, RelayReply};
use tokio::sync::mpsc;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::agent::Agent;
use crate::config::Route;
use crate::error::TargetError;
use crate::spool::Key;
use crate::spool::Spooled;

const CHUNK: usize = 512 << 10;
/// The coordinator buffers each message whole, and thousands of large buffers fragment its heap.
const RELAY_MESSAGE: usize = 32 << 10;
/// How long a relay may wait for its turn, or for the store, before it starts over.
const RELAY_TIMEOUT: Duration = Duration::from_secs(600);
/// A host that has not reached the bucket for this long is taken to have no route to it, as behind a firewall.
const NO_ROUTE_AFTER: Duration = Duration::from_secs(120);

/// Why one try failed. The text says who was writing where, for the caller to see while the agent tries again.
#[derive(Debug, thiserror::Error)]
pub enum DeliveryError {
    #[error("cannot read the spool: {0}")]
    Spool(#[from] io::Error),
    #[error(transparent)]
    Damaged(#[from] TargetError),
    #[error(transparent)]
    Logdir(#[from] sliceprof_logdir::Error),
    #[error(transparent)]
    Setup(ApiError),
    #[error(transparent)]
    Coordinator(#[from] ApiError),
    #[error("through the coordinator: {0}")]
    Relay(Box<Self>),
    #[error("agent {agent} {direct}; and the coordinator: {relayed}")]
    Both { agent: String, direct: Box<Self>, relayed: Box<Self> },
}

impl DeliveryError {
    /// Relaying an overloaded bucket's load would only overload the coordinator too.
    fn calls_for_relay(&self, failing_for: Duration) -> bool {
        match self {
            Self::Logdir(sliceprof_logdir::Error::Store { fault: StoreFault::Overloaded, .. }) => false,
            Self::Logdir(sliceprof_logdir::Error::Store { fault: StoreFault::Denied, .. })
            | Self::Setup(_) => true,
            _ => failing_for >= NO_ROUTE_AFTER,
        }
    }
}

/// `failing_since` is the time of the first try. `on_delay` is told while the bucket makes this one wait.
pub async fn once(
    agent: &Agent,
    assignment: &Assignment,
    key: &Key,
    trace: &Spooled,
    failing_since: Instant,
    on_delay: impl Fn(String),
) -> Result<TargetResult, DeliveryError> {
    let direct = async {
        let logdir = agent.logdirs.open(&assignment.logdir).map_err(DeliveryError::Setup)?;
        let mut store = pin!(store(&logdir, assignment, key, trace));
        loop {
            tokio::select! {
                biased;
                delay = logdir.next_delay() => on_delay(delay),
                stored = &mut store => return stored,
            }
        }
    };
    let relayed = relay(agent, key, None, Ok(trace));
    let direct = match agent.behavior.route {
        Route::Direct => return direct.await,
        Route::Either if Location::is_url(&assignment.logdir) => match direct.await {
            Err(cause) if cause.calls_for_relay(failing_since.elapsed()) => cause,
            result => return result,
        },
        Route::Either | Route::Relay => {
            return relayed.await.map_err(|cause| DeliveryError::Relay(cause.into()));
        }
    };
    let agent = agent.config.name.clone();
    match relayed.await {
        Ok(mut result) => {
            result.warnings.push(format!(
                "sent through the coordinator, which is slower, because agent {agent} {direct}"
            ));
            Ok(result)
        }
        Err(relayed) => Err(DeliveryError::Both { agent, direct: direct.into(), relayed: relayed.into() }),
    }
}

/// Sends a trace of an ended capture to a caller who is fetching it.
pub async fn recover(agent: Arc<Agent>, Recover { ticket, capture, round, target }: Recover) {
    let is_safe = check_name("capture", &capture).and(check_name("target", &target)).is_ok();
    let key = Key { capture, round, target };
    let trace = match is_safe && agent.spool.holds(&key) {
        true => agent.spool.reopen(&key).await,
        false => Err(TargetError::new(
            Outcome::Lost,
            format!("the spool of agent {} does not hold it", agent.config.name),
        )),
    };
    if let Err(cause) = relay(&agent, &key, Some(ticket), trace.as_ref()).await {
        tracing::warn!(capture = key.capture, name = key.target, "could not send a spooled trace: {cause}");
    }
}

async fn store(
    logdir: &Logdir,
    assignment: &Assignment,
    key: &Key,
    trace: &Spooled,
) -> Result<TargetResult, DeliveryError> {
    let file = trace.result.artifacts.file().unwrap_or(&key.target);
    let mut upload = logdir.upload(&assignment.session, file);
    let mut chunks = pin!(chunks(trace, &key.target)?);
    while let Some(chunk) = chunks.try_next().await? {
        upload.write(chunk).await?;
    }
    trace.check()?;
    Ok(stored_as(trace, upload.finish(None).await?))
}

/// Uses a connection of its own, so that a large trace never delays a clock exchange.
async fn relay(
    agent: &Agent,
    key: &Key,
    ticket: Option<u64>,
    trace: Result<&Spooled, &TargetError>,
) -> Result<TargetResult, DeliveryError> {
    let Key { capture, round, target } = key.clone();
    // Somebody is waiting for a recovered trace, so that one does not queue.
    let turn = match ticket {
        Some(_) => None,
        None => Some(
            timeout(RELAY_TIMEOUT, agent.uplink.turn())
                .await
                .ok()
                .flatten()
                .ok_or_else(|| ApiError::unavailable("it is not reachable"))?,
        ),
    };
    let (parts, outbound) = mpsc::channel(1);
    // A send fails when the call has ended, and the reply then says why.
    let send = async |part| {
        matches!(timeout(RELAY_TIMEOUT, parts.send(RelayPart { part: Some(part) })).await, Ok(Ok(())))
    };
    send(Part::Begin(Begin { agent: agent.config.name.clone(), capture, round, target, ticket, turn })).await;

    let mut client = LinkClient::new(agent.config.coordinator.connect().await?);
    let call =
        timeout(RELAY_TIMEOUT, client.relay(ReceiverStream::new(outbound))).await.map_err(no_answer)?;
    let mut replies = call.map_err(error_from_status)?.into_inner();
    reply(&mut replies).await?;

    let upload = async {
        let result = match trace {
            Err(error) => error.clone().into(),
            Ok(trace) => {
                let mut hasher = Hasher::default();
                let mut chunks = pin!(chunks(trace, &key.target)?);
                while let Some(mut chunk) = chunks.try_next().await? {
                    hasher.update(chunk.clone()).await?;
                    while !chunk.is_empty() {
                        if !send(Part::Data(chunk.split_to(RELAY_MESSAGE.min(chunk.len())))).await {
                            return Err(DeliveryError::from(ApiError::unavailable("the upload stalled")));
                        }
                    }
                }
                trace.check()?;
                stored_as(trace, hasher.finish().await?)
            }
        };
        send(Part::End(result.clone().into())).await;
        Ok(result)
    };
    let mut upload = pin!(upload);
    let result = tokio::select! {
        biased;
        early = next_reply(&mut replies) => return Err(early.err().unwrap_or_else(ended).into()),
        result = &mut upload => result?,
    };
    reply(&mut replies).await?;
    Ok(result)
}

fn ended() -> ApiError {
    ApiError::unavailable("the coordinator ended the upload")
}

fn no_answer(_: Elapsed) -> ApiError {
    ApiError::unavailable("the coordinator does not answer")
}

async fn reply(replies: &mut Streaming<RelayReply>) -> Result<(), ApiError> {
    timeout(RELAY_TIMEOUT, next_reply(replies)).await.map_err(no_answer)?
}

async fn next_reply(replies: &mut Streaming<RelayReply>) -> Result<(), ApiError> {
    while replies.message().await.map_err(error_from_status)?.ok_or_else(ended)?.progress {}
    Ok(())
}

fn chunks(trace: &Spooled, host: &str) -> io::Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
    let size = CHUNK.min(trace.bytes.try_into().unwrap_or(CHUNK) + 4096);
    let read_one = move |mut source: Box<dyn Read + Send>| {
        let mut chunk = vec![0; size];
        let mut filled = 0;
        while let count @ 1.. = source.read(&mut chunk[filled..])? {
            filled += count;
        }
        chunk.truncate(filled);
        io::Result::Ok((filled > 0).then(|| (Bytes::from(chunk), source)))
    };

    let source = trace.open(host)?;
    let read = move |source| async move { tokio::task::spawn_blocking(move || read_one(source)).await? };
    Ok(futures::stream::try_unfold(source, read))
}

fn stored_as(trace: &Spooled, stored: Stored) -> TargetResult {
    TargetResult {
        artifacts: trace.result.artifacts.clone().stored(stored.bytes, stored.sha256),
        ..trace.result.clone()
    }
}
