//! An agent's long-lived call: assignments go down, reports come up, and its clock is read against ours.

use std::collections::HashSet;
use std::time::Duration;

use futures::StreamExt;
use sliceprof_core::ledger::{Report, Stage};
use sliceprof_core::link::{Declared, MAX_JOB_SIZE, SpoolEntry};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, check_name, host_of_process, process_name};
use sliceprof_proto::link::link_server::Link;
use sliceprof_proto::link::{self, FromAgent, Hello, RelayPart, RelayReply, ToAgent, from_agent, to_agent};
use sliceprof_proto::link_version::{self, Peer};
use sliceprof_proto::status_from;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Service};
use crate::access::{Presented, Principal, denied};
use crate::engine::{Input, Spooled};
use crate::now;
use crate::registry::{self, Assignments, Outbound, Process, send};

const MAX_TURNS_WANTED: usize = 256;
const MAX_SPOOL_ENTRIES: usize = 2048;
pub(super) const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

#[tonic::async_trait]
impl Link for Service {
    type AttachStream = Replies<ToAgent>;
    type RelayStream = Replies<RelayReply>;

    async fn attach(
        &self,
        request: Request<Streaming<FromAgent>>,
    ) -> Result<Response<Replies<ToAgent>>, Status> {
        let presented = Presented::in_grpc(&request);
        self.refuse_strangers(&presented).await.map_err(status_from)?;
        link_version::check(request.metadata(), Peer::Agent).map_err(status_from)?;
        let mut inbound = request.into_inner();
        let Ok(Ok(Some(FromAgent { message: Some(from_agent::Message::Hello(hello)) }))) =
            timeout(OPENING_TIMEOUT, inbound.message()).await
        else {
            return Err(Status::unavailable("the link did not open with a hello"));
        };
        let (principal, declared) = self.vet(&presented, &hello).await.map_err(status_from)?;
        let run = self.vet_run(&principal, hello.run, &declared).await.map_err(status_from)?;

        let (outbound, replies) = mpsc::channel(4);
        let link = registry::Link { outbound, replaced: CancellationToken::new() };
        let assignments = self
            .engine
            .registry
            .attach(
                &hello.name,
                Process { instance: hello.instance, id: hello.process },
                declared,
                link.clone(),
            )
            .map_err(status_from)?;
        tracing::debug!(agent = hello.name, "attached");
        run.iter().for_each(|(job, _)| self.engine.note_job_of(&hello.name, job));
        tokio::spawn(self.clone().converse(hello.name, principal, run, link, assignments, inbound));
        let replies = ReceiverStream::new(replies).map(|message| Ok(ToAgent { message: Some(*message) }));
        let mut response = Response::new(replies.boxed());
        link_version::stamp(response.metadata_mut());
        Ok(response)
    }

    async fn relay(
        &self,
        request: Request<Streaming<RelayPart>>,
    ) -> Result<Response<Replies<RelayReply>>, Status> {
        let presented = Presented::in_grpc(&request);
        self.refuse_strangers(&presented).await.map_err(status_from)?;
        self.begin_relay(presented, request.into_inner()).await.map(Response::new).map_err(status_from)
    }
}

impl Service {
    /// The agent's name is in its first message, but credentials that are no agent's are refused before that is read.
    async fn refuse_strangers(&self, presented: &Presented) -> Result<(), ApiError> {
        for authority in &self.access.0 {
            if !matches!(authority.agent(presented, "").await, Ok(None))
                || !presented.certificate_names.is_empty()
            {
                return Ok(());
            }
        }
        self.access.agent(presented, "").await.map(drop)
    }

    async fn vet(
        &self,
        presented: &Presented,
        hello: &Hello,
    ) -> Result<(Principal, Vec<Declared>), ApiError> {
        check_name("agent name", &hello.name)?;
        let agent = self.access.agent(presented, &hello.name).await?;
        let mut declared: Vec<Declared> =
            hello.targets.iter().cloned().map(TryInto::try_into).collect::<Result<_, _>>()?;
        if let Some(rights) = &agent.rights {
            rights.rename(&mut declared).await.map_err(denied)?;
        }
        let mut ranks = HashSet::new();
        if let Some(Declared { job, rank, .. }) =
            declared.iter().find(|target| !ranks.insert((&target.job, target.rank)))
        {
            return Err(ApiError::invalid(format!(
                "rank {rank} of job {job} is declared twice; give each target its own"
            )));
        }
        for job in declared.iter().map(|target| &target.job).collect::<HashSet<_>>() {
            agent.check(job).await?;
        }
        Ok((agent, declared))
    }

    /// The job and host of an agent under `sliceprof run` that has no target yet to name them.
    async fn vet_run(
        &self,
        agent: &Principal,
        run: Option<link::Run>,
        declared: &[Declared],
    ) -> Result<Option<(JobRef, String)>, ApiError> {
        let Some(link::Run { job, host }) = run else { return Ok(None) };
        let mut first = match declared.first() {
            Some(target) => [target.clone()],
            None => [Declared::for_host(job.parse()?, &host)?],
        };
        if declared.is_empty() {
            if let Some(rights) = &agent.rights {
                rights.rename(&mut first).await.map_err(denied)?;
            }
            agent.check(&first[0].job).await?;
        }
        let [Declared { job, name, .. }] = first;
        self.engine.check_room_for(&job)?;
        Ok(name.as_deref().and_then(host_of_process).map(|host| (job, host.into())))
    }

    async fn converse(
        self,
        agent: String,
        principal: Principal,
        run: Option<(JobRef, String)>,
        link: registry::Link,
        assignments: watch::Receiver<Assignments>,
        inbound: Streaming<FromAgent>,
    ) {
        self.announce_presence(&agent, &assignments).await;
        tokio::select! {
            _ = send_assignments(assignments.clone(), self.engine.policy.stall_after, &link.outbound) => {}
            _ = self.listen(&agent, &principal, run, inbound, &link.outbound) => {}
            () = link.replaced.cancelled() => {}
        }
        self.engine.registry.detach(&agent, &link);
        tracing::debug!(agent, "detached");
        self.announce_presence(&agent, &assignments).await;
    }

    /// An agent speaks for a rank only if it has declared it.
    fn take_report(&self, agent: &str, job: &JobRef, host: &str, declared: &[Declared], mut report: Report) {
        let name = match report.stage {
            Stage::Rank { rank, size } => {
                let is_it = |target: &&Declared| (&target.job, target.rank, target.size) == (job, rank, size);
                declared.iter().find(is_it).and_then(|target| target.name.clone())
            }
            Stage::Joining { rank, size, .. } => {
                (rank < size && size <= MAX_JOB_SIZE).then(|| process_name(host, rank))
            }
            Stage::Command => Some(host.into()),
        };
        if let Stage::Rank { size, .. } = &mut report.stage
            && self.engine.registry.is_partial()
        {
            *size = declared.len() as u32;
        }
        if let Some(step) = name.and_then(|name| self.engine.take_report(job, agent, &name, report)) {
            self.schedules.step_reported(job, step);
        }
    }

    async fn announce_presence(&self, agent: &str, assignments: &watch::Receiver<Assignments>) {
        self.engine.metrics.agents.set(self.engine.registry.connected() as i64);
        let captures: Vec<_> = assignments.borrow().keys().cloned().collect();
        for capture in captures {
            Box::pin(self.engine.tell(&capture, Input::Presence(agent.into()))).await;
        }
    }

    async fn listen(
        &self,
        agent: &str,
        principal: &Principal,
        run: Option<(JobRef, String)>,
        mut inbound: Streaming<FromAgent>,
        outbound: &Outbound,
    ) -> Option<()> {
        let mut waiting: Vec<JoinHandle<()>> = Vec::new();
        let declared = self.engine.registry.declared(agent);
        loop {
            // What a message needs is boxed, so that thousands of idle links do not each hold room for it.
            let message = Box::new(inbound.message().await.ok()??);
            match message.message {
                Some(from_agent::Message::ClockQuery(link::ClockQuery { serial })) => {
                    send(outbound, to_agent::Message::ClockReply(link::ClockReply { serial, now: now().0 }))
                        .await?;
                }
                Some(from_agent::Message::Report(wire)) => {
                    let (capture, summary) = (wire.capture.clone(), wire.summary.clone());
                    let tell = match wire.try_into() {
                        Ok(report) => Box::pin(
                            self.engine
                                .tell(&capture, Input::Report { agent: agent.into(), report, summary }),
                        ),
                        Err(error) => {
                            tracing::warn!(agent, "ignored a report: {error}");
                            continue;
                        }
                    };
                    tell.await;
                }
                Some(from_agent::Message::Ledger(json)) => {
                    if let (Some((job, host)), Ok(report)) = (&run, serde_json::from_slice(&json)) {
                        self.take_report(agent, job, host, &declared, report);
                    }
                }
                Some(from_agent::Message::Spooled(spooled)) => {
                    self.engine.note_spool(agent, Box::pin(vet_spool(principal, spooled)).await);
                }
                Some(from_agent::Message::TurnWanted(_)) => {
                    waiting.retain(|grant| !grant.is_finished());
                    if waiting.len() < MAX_TURNS_WANTED {
                        waiting.push(tokio::spawn(self.turns.clone().grant(outbound.clone())));
                    }
                }
                Some(from_agent::Message::Hello(_)) | None => tracing::debug!(agent, "ignored a message"),
            }
        }
    }
}

async fn vet_spool(agent: &Principal, spooled: link::SpoolEntries) -> Vec<Spooled> {
    let mut vetted = Vec::new();
    for entry in spooled.entries.into_iter().take(MAX_SPOOL_ENTRIES).flat_map(SpoolEntry::try_from) {
        let job = entry.origin.as_ref().and_then(|origin| origin.job.parse::<JobRef>().ok());
        let has_rights = match &job {
            Some(job) => agent.covers(job).await == Ok(true),
            None => false,
        };
        vetted.push(Spooled { entry, job, has_rights });
    }
    vetted
}

async fn send_assignments(
    mut assignments: watch::Receiver<Assignments>,
    stall_after: Duration,
    outbound: &Outbound,
) -> Option<()> {
    let stall_after_ns = stall_after.as_nanos().try_into().unwrap_or(u64::MAX);
    loop {
        let wire = assignments.borrow_and_update().values().map(|boxed| (**boxed).clone().into()).collect();
        send(
            outbound,
            to_agent::Message::Assignments(link::Assignments { assignments: wire, stall_after_ns }),
        )
        .await?;
        assignments.changed().await.ok()?;
    }
}
