//! One host's part of a capture: it dials the coordinator, drives the local profilers, spools and delivers.
//!
//! The coordinator sends [`Assignment`](sliceprof_core::link::Assignment)s. [`tasks`] keeps one task for each assigned
//! target, and that task, a [`task`], goes from preparing to delivering on its own, link or no link.

pub mod backend;
mod clock;
mod clock_step;
mod deliver;
mod error;
pub mod injob;
mod inspect;
mod leases;
mod link;
mod outbox;
#[cfg(feature = "rig")]
pub mod rig;
mod round;
mod sampler;
mod spool;
mod task;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sliceprof_core::link::Declared;
use sliceprof_core::time::WallClock;
use sliceprof_core::{ApiError, check_name};
use sliceprof_proto::Dialer;
use tokio::sync::Semaphore;

pub use self::error::TargetError;
pub use self::spool::SpoolLimits;

/// Reading a trace for its summary takes a core, and the cores are the job's.
const SUMMARIES_AT_ONCE: usize = 2;
const DELIVERIES_AT_ONCE: usize = 8;
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub coordinator: Dialer,
    pub state_dir: PathBuf,
    pub targets: Vec<Declared>,
    pub placement: Placement,
    /// Send traces through the coordinator even when the logdir is a bucket.
    pub always_relay: bool,
    pub spool: SpoolLimits,
    pub backends: backend::Settings,
    pub injob: injob::Settings,
}

/// Where the agent runs, relative to its targets and its coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Beside the targets that it declares, and dials no others.
    Host,
    /// On a Kubernetes node or in a pod, serving the pods that the coordinator finds there.
    Kubernetes,
    /// In the coordinator's process, with its clock and its disk, far from the targets: direct mode.
    BuiltIn,
}

pub struct Agent {
    config: Config,
    spool: spool::Spool,
    outbox: outbox::StatusOutbox,
    uplink: Arc<link::Uplink>,
    clock: clock::LinkClock,
    leases: leases::Leases,
    backends: backend::Backends,
    logdirs: deliver::Logdirs,
    summaries: Semaphore,
    deliveries: Semaphore,
    #[cfg(feature = "rig")]
    simulated: Option<Arc<dyn rig::SimulatedProfiler>>,
}

impl Agent {
    /// Takes the state directory. No profiler is touched until a capture asks for it.
    pub fn open(config: Config) -> Result<Arc<Self>, ApiError> {
        Self::with_clock(config, WallClock::new(SystemTime::now)).map(Arc::new)
    }

    fn with_clock(config: Config, wall: WallClock) -> Result<Self, ApiError> {
        check_name("agent name", &config.name)?;
        let locality = match config.placement {
            Placement::Host => backend::Locality::Declared,
            Placement::Kubernetes => backend::Locality::NodePods,
            Placement::BuiltIn => backend::Locality::Remote,
        };
        let uplink = Arc::<link::Uplink>::default();
        Ok(Self {
            spool: spool::Spool::open(&config.state_dir, config.spool)?,
            outbox: outbox::StatusOutbox::default(),
            clock: clock::LinkClock::new(uplink.clone(), wall),
            uplink,
            leases: leases::Leases::default(),
            backends: backend::Backends::new(backend::Settings {
                locality,
                target_count: config.targets.len(),
                ..config.backends.clone()
            }),
            logdirs: deliver::Logdirs::default(),
            summaries: Semaphore::new(SUMMARIES_AT_ONCE),
            deliveries: Semaphore::new(DELIVERIES_AT_ONCE),
            #[cfg(feature = "rig")]
            simulated: None,
            config,
        })
    }

    /// Serves until `shutdown`, or until the coordinator turns this agent away for good. Every profiler is
    /// released before it returns; spooled traces stay for the next start.
    pub async fn run(self: &Arc<Self>, shutdown: impl Future<Output = ()>) -> Result<(), ApiError> {
        let mut tasks = tasks::Tasks::new(self.clone());
        let result = tokio::select! {
            refusal = link::keep_attached(self, &mut tasks) => Err(refusal),
            refusal = injob::serve(self) => Err(refusal),
            () = self.spool.expire_forever(&self.clock.wall) => Ok(()),
            () = shutdown => Ok(()),
        };
        tasks.abandon_all().await;
        if tokio::time::timeout(CLEANUP_TIMEOUT, self.backends.cleaned_up()).await.is_err() {
            tracing::warn!("a profiler did not confirm that it stopped, and may still be running");
        }
        result
    }
}
