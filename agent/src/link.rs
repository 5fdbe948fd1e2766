//! The agent's one long-lived call to the coordinator, and getting it back when it breaks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use sliceprof_core::link::{Declared, SpoolEntry};
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_net::Dialer;
use sliceprof_proto::error_from_status;
use sliceprof_proto::link::link_client::LinkClient;
use sliceprof_proto::link::{FromAgent, Hello, Run, SpoolEntries, ToAgent, from_agent, to_agent};
use sliceprof_proto::link_version::{self, Peer};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Streaming};

use crate::agent::Agent;
use crate::backend::Locality;
use crate::hooks;
use crate::sampler::CROWD;
use crate::spool::Key;
use crate::tasks::Tasks;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(25);
/// Jitter may double it.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// The longest pause for each process of the job, where attempts are slow to fail.
const MAX_SPREAD_PER_TARGET: Duration = Duration::from_millis(4);
/// A name or rank can be held by a dead connection for as long as the coordinator takes to notice.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(45);
const REFUSED_PAUSE: Duration = Duration::from_secs(10);
const MAX_ASSIGNMENT_BYTES: usize = 64 << 20;
/// As many as fit in a message. Any others are listed once these have gone.
const MAX_LISTED_ENTRIES: usize = 1024;
const SPOOL_LIST_PACE: Duration = Duration::from_millis(20);

/// Returns only if the coordinator refuses an agent that it has never accepted: that one is set up wrongly.
pub async fn keep_attached(agent: &Arc<Agent>, tasks: &mut Tasks) -> ApiError {
    let (started, process) = (Instant::now(), rand::random());
    // Jitter keeps a slice's worth of agents from returning in one wave.
    let backoff = ExponentialBuilder::new()
        .with_min_delay(MIN_BACKOFF)
        .with_max_delay(MAX_BACKOFF)
        .with_jitter()
        .without_max_times();
    let (mut was_accepted, mut pauses, mut last_complaint) = (false, backoff.build(), String::new());
    let (mut targets, mut wasted) = (agent.targets.subscribe(), Duration::ZERO);
    loop {
        let (declared, began) = (targets.borrow_and_update().clone(), Instant::now());
        let job_size = declared.iter().map(|target| target.size).max().unwrap_or(0);
        let dialer = agent.config.coordinator.among(job_size);
        let broken = match attach(agent, &dialer, process, declared.clone()).await {
            Ok((outbound, inbound)) => {
                tracing::info!(agent = agent.config.name, "attached to the coordinator");
                (was_accepted, pauses, last_complaint) = (true, backoff.build(), String::new());
                wasted = Duration::ZERO;
                agent.hooks.announced.send_replace(declared);
                agent.uplink.set(Some(outbound.clone()));
                let broken = tokio::select! {
                    broken = serve(agent, tasks, dialer.ping_interval(), outbound, inbound) => Some(broken),
                    _ = targets.changed() => None,
                };
                agent.uplink.set(None);
                // Only a hello declares targets.
                let Some(broken) = broken else { continue };
                broken
            }
            Err(refusal) => {
                wasted += began.elapsed();
                refusal
            }
        };
        let may_pass = match broken.kind {
            ErrorCode::Unavailable => true,
            ErrorCode::Conflict => started.elapsed() < CONFLICT_TIMEOUT,
            _ => false,
        };
        if broken.kind == ErrorCode::Conflict && agent.hooks.try_next_name() {
            let _ = timeout(MAX_BACKOFF, targets.changed()).await;
            continue;
        } else if agent.hooks.settings().is_some() {
            // Nobody would start this agent again.
            agent.hooks.say_once("link", &format!("{broken}; the job runs on, and the agent keeps trying"));
            if !may_pass {
                let _ = timeout(REFUSED_PAUSE, targets.changed()).await;
            }
        } else if !may_pass && !was_accepted {
            return broken;
        }
        if broken.message != last_complaint {
            tracing::warn!(agent = agent.config.name, "{broken}; trying again until it works");
            last_complaint = broken.message;
        }
        agent.config.coordinator.move_on();
        let pause =
            pauses.next().unwrap_or(MAX_BACKOFF).max(spread(wasted, job_size).mul_f64(rand::random()));
        let _ = timeout(pause, targets.changed()).await;
    }
}

/// Over how long a job's agents scatter their next attempts, once each has `wasted` so long in failed ones.
///
/// A coordinator that is down refuses at once. One that is swamped by handshakes lets them all time out, and would
/// go on so for ever if they all came straight back.
fn spread(wasted: Duration, job_size: u32) -> Duration {
    (wasted / 2).min(MAX_SPREAD_PER_TARGET * job_size)
}

async fn attach(
    agent: &Agent,
    dialer: &Dialer,
    process: u64,
    targets: Vec<Declared>,
) -> Result<(mpsc::Sender<FromAgent>, Streaming<ToAgent>), ApiError> {
    let hello = Hello {
        name: agent.config.name.clone(),
        instance: agent.spool.instance().into(),
        process,
        targets: targets.into_iter().map(Into::into).collect(),
        run: agent
            .hooks
            .settings()
            .map(|run| Run { job: agent.hooks.name.latest(&run.job).to_string(), host: run.host.clone() }),
    };
    let (outbound, messages) = mpsc::channel(32);
    let _ = outbound.try_send(FromAgent { message: Some(from_agent::Message::Hello(hello)) });
    let mut client = LinkClient::new(dialer.connect().await?).max_decoding_message_size(MAX_ASSIGNMENT_BYTES);
    let mut request = Request::new(ReceiverStream::new(messages));
    link_version::stamp(request.metadata_mut());
    let answer = timeout(HELLO_TIMEOUT, client.attach(request)).await;
    let inbound = answer
        .map_err(|_| ApiError::unavailable("the coordinator does not answer"))?
        .map_err(error_from_status)?;
    link_version::check(inbound.metadata(), Peer::Coordinator)?;
    Ok((outbound, inbound.into_inner()))
}

/// Runs one link until it breaks.
async fn serve(
    agent: &Arc<Agent>,
    tasks: &mut Tasks,
    ping_interval: Duration,
    outbound: mpsc::Sender<FromAgent>,
    mut inbound: Streaming<ToAgent>,
) -> ApiError {
    let closed = || ApiError::unavailable("the coordinator closed the link");
    let send_reports = async {
        agent.outbox.resend_all();
        loop {
            for report in agent.outbox.unsent().await {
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
    let may_be_in_a_crowd = match agent.behavior.locality {
        Locality::Declared => agent.targets.borrow().iter().any(|target| target.size >= CROWD),
        Locality::NodePods => true,
        Locality::Remote => false,
    };
    let assigned = watch::Sender::new(None);
    let obey = async {
        loop {
            match inbound.message().await {
                Ok(Some(ToAgent { message })) => match message {
                    Some(to_agent::Message::ClockReply(reply)) => agent.clock.answered(reply),
                    Some(to_agent::Message::Assignments(assignments)) => {
                        agent.hooks.set_stall_after(Duration::from_nanos(assignments.stall_after_ns));
                        drop(assigned.send_replace(Some(tasks.reconcile(assignments))))
                    }
                    Some(to_agent::Message::Released(released)) => {
                        for SpoolEntry { capture, round, target, .. } in
                            released.entries.into_iter().flat_map(SpoolEntry::try_from)
                        {
                            agent.spool.discard(&Key { capture, round, target });
                        }
                    }
                    Some(to_agent::Message::Abort(order)) => agent.hooks.obey(order),
                    Some(to_agent::Message::Recover(wanted)) => tasks.recover(wanted),
                    Some(to_agent::Message::Turn(turn)) => agent.uplink.granted(turn.number),
                    None => tracing::debug!("ignored an empty message"),
                },
                Ok(None) => return closed(),
                Err(status) => return error_from_status(status),
            }
        }
    };
    tokio::select! {
        broken = send_reports => broken,
        broken = obey => broken,
        _ = list_spool(agent, assigned.subscribe(), &outbound) => closed(),
        _ = hooks::send_reports(agent, &outbound) => closed(),
        never = agent.clock.keep_estimate(ping_interval), if may_be_in_a_crowd => never,
    }
}

/// Keeps the coordinator told of the spooled traces that none of its assignments names.
async fn list_spool(
    agent: &Agent,
    mut assigned: watch::Receiver<Option<HashSet<Key>>>,
    outbound: &mpsc::Sender<FromAgent>,
) -> Option<()> {
    let (mut entries, mut told) = (agent.spool.entries(), None);
    assigned.wait_for(Option::is_some).await.ok()?;
    loop {
        let unassigned = {
            let (entries, assigned) = (entries.borrow_and_update(), assigned.borrow_and_update());
            let unassigned =
                entries.iter().filter(|(key, _)| assigned.as_ref().is_some_and(|all| !all.contains(key)));
            let list = |(key, (_, origin)): (&Key, &(_, Option<_>))| {
                let Key { capture, round, target } = key.clone();
                SpoolEntry { capture, round, target, origin: origin.clone() }.into()
            };
            SpoolEntries { entries: unassigned.take(MAX_LISTED_ENTRIES).map(list).collect() }
        };
        if told.replace(unassigned.clone()).as_ref() != Some(&unassigned) {
            outbound
                .send(FromAgent { message: Some(from_agent::Message::Spooled(unassigned)) })
                .await
                .ok()?;
        }
        tokio::select! {
            changed = entries.changed() => changed.ok()?,
            changed = assigned.changed() => changed.ok()?,
        }
        sleep(SPOOL_LIST_PACE).await;
    }
}
