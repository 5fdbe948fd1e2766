//! The coordinator of a single job, inside another process. Whoever hands it a connection has checked the caller.

use std::sync::Arc;

use futures::StreamExt;
use sliceprof_core::ledger::{Attempt, JobStatus};
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant};
use sliceprof_net::Pipe;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::access::{Access, Authority, Presented, Principal, Rights};
use crate::dashboard::{self, Gate, Sessions};
use crate::engine::Engine;
use crate::listen::{Peer, Socket};
use crate::metrics::Metrics;
use crate::schedules::Schedules;
use crate::server::serve_routes;
use crate::service::Service;
use crate::store::Memory;
use crate::{Policy, injob, now};

/// A training host has hundreds of cores, and they are the job's.
const THREADS: usize = 2;
const PIPE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Live,
    /// It answers from what is stored, and expects no agent.
    Replay,
}

/// It has threads of its own, so that dropping it ends every task and connection.
pub struct JobCoordinator {
    pub job: JobRef,
    pub engine: Arc<Engine>,
    sockets: mpsc::UnboundedSender<Socket>,
    _threads: Threads,
}

impl JobCoordinator {
    pub async fn start(
        job: JobRef,
        policy: Policy,
        store: Arc<Memory>,
        mode: Mode,
    ) -> Result<Self, ApiError> {
        let failed =
            |cause: &dyn std::fmt::Display| ApiError::precondition(format!("cannot start threads: {cause}"));
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).enable_all().build();
        let runtime = runtime.map_err(|cause| failed(&cause))?;
        let (handle, threads) = (runtime.handle().clone(), Threads(Some(runtime)));
        let (sockets, incoming) = mpsc::unbounded_channel();
        let access = Access(vec![Arc::new(OneJob(job.clone()))]);
        let open = handle.spawn(async move {
            let engine = Engine::open(store, policy, None, Metrics::new(), CancellationToken::new()).await?;
            let service = Service::new(engine.clone(), Schedules::open(engine.clone()).await?, access);
            let routes = injob::add_routes(service.routes(), service.clone());
            let routes = dashboard::add_routes(routes, service.clone(), Sessions::default(), Gate::default());
            tokio::spawn(serve_routes(routes, UnboundedReceiverStream::new(incoming).boxed(), true));
            match mode {
                Mode::Live => drop(tokio::spawn(async move {
                    tokio::join!(service.engine.run_forever(), service.schedules.run_forever())
                })),
                Mode::Replay => engine.registry.end_warm_up(),
            }
            Ok::<_, ApiError>(engine)
        });
        let engine = open.await.map_err(|cause| failed(&cause))??;
        Ok(Self { job, engine, sockets, _threads: threads })
    }

    /// `None` until a process has reported.
    pub fn status(&self) -> Option<JobStatus> {
        let stall_after = self.engine.policy.stall_after;
        self.engine.read_ledger(&self.job, |ledger| ledger.status(now(), RefInstant::default(), stall_after))
    }

    /// The latest attempt, which is cheaper to ask for than the status.
    pub fn attempt(&self) -> Option<Attempt> {
        self.engine.read_ledger(&self.job, |ledger| ledger.attempts().last().cloned())?
    }

    /// Completes once the webhook, if there is one, has had every message about what has happened so far.
    pub async fn paged(&self) {
        let asked = now();
        if self.engine.policy.on_call.webhook.is_some() {
            let _ = self.engine.paged.subscribe().wait_for(|until| *until > asked).await;
        }
    }

    /// Whoever is at the other end has every right.
    pub fn serve(&self, pipe: impl Pipe + 'static) {
        let _ = self.sockets.send(Socket::new(pipe, Peer::default()));
    }

    /// A connection from within this process.
    pub fn connect(&self) -> Box<dyn Pipe> {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        self.serve(theirs);
        Box::new(ours)
    }
}

struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// Every target is of this job, whatever name its host had for it.
#[derive(Clone)]
struct OneJob(JobRef);

#[async_trait::async_trait]
impl Authority for OneJob {
    async fn caller(&self, _: &Presented) -> Result<Option<Principal>, ApiError> {
        Ok(Some(Principal { name: "anonymous".into(), rights: None }))
    }

    async fn agent(&self, _: &Presented, name: &str) -> Result<Option<Principal>, ApiError> {
        Ok(Some(Principal { name: name.into(), rights: Some(Arc::new(self.clone())) }))
    }
}

#[async_trait::async_trait]
impl Rights for OneJob {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError> {
        Ok(*job == self.0)
    }

    fn remedy(&self, _: &JobRef) -> String {
        format!("this is the coordinator of job {} alone", self.0)
    }

    async fn rename(&self, targets: &mut [Declared]) -> Result<(), ApiError> {
        targets.iter_mut().for_each(|target| target.job = self.0.clone());
        Ok(())
    }
}
