//! One agent's part in a job that has its own coordinator, from the rendezvous to the end.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_agent::{Agent, JobEvent, Rendezvous, say};
use sliceprof_coordinator::{JobCoordinator, Mode};
use sliceprof_core::ledger::{Report, Stage};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, check_name};
use sliceprof_net::{Pipe, Tunnel};
use tokio::io::{AsyncReadExt, copy_bidirectional_with_sizes};
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::door::{self, Greeting, State};
use crate::follower::Follower;
use crate::leader::Leader;
use crate::wire::{GRPC, INVITATION_KEY, Invitation, VERSION, member_key, send, send_line};
use crate::{Host, POLL, SETTLE_TIMEOUT, SPARE_LOGS, Settings, is_running, words};

const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Default)]
enum Role {
    #[default]
    None,
    /// Before the rendezvous, a coordinator that keeps and judges nothing answers commands for this host.
    Starting(Arc<JobCoordinator>),
    Leading(Arc<Leader>),
    Following(Arc<Follower>, #[expect(dead_code, reason = "held for its drop")] Arc<AbortOnDropHandle<()>>),
}

pub struct Member {
    host: Arc<Host>,
    role: Mutex<Role>,
    /// One agent may have several ranks, which meet at the same time.
    changing_role: tokio::sync::Mutex<()>,
    /// What a rank here has long been waiting for.
    waits: Mutex<Option<String>>,
}

impl Member {
    pub fn new(settings: Settings) -> io::Result<Arc<Self>> {
        let (role, changing_role, waits) = Default::default();
        Ok(Arc::new(Self { host: Arc::new(Host::new(settings)?), role, changing_role, waits }))
    }

    /// `agent` dials through this member.
    pub async fn run(self: &Arc<Self>, agent: &Arc<Agent>) {
        let settings = &self.host.settings;
        let follow_events = async {
            let mut tasks = JoinSet::new();
            loop {
                let event = agent.next_event().await;
                while tasks.try_join_next().is_some() {}
                tasks.spawn(self.clone().handle(agent.clone(), event));
            }
        };
        tokio::join!(
            follow_events,
            self.tell_of_waits(agent),
            door::serve(&settings.run_folder, |command| self.clone().lead_on(command, agent.clone()))
        );
    }

    async fn handle(self: Arc<Self>, agent: Arc<Agent>, event: JobEvent) {
        match event {
            JobEvent::Met(store) if store.rank == 0 => {
                let Some(leader) = self.lead(&agent, true).await.filter(|_| store.size > 1) else { return };
                if let Err(cause) = leader.invite(&store).await
                    && store.is_open()
                {
                    self.watch_alone(
                        &agent,
                        &format!("the other ranks cannot be told of rank 0's agent ({cause})"),
                    )
                    .await;
                }
            }
            JobEvent::Met(store) => {
                if let Err(why) = self.follow(&agent, &store).await
                    && store.is_open()
                {
                    self.watch_alone(&agent, &why).await;
                }
            }
            // A script may run on the side while the job's ranks meet.
            JobEvent::Alone { .. } if agent.reports().iter().any(is_joining) => {}
            JobEvent::Alone { size: 1 } => drop(self.lead(&agent, true).await),
            JobEvent::Alone { size } => {
                self.watch_alone(
                    &agent,
                    &format!("the job's {size} ranks have no rendezvous that sliceprof knows"),
                )
                .await;
            }
            // The process waits until `_farewell` is dropped.
            JobEvent::Leaving(_farewell) => self.settle(&agent).await,
        }
    }

    async fn lead_on(self: Arc<Self>, mut command: UnixStream, agent: Arc<Agent>) -> io::Result<()> {
        send_line(&mut command, &self.greeting(&agent)).await?;
        let purpose = command.read_u8().await?;
        self.expect_command(&agent).await.map_err(io::Error::other)?;
        let mut coordinator = self.open().await.map_err(io::Error::other)?;
        send(&mut command, &[purpose]).await?;
        copy_bidirectional_with_sizes(&mut command, &mut coordinator, BUFFER_BYTES, BUFFER_BYTES)
            .await
            .map(drop)
    }

    /// Starts a coordinator for commands that come before the rendezvous. Most jobs get none, so it is not started sooner.
    async fn expect_command(&self, agent: &Agent) -> Result<(), ApiError> {
        let (settings, _changing) = (&self.host.settings, self.changing_role.lock().await);
        if matches!(self.role(), Role::None) {
            let policy =
                crate::policy(&settings.run_folder.join(SPARE_LOGS).to_string_lossy(), Duration::ZERO)?;
            let job = JobRef::Named(settings.name.clone());
            self.take_role(
                agent,
                Role::Starting(JobCoordinator::start(job, policy, Arc::default(), Mode::Live).await?.into()),
            );
        }
        Ok(())
    }

    async fn watch_alone(&self, agent: &Arc<Agent>, why: &str) {
        self.host.say_once("alone", &words::watching_alone(why));
        self.lead(agent, false).await;
    }

    async fn lead(&self, agent: &Arc<Agent>, sees_every_rank: bool) -> Option<Arc<Leader>> {
        let _changing = self.changing_role.lock().await;
        let leader = match self.role() {
            Role::Leading(leader) if leader.carry_on() => leader,
            _ => Leader::start(self.host.clone(), agent.clone())
                .await
                .inspect_err(|cause| {
                    say(&format!("the job's coordinator cannot start: {cause}; the job runs on, unwatched"))
                })
                .ok()?,
        };
        leader.coordinator.engine.registry.set_partial(!sees_every_rank);
        if !matches!(self.role(), Role::Leading(known) if Arc::ptr_eq(&known, &leader)) {
            self.take_role(agent, Role::Leading(leader.clone()));
        }
        Some(leader)
    }

    async fn follow(&self, agent: &Arc<Agent>, store: &Rendezvous) -> Result<(), String> {
        let (began, unusable) = (Instant::now(), |cause| format!("the job's store cannot be used ({cause})"));
        let pause = async || {
            sleep(POLL.max(began.elapsed() / 4).min(POLL * 40)).await;
            began.elapsed() < store.timeout() && store.is_open()
        };
        store.put(&member_key(store.rank), &self.host.identity.public).await.map_err(unusable)?;
        let invitation = loop {
            if let Some(found) =
                store.get(vec![INVITATION_KEY.into()]).await.map_err(unusable)?.pop().flatten()
            {
                break serde_json::from_str::<Invitation>(&found).ok();
            } else if !pause().await {
                return Err("rank 0 is not under `sliceprof run`, or has a --coordinator".into());
            }
        };
        let mut invitation = invitation
            .filter(|invitation| invitation.version == VERSION && check_name("job", &invitation.job).is_ok())
            .ok_or("rank 0 has another release of sliceprof")?;
        // Hosts may know rank 0's by different names, and this one has worked for the job.
        if !invitation.addresses.contains(&store.host) {
            invitation.addresses.insert(1.min(invitation.addresses.len()), store.host.clone());
        }
        // Another rank of this agent has come first.
        let is_followed =
            matches!(self.role(), Role::Following(known, _) if known.route.invitation.key == invitation.key);
        if is_followed || invitation.key == self.host.identity.public {
            return Ok(());
        }
        let place = format!("{}, port {}", invitation.host, invitation.port);
        let unreachable = |cause| format!("rank 0's agent cannot be reached on {place} ({cause})");
        let follower = Arc::new(Follower::new(invitation, self.host.clone()).map_err(unreachable)?);
        // It is refused until rank 0 has read its key.
        let pipe = loop {
            match follower.subscribe().await {
                Ok(pipe) => break pipe,
                Err(cause) if !pause().await => return Err(unreachable(cause)),
                Err(_) => {}
            }
        };
        let _changing = self.changing_role.lock().await;
        let task = AbortOnDropHandle::new(tokio::spawn(follower.clone().run(agent.clone(), pipe)));
        self.take_role(agent, Role::Following(follower, task.into()));
        Ok(())
    }

    fn role(&self) -> Role {
        self.role.lock().clone()
    }

    fn take_role(&self, agent: &Agent, role: Role) {
        let earlier = std::mem::replace(&mut *self.role.lock(), role);
        if let Role::Leading(leader) = earlier {
            leader.stop.cancel();
        }
        agent.attach_again();
    }

    /// Before the rendezvous no agent knows of any other, so each speaks for itself.
    async fn tell_of_waits(&self, agent: &Agent) {
        let (mut since, stall_after) = (Instant::now(), self.host.settings.stall_after);
        loop {
            sleep(POLL * 10).await;
            let waiting =
                agent.reports().into_iter().find_map(|Report { stage, reading, end, .. }| match stage {
                    Stage::Joining { rank, size, waits_in: Some(call) } if end.is_none() => {
                        Some((rank, size, call, reading.stall_limit(stall_after)?))
                    }
                    _ => None,
                });
            let mut waits = self.waits.lock();
            match waiting {
                Some((rank, size, call, limit)) if since.elapsed() >= limit => {
                    let lines = words::waits_for_peers(rank, size, &call, since.elapsed());
                    if waits.replace(lines.join(". ")).is_none() {
                        lines.iter().for_each(|line| say(line));
                    }
                }
                Some(_) => {}
                None => (since, *waits) = (Instant::now(), None),
            }
        }
    }

    /// Waits, for a bounded time, until the attempt's end is in the log and on disk. Does nothing while a rank runs here.
    pub async fn settle(&self, agent: &Agent) {
        match self.role() {
            _ if is_running(agent) => {}
            Role::Leading(leader) => leader.settle().await,
            Role::Following(follower, _) => drop(timeout(SETTLE_TIMEOUT, follower.settled()).await),
            Role::None | Role::Starting(_) => {}
        }
    }

    /// Completes once no other host needs this agent.
    pub async fn linger(&self, agent: &Agent) {
        match self.role() {
            Role::Leading(leader) => leader.linger().await,
            Role::Following(..) => agent.linger().await,
            Role::None | Role::Starting(_) => {}
        }
        agent.finish_calls().await;
    }

    /// The agent is about to end.
    pub async fn close(&self) {
        if let Role::Leading(leader) = self.role() {
            leader.close().await;
        }
    }

    fn greeting(&self, agent: &Agent) -> Greeting {
        let state = if is_running(agent) { State::Running } else { State::Ended };
        match self.role() {
            Role::Leading(leader) => Greeting { job: leader.coordinator.job.to_string(), state, waits: None },
            Role::Following(follower, _) => {
                Greeting { job: follower.route.invitation.job.clone(), state, waits: None }
            }
            Role::None | Role::Starting(_) => Greeting {
                job: self.host.settings.name.clone(),
                state: State::Starting,
                waits: self.waits.lock().clone(),
            },
        }
    }
}

fn is_joining(report: &Report) -> bool {
    matches!(report.stage, Stage::Joining { size: 2.., .. }) && report.end.is_none()
}

#[async_trait::async_trait]
impl Tunnel for Member {
    async fn open(&self) -> Result<Box<dyn Pipe>, ApiError> {
        match self.role() {
            Role::None => Err(ApiError::unavailable("the job has no coordinator yet")),
            Role::Starting(coordinator) => Ok(coordinator.connect()),
            Role::Leading(leader) => Ok(leader.coordinator.connect()),
            Role::Following(follower, _) => {
                follower.route.open(GRPC).await.map_err(|cause| {
                    ApiError::unavailable(format!("rank 0's agent cannot be reached: {cause}"))
                })
            }
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Member")
    }
}
