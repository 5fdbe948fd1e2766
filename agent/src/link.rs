//! The agent's one long-lived call to the coordinator, and getting it back when it breaks.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::link::SpoolEntry;
use sliceprof_core::{Refusal, RefusalKind};
use sliceprof_proto::link::link_client::LinkClient;
use sliceprof_proto::link::{FromAgent, Hello, SpoolEntries, ToAgent, TurnWanted, from_agent, to_agent};
use sliceprof_proto::refusal_from;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::Agent;
use crate::duties::Duties;
use crate::round::Key;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// A name or rank can be held by a dead connection for as long as the coordinator takes to notice.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(45);
/// A delivery waits this long for the link before it counts as a failed try.
const FAILOVER_PATIENCE: Duration = Duration::from_secs(15);
const LARGEST_ORDERS: usize = 64 << 20;
/// As many as fit in a message. Any others are listed once these have gone.
const MAX_LISTED_ENTRIES: usize = 1024;
const SPOOL_LIST_PACE: Duration = Duration::from_millis(20);

/// The way to the coordinator, while there is one.
#[derive(Default)]
pub struct Uplink {
    current: watch::Sender<Option<mpsc::Sender<FromAgent>>>,
    awaiting_turns: Mutex<VecDeque<oneshot::Sender<u64>>>,
}

impl Uplink {
    /// Waits for a link.
    pub async fn attached(&self) -> Option<mpsc::Sender<FromAgent>> {
        self.current.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits for a link that is not there now.
    pub async fn reattached(&self) {
        let mut links = self.current.subscribe();
        while links.changed().await.is_ok() && links.borrow().is_none() {}
    }

    /// Waits for a turn to relay. `None` if no link comes soon, or it breaks first.
    pub async fn turn(&self) -> Option<u64> {
        let (waiter, turn) = oneshot::channel();
        let link = timeout(FAILOVER_PATIENCE, self.attached()).await.ok()??;
        self.awaiting_turns.lock().push_back(waiter);
        link.send(FromAgent { message: Some(from_agent::Message::TurnWanted(TurnWanted {})) }).await.ok()?;
        turn.await.ok()
    }

    fn granted(&self, number: u64) {
        let mut waiters = self.awaiting_turns.lock();
        while waiters.pop_front().is_some_and(|waiter| waiter.send(number).is_err()) {}
    }
}

/// Returns only if the coordinator refuses an agent that it has never accepted: that one is set up wrongly.
pub async fn keep_attached(agent: &Arc<Agent>, duties: &mut Duties) -> Refusal {
    let (started, process) = (Instant::now(), rand::random());
    let (mut was_accepted, mut retry, mut last_complaint) = (false, FIRST_RETRY, String::new());
    loop {
        let broken = match attach(agent, process).await {
            Ok((outbound, inbound)) => {
                tracing::info!(agent = agent.config.name, "attached to the coordinator");
                (was_accepted, retry, last_complaint) = (true, FIRST_RETRY, String::new());
                agent.uplink.current.send_replace(Some(outbound.clone()));
                let broken = serve(agent, duties, outbound, inbound).await;
                agent.uplink.current.send_replace(None);
                agent.uplink.awaiting_turns.lock().clear();
                broken
            }
            Err(refusal) => refusal,
        };
        let may_pass = match broken.kind {
            RefusalKind::Unavailable => true,
            RefusalKind::Conflict => started.elapsed() < CONFLICT_PATIENCE,
            _ => false,
        };
        if !may_pass && !was_accepted {
            return broken;
        }
        if broken.message != last_complaint {
            tracing::warn!(agent = agent.config.name, "{broken}; trying again until it works");
            last_complaint = broken.message;
        }
        agent.config.coordinator.move_on();
        // Jitter keeps a slice's worth of agents from returning in one wave.
        sleep(retry.mul_f64(rand::random_range(0.25..1.0))).await;
        retry = SLOWEST_RETRY.min(retry * 2);
    }
}

async fn attach(
    agent: &Agent,
    process: u64,
) -> Result<(mpsc::Sender<FromAgent>, Streaming<ToAgent>), Refusal> {
    let hello = Hello {
        name: agent.config.name.clone(),
        instance: agent.spool.instance().into(),
        process,
        version: env!("CARGO_PKG_VERSION").into(),
        targets: agent.config.targets.iter().cloned().map(Into::into).collect(),
    };
    let (outbound, messages) = mpsc::channel(32);
    let _ = outbound.try_send(FromAgent { message: Some(from_agent::Message::Hello(hello)) });
    let mut client =
        LinkClient::new(agent.config.coordinator.connect().await?).max_decoding_message_size(LARGEST_ORDERS);
    let answer = timeout(HELLO_TIMEOUT, client.attach(ReceiverStream::new(messages))).await;
    let inbound =
        answer.map_err(|_| Refusal::unavailable("the coordinator does not answer"))?.map_err(refusal_from)?;
    Ok((outbound, inbound.into_inner()))
}

/// Runs one link until it breaks.
async fn serve(
    agent: &Arc<Agent>,
    duties: &mut Duties,
    outbound: mpsc::Sender<FromAgent>,
    mut inbound: Streaming<ToAgent>,
) -> Refusal {
    let closed = || Refusal::unavailable("the coordinator closed the link");
    let send_reports = async {
        agent.board.resend_all();
        loop {
            for report in agent.board.unsent().await {
                if outbound
                    .send(FromAgent { message: Some(from_agent::Message::Report(report)) })
                    .await
                    .is_err()
                {
                    return closed();
                }
            }
        }
    };
    let ordered = watch::Sender::new(None);
    let obey = async {
        loop {
            match inbound.message().await {
                Ok(Some(ToAgent { message })) => match message {
                    Some(to_agent::Message::ClockReply(reply)) => agent.clock.answered(reply),
                    Some(to_agent::Message::Orders(orders)) => {
                        drop(ordered.send_replace(Some(duties.reconcile(orders))))
                    }
                    Some(to_agent::Message::Released(released)) => {
                        for SpoolEntry { capture, round, target, .. } in
                            released.entries.into_iter().flat_map(SpoolEntry::try_from)
                        {
                            agent.spool.discard(&Key { capture, round, target });
                        }
                    }
                    Some(to_agent::Message::Recover(wanted)) => duties.recover(wanted),
                    Some(to_agent::Message::Turn(turn)) => agent.uplink.granted(turn.number),
                    None => tracing::debug!("ignored a message from a newer coordinator"),
                },
                Ok(None) => return closed(),
                Err(status) => return refusal_from(status),
            }
        }
    };
    tokio::select! {
        broken = send_reports => broken,
        broken = obey => broken,
        _ = list_spool(agent, ordered.subscribe(), &outbound) => closed(),
    }
}

/// Keeps the coordinator told of the spooled traces that none of its orders names.
async fn list_spool(
    agent: &Agent,
    mut ordered: watch::Receiver<Option<HashSet<Key>>>,
    outbound: &mpsc::Sender<FromAgent>,
) -> Option<()> {
    let (mut entries, mut told) = (agent.spool.entries(), None);
    ordered.wait_for(Option::is_some).await.ok()?;
    loop {
        let unordered = {
            let (entries, ordered) = (entries.borrow_and_update(), ordered.borrow_and_update());
            let unordered =
                entries.iter().filter(|(key, _)| ordered.as_ref().is_some_and(|all| !all.contains(key)));
            let list = |(key, (_, origin)): (&Key, &(_, Option<_>))| {
                let Key { capture, round, target } = key.clone();
                SpoolEntry { capture, round, target, origin: origin.clone() }.into()
            };
            SpoolEntries { entries: unordered.take(MAX_LISTED_ENTRIES).map(list).collect() }
        };
        if told.replace(unordered.clone()).as_ref() != Some(&unordered) {
            outbound.send(FromAgent { message: Some(from_agent::Message::Spooled(unordered)) }).await.ok()?;
        }
        tokio::select! {
            changed = entries.changed() => changed.ok()?,
            changed = ordered.changed() => changed.ok()?,
        }
        sleep(SPOOL_LIST_PACE).await;
    }
}
