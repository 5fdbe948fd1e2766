//! The agent as `lab/rig` runs it: with a profiler, a logdir and a wall clock of the test's.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sliceprof_core::link::Order;
use sliceprof_core::time::WallClock;
use sliceprof_core::{ClockOffset, HostInstant, Outcome, Refusal};
use sliceprof_logdir::{Logdir, xspace};

use crate::backend::{Prepared, Profiler, Recorded, Take};
use crate::{Agent, Config, Fault};

/// An outcome and its cause.
pub type Failure = (Outcome, &'static str);

/// Takes the place of every backend, on the agent's own clock.
#[async_trait::async_trait]
pub trait SimulatedProfiler: Send + Sync {
    fn prepare(&self) -> Result<(), Failure>;

    /// Gives an XSpace. Dropping the future ends the session.
    async fn record(
        &self,
        order: &Order,
        start: HostInstant,
        duration: Duration,
        stopped: BoxFuture<'_, ()>,
    ) -> Result<Vec<u8>, Failure>;
}

pub fn open(
    config: Config,
    profiler: Arc<dyn SimulatedProfiler>,
    logdir: Logdir,
    wall: WallClock,
) -> Result<Arc<Agent>, Refusal> {
    let mut agent = Agent::with_clock(config, wall)?;
    (agent.simulated, agent.logdirs.substitute) = (Some(profiler), Some(logdir));
    Ok(Arc::new(agent))
}

pub(crate) fn prepare(profiler: &Arc<dyn SimulatedProfiler>) -> Result<Prepared, Fault> {
    profiler.prepare().map_err(fault)?;
    Ok(Prepared {
        profiler: Box::new(profiler.clone()),
        clock: ClockOffset::default(),
        round_trip: Duration::ZERO,
        freeze_risk: Default::default(),
    })
}

#[async_trait::async_trait]
impl Profiler for Arc<dyn SimulatedProfiler> {
    async fn record(self: Box<Self>, take: Take<'_>) -> Result<(Recorded, Vec<String>), Fault> {
        let Take { order, start, duration, stopped, spool, .. } = take;
        let trace =
            SimulatedProfiler::record(&**self, order, start, duration, stopped).await.map_err(fault)?;
        let mut draft = spool.draft(trace.len() as u64)?;
        let scanned =
            draft.file.write_all(&trace).and_then(|()| xspace::scan(&trace[..], trace.len() as u64));
        let (facts, layout) = scanned.map_err(|cause| spool.unwritable(&cause))?;
        Ok((Recorded::XSpace(draft, facts, layout), Vec::new()))
    }
}

fn fault((outcome, cause): Failure) -> Fault {
    Fault::new(outcome, cause)
}
