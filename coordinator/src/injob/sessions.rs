//! Brings the traces that a job's processes took themselves into one session, and writes its manifest.
//!
//! Nothing here is durable, and nothing need be: a process keeps its file until it is told that it is stored.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::link::{Status, StatusReport};
use sliceprof_core::spec::{Backend, JobRef};
use sliceprof_core::{ApiError, ErrorCode, RefInstant, Spec, Window, check_name};
use sliceprof_logdir::Logdir;
use sliceprof_proto::link::hand_in_part::Part;
use sliceprof_proto::link::{HandInPart, Seat, SessionQuery};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::Door;
use super::gathering::{Gathering, Purpose};
use super::members::{Member, forbidden};
use crate::access::{Presented, audit, audit_refusal};
use crate::engine::Engine;
use crate::now;

/// How long the first trace waits for the others, so that the earliest start can be the origin of all.
const JOIN_WAIT: Duration = Duration::from_secs(10);
/// A session that is still short of traces is closed once nothing has happened to it for this long.
const QUIET: Duration = Duration::from_secs(300);
/// A closed session is remembered for a process that missed our answer and asks again.
const AFTERLIFE: Duration = Duration::from_secs(60);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MANIFEST_TRIES: u32 = 10;
const MAX_SESSIONS_PER_JOB: usize = 1024;
const MAX_LABEL: usize = 64;
const MAX_FILE: u64 = 32 << 30;

type Shared = watch::Sender<Gathering>;

#[derive(Clone, Default)]
pub struct Sessions(Arc<Mutex<Vec<Shared>>>);

impl Door {
    pub(super) async fn join(&self, member: &Member, query: SessionQuery) -> Result<Seat, ApiError> {
        let engine = &self.service.engine;
        check_name("label", &query.label)?;
        let purpose = Purpose {
            job: member.job.clone(),
            logdir: logdir_for(engine, &member.job, &query)
                .map_err(|refusal| audit_refusal(&member.caller(), refusal))?,
            backend: Backend::from(query.backend()),
            label: query.label.chars().take(MAX_LABEL).collect(),
        };
        let window =
            Window { start: RefInstant(query.start), duration: Duration::from_nanos(query.duration_ns) };
        let joined = join_any(&self.sessions.0.lock(), &purpose, member, window);
        let shared = match joined {
            Some(shared) => shared,
            None => self.begin(purpose, member, window, query.all_processes).await?,
        };
        let mut changes = shared.subscribe();
        let _ = changes.wait_for(|gathering| gathering.origin.is_some()).await;
        let gathering = shared.borrow();
        Ok(Seat {
            logdir: gathering.purpose.logdir.clone(),
            session: gathering.session.clone(),
            name: gathering.name_of(member.rank).unwrap_or_default(),
            origin: gathering.origin.unwrap_or(window.start).0,
        })
    }

    async fn begin(
        &self,
        purpose: Purpose,
        member: &Member,
        window: Window,
        all: bool,
    ) -> Result<Shared, ApiError> {
        let logdir = self.service.engine.policy.roots.open(&purpose.logdir).map_err(ApiError::unavailable)?;
        let mut targets = self.members.of_job(&member.job).await?;
        targets.retain(|target| all || target.rank == member.rank);
        if !targets.iter().any(|target| target.rank == member.rank) {
            return Err(ApiError::unavailable(format!(
                "job {} has no rank {} just now; try again",
                member.job, member.rank
            )));
        }
        let mut sessions = self.sessions.0.lock();
        // Another process may have begun it while the targets were looked up.
        if let Some(shared) = join_any(&sessions, &purpose, member, window) {
            return Ok(shared);
        }
        if sessions.iter().filter(|shared| shared.borrow().purpose.job == member.job).count()
            >= MAX_SESSIONS_PER_JOB
        {
            let message = format!(
                "job {} has begun {MAX_SESSIONS_PER_JOB} sessions within minutes; trace less often",
                member.job
            );
            return Err(ApiError::new(ErrorCode::Limit, message));
        }
        let mut gathering = Gathering::new(purpose, member, window, targets, now());
        gathering.join(member, window);
        audit(&member.caller(), "hand in", &member.job, &gathering.session);
        let shared = Shared::new(gathering);
        sessions.push(shared.clone());
        tokio::spawn(self.sessions.clone().see_through(shared.clone(), logdir));
        Ok(shared)
    }

    pub(super) async fn take_in(
        &self,
        presented: Presented,
        mut parts: Streaming<HandInPart>,
    ) -> Result<(), ApiError> {
        let out_of_order = || ApiError::invalid("the trace is too long, or its parts are out of order");
        let Part::Begin(begin) = next(&mut parts).await? else { return Err(out_of_order()) };
        let member = self.members.identify(&presented, begin.process.unwrap_or_default()).await?;
        let closed =
            || ApiError::unavailable(format!("session {} is closed; try again for a new one", begin.session));
        let shared =
            self.sessions.0.lock().iter().find(|shared| shared.borrow().session == begin.session).cloned();
        let shared = shared.ok_or_else(closed)?;
        let (purpose, name, has_settled) = {
            let gathering = shared.borrow();
            (gathering.purpose.clone(), gathering.name_of(member.rank), gathering.has_settled(member.rank))
        };
        let name = name.filter(|_| purpose.job == member.job);
        let name = name.ok_or_else(|| {
            forbidden(format!("session {} expects no trace from this process", begin.session))
        })?;
        if has_settled {
            return Ok(());
        }

        let mut upload = None;
        // Those who find no turn come back, so that waiting costs the coordinator no buffers.
        let turn = begin.has_data.then(|| self.service.relays.try_acquire()).transpose();
        let turn =
            turn.map_err(|_| ApiError::new(ErrorCode::Conflict, "the coordinator is storing other traces"))?;
        if turn.is_some() {
            let logdir =
                self.service.engine.policy.roots.open(&purpose.logdir).map_err(ApiError::unavailable)?;
            upload = Some(logdir.upload(&begin.session, &purpose.backend.format().file_name(&name)));
        }
        let failed =
            |cause: sliceprof_logdir::Error| ApiError::unavailable(format!("the coordinator {cause}"));
        let mut bytes = 0;
        let report = loop {
            // Touching the session keeps it open for as long as a large trace takes.
            shared.send_modify(|_| {});
            match (next(&mut parts).await?, &mut upload) {
                (Part::Data(chunk), Some(upload)) if bytes < MAX_FILE => {
                    bytes += chunk.len() as u64;
                    upload.write(chunk).await.map_err(failed)?;
                }
                (Part::End(report), _) => break StatusReport::try_from(report)?,
                _ => return Err(out_of_order()),
            }
        };
        let Status::Settled { result, evidence } = report.status else { return Err(out_of_order()) };
        if shared.borrow().is_closed {
            return Err(closed());
        }
        if let Some(upload) = upload {
            upload.finish(Some(result.artifacts.sha256().unwrap_or(""))).await.map_err(failed)?;
        }
        shared.send_modify(|gathering| gathering.settle(member.rank, *result, evidence.whole_steps));
        Ok(())
    }
}

impl Sessions {
    async fn see_through(self, shared: Shared, logdir: Logdir) {
        let mut changes = shared.subscribe();
        let _ = timeout(JOIN_WAIT, changes.wait_for(Gathering::have_all_joined)).await;
        shared.send_modify(Gathering::fix_origin);
        while !shared.borrow().have_all_settled() && timeout(QUIET, changes.changed()).await.is_ok() {}
        shared.send_modify(|gathering| gathering.is_closed = true);

        let manifest = shared.borrow().manifest();
        if let Some(manifest) = manifest {
            for tries in 1..=MANIFEST_TRIES {
                let Err(cause) = logdir.write_manifest(&manifest).await else { break };
                tracing::warn!(
                    session = manifest.session,
                    "the coordinator {cause} (try {tries} of {MANIFEST_TRIES})"
                );
                sleep(Duration::from_secs(tries.into())).await;
            }
        }
        sleep(AFTERLIFE).await;
        self.0.lock().retain(|other| !other.same_channel(&shared));
    }
}

fn join_any(sessions: &[Shared], purpose: &Purpose, member: &Member, window: Window) -> Option<Shared> {
    let shared =
        sessions.iter().rev().find(|shared| shared.borrow().has_place_for(purpose, member.rank, window))?;
    shared.send_modify(|gathering| gathering.join(member, window));
    Some(shared.clone())
}

/// The logdir with its subfolder, under the same rules as a capture's.
fn logdir_for(engine: &Engine, job: &JobRef, query: &SessionQuery) -> Result<String, ApiError> {
    let allowed = |logdir| engine.validate(&Spec { logdir, ..Spec::new(job.clone()) });
    let base = allowed(Some(query.logdir.clone()).filter(|logdir| !logdir.is_empty()))?;
    if query.subfolder.is_empty() {
        return Ok(base);
    }
    query.subfolder.split('/').try_for_each(|part| check_name("subfolder", part))?;
    let under = |base: &str| allowed(Some(format!("{}/{}", base.trim_end_matches('/'), query.subfolder)));
    under(&base).or_else(|refusal| match job {
        // Of a default logdir that namespaces share, a workload may choose folders only in its own part.
        JobRef::Workload(workload) if query.logdir.is_empty() => {
            under(&format!("{base}/{}", workload.namespace))
        }
        _ => Err(refusal),
    })
}

async fn next(parts: &mut Streaming<HandInPart>) -> Result<Part, ApiError> {
    let part = timeout(STALL_TIMEOUT, parts.message()).await.ok().and_then(|message| message.ok()??.part);
    part.ok_or_else(|| ApiError::unavailable("the trace stalled or broke off"))
}
