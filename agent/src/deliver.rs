//! Takes a spooled trace to the logdir: straight there where this host can, else through the coordinator.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use sliceprof_core::link::Assignment;
use sliceprof_core::{Outcome, TargetResult, check_name};
use sliceprof_logdir::{Hasher, Location, Logdir, Stored};
use sliceprof_proto::error_from_status;
use sliceprof_proto::link::link_client::LinkClient;
use sliceprof_proto::link::relay_part::{Begin, Part};
use sliceprof_proto::link::{Recover, RelayPart, RelayReply};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::round::Key;
use crate::spool::Spooled;
use crate::{Agent, Placement, TargetError};

const CHUNK: usize = 512 << 10;
/// The coordinator buffers each message whole, and thousands of large buffers fragment its heap.
const RELAY_MESSAGE: usize = 32 << 10;
/// How long a relay may wait for its turn, or for the store, before it starts over.
const RELAY_TIMEOUT: Duration = Duration::from_secs(600);

/// The logdir used last. A bucket's client is worth keeping for its connections and credentials.
#[derive(Default)]
pub struct Logdirs {
    last: Mutex<Option<(String, Logdir)>>,
    /// Opened in place of any logdir, for tests.
    pub substitute: Option<Logdir>,
}

impl Logdirs {
    pub fn open(&self, text: &str) -> Result<Logdir, String> {
        if let Some(substitute) = &self.substitute {
            return Ok(substitute.clone());
        }
        let mut last = self.last.lock();
        if let Some((_, logdir)) = last.as_ref().filter(|(known, _)| known == text) {
            return Ok(logdir.clone());
        }
        let logdir = Logdir::open(Location::parse(text).map_err(text_of)?).map_err(text_of)?;
        Ok(last.insert((text.into(), logdir)).1.clone())
    }
}

/// One try. The error says who was writing where, for the caller to show while it waits to try again.
pub async fn once(
    agent: &Agent,
    assignment: &Assignment,
    key: &Key,
    trace: &Spooled,
) -> Result<TargetResult, String> {
    let _turn = agent.deliveries.acquire().await;
    let name = &agent.config.name;
    if agent.config.placement == Placement::BuiltIn {
        return store(agent, assignment, key, trace).await;
    }
    if !Location::is_url(&assignment.logdir) || agent.config.always_relay {
        return relay(agent, key, None, Ok(trace))
            .await
            .map_err(|cause| format!("through the coordinator: {cause}"));
    }
    let direct = match store(agent, assignment, key, trace).await {
        Ok(result) => return Ok(result),
        Err(cause) => format!("agent {name} {cause}"),
    };
    let mut result = relay(agent, key, None, Ok(trace))
        .await
        .map_err(|cause| format!("{direct}; and the coordinator: {cause}"))?;
    result.warnings.push(format!("sent through the coordinator, which is slower, because {direct}"));
    Ok(result)
}

/// Hands a trace of an ended capture to a caller who is fetching it.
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
        tracing::warn!(
            capture = key.capture,
            name = key.target,
            "could not hand over a spooled trace: {cause}"
        );
    }
}

async fn store(
    agent: &Agent,
    assignment: &Assignment,
    key: &Key,
    trace: &Spooled,
) -> Result<TargetResult, String> {
    let file = trace.result.artifacts.file().unwrap_or(&key.target);
    let mut upload = agent.logdirs.open(&assignment.logdir)?.upload(&assignment.session, file);
    let mut chunks = pin!(chunks(trace, &key.target)?);
    while let Some(chunk) = chunks.try_next().await? {
        upload.write(chunk).await.map_err(text_of)?;
    }
    trace.check().map_err(|damage| damage.message)?;
    Ok(stored_as(trace, upload.finish(None).await.map_err(text_of)?))
}

/// Uses a connection of its own, so that a large trace never delays a clock exchange.
async fn relay(
    agent: &Agent,
    key: &Key,
    ticket: Option<u64>,
    trace: Result<&Spooled, &TargetError>,
) -> Result<TargetResult, String> {
    let Key { capture, round, target } = key.clone();
    // Somebody is waiting for a recovered trace, so that one does not queue.
    let turn = match ticket {
        Some(_) => None,
        None => Some(
            timeout(RELAY_TIMEOUT, agent.uplink.turn()).await.ok().flatten().ok_or("it is not reachable")?,
        ),
    };
    let (parts, outbound) = mpsc::channel(1);
    // A send fails when the call has ended, and the reply then says why.
    let send = async |part| {
        matches!(timeout(RELAY_TIMEOUT, parts.send(RelayPart { part: Some(part) })).await, Ok(Ok(())))
    };
    send(Part::Begin(Begin {
        agent: agent.config.name.clone(),
        capture,
        round,
        target,
        ticket,
        turn,
        wants_progress: true,
    }))
    .await;

    let mut client = LinkClient::new(agent.config.coordinator.connect().await.map_err(text_of)?);
    let call = timeout(RELAY_TIMEOUT, client.relay(ReceiverStream::new(outbound))).await.map_err(text_of)?;
    let mut replies = call.map_err(|status| error_from_status(status).message)?.into_inner();
    reply(&mut replies).await?;

    let upload = async {
        let result = match trace {
            Err(error) => error.clone().into(),
            Ok(trace) => {
                let mut hasher = Hasher::default();
                let mut chunks = pin!(chunks(trace, &key.target)?);
                while let Some(mut chunk) = chunks.try_next().await? {
                    hasher.update(chunk.clone()).await.map_err(text_of)?;
                    while !chunk.is_empty() {
                        if !send(Part::Data(chunk.split_to(RELAY_MESSAGE.min(chunk.len())))).await {
                            return Err(String::from("the upload stalled"));
                        }
                    }
                }
                trace.check().map_err(|damage| damage.message)?;
                stored_as(trace, hasher.finish().await.map_err(text_of)?)
            }
        };
        send(Part::End(result.clone().into())).await;
        Ok(result)
    };
    let mut upload = pin!(upload);
    let result = tokio::select! {
        biased;
        early = next_reply(&mut replies) => return Err(early.err().unwrap_or_else(|| ENDED.into())),
        result = &mut upload => result?,
    };
    reply(&mut replies).await.map(|()| result)
}

const ENDED: &str = "the coordinator ended the upload";

async fn reply(replies: &mut Streaming<RelayReply>) -> Result<(), String> {
    timeout(RELAY_TIMEOUT, next_reply(replies)).await.map_err(|_| "the coordinator does not answer")?
}

async fn next_reply(replies: &mut Streaming<RelayReply>) -> Result<(), String> {
    while replies.message().await.map_err(|status| error_from_status(status).message)?.ok_or(ENDED)?.progress
    {
    }
    Ok(())
}

pub fn chunks(
    trace: &Spooled,
    host: &str,
) -> Result<impl Stream<Item = Result<Bytes, String>> + use<>, String> {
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
    let unreadable = |cause| format!("cannot read the spool: {cause}");
    let source = trace.open(host).map_err(unreadable)?;
    let read = move |source| async move { tokio::task::spawn_blocking(move || read_one(source)).await? };
    Ok(futures::stream::try_unfold(source, read).map_err(unreadable))
}

fn stored_as(trace: &Spooled, stored: Stored) -> TargetResult {
    TargetResult {
        artifacts: trace.result.artifacts.clone().stored(stored.bytes, stored.sha256),
        ..trace.result.clone()
    }
}

fn text_of(error: impl ToString) -> String {
    error.to_string()
}
