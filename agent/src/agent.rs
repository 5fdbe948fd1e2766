//! What an agent's tasks share.

use std::sync::Arc;
use std::time::SystemTime;

use sliceprof_core::link::Declared;
use sliceprof_core::time::WallClock;
use sliceprof_core::{ApiError, check_name};
use tokio::sync::{Semaphore, watch};

use crate::backend::{self, Backends};
use crate::clock::LinkClock;
use crate::config::{Behavior, Config};
use crate::hooks::Hooks;
use crate::leases::Leases;
use crate::outbox::StatusOutbox;
use crate::spool::Spool;
use crate::uplink::Uplink;

/// Reading a trace for its summary takes a core, and the cores are the job's.
const SUMMARIES_AT_ONCE: usize = 2;
const DELIVERIES_AT_ONCE: usize = 8;
const PREPARATIONS_AT_ONCE: usize = 4;

pub struct Agent {
    pub(crate) config: Config,
    pub(crate) behavior: Behavior,
    /// Those of the configuration, or under `sliceprof run` those that the hooks make.
    pub(crate) targets: watch::Sender<Vec<Declared>>,
    pub(crate) hooks: Hooks,
    pub(crate) spool: Spool,
    pub(crate) outbox: StatusOutbox,
    pub(crate) uplink: Arc<Uplink>,
    pub(crate) clock: LinkClock,
    pub(crate) leases: Leases,
    pub(crate) backends: Backends,
    pub(crate) logdirs: sliceprof_logdir::Logdirs,
    pub(crate) preparations: Semaphore,
    pub(crate) summaries: Semaphore,
    pub(crate) deliveries: Semaphore,
    /// Takes the place of every backend.
    #[cfg(feature = "rig")]
    pub(crate) simulated:
        Option<Box<dyn Fn() -> Result<backend::Prepared, crate::error::TargetError> + Send + Sync>>,
}

impl Agent {
    /// Takes the state directory. No profiler is touched until a capture asks for it.
    pub fn open(config: Config) -> Result<Arc<Self>, ApiError> {
        Self::with_clock(config, WallClock::new(SystemTime::now)).map(Arc::new)
    }

    pub(crate) fn with_clock(config: Config, wall: WallClock) -> Result<Self, ApiError> {
        check_name("agent name", &config.name)?;
        let (behavior, uplink) = (config.behavior(), Arc::<Uplink>::default());
        Ok(Self {
            targets: watch::Sender::new(config.targets.clone()),
            hooks: Hooks::default(),
            spool: Spool::open(&config.state_dir, config.spool)?,
            outbox: StatusOutbox::default(),
            clock: LinkClock::new(uplink.clone(), wall, behavior.shares_coordinator_clock),
            uplink,
            leases: Leases::default(),
            backends: Backends::new(backend::Settings {
                locality: behavior.locality,
                target_count: config.targets.len(),
                ..config.backends.clone()
            }),
            logdirs: Default::default(),
            preparations: Semaphore::new(PREPARATIONS_AT_ONCE),
            summaries: Semaphore::new(SUMMARIES_AT_ONCE),
            deliveries: Semaphore::new(DELIVERIES_AT_ONCE),
            #[cfg(feature = "rig")]
            simulated: None,
            behavior,
            config,
        })
    }
}
