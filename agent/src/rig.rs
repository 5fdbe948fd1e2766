//! The agent as `tests/lab/rig` runs it: with a profiler, a logdir and a wall clock of the test's.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sliceprof_core::artifact::Format;
use sliceprof_core::link::Assignment;
use sliceprof_core::time::WallClock;
use sliceprof_core::{ApiError, ClockOffset, HostInstant, Outcome};
use sliceprof_logdir::{Logdir, Logdirs};
use sliceprof_trace::xspace;

use crate::agent::Agent;
use crate::backend::{Prepared, Profiler, RecordRequest, Recorded};
use crate::config::Config;
use crate::error::TargetError;

/// An outcome and its cause.
pub type Failure = (Outcome, &'static str);

/// Takes the place of every backend, on the agent's own clock.
#[async_trait::async_trait]
pub trait SimulatedProfiler: Send + Sync {
    fn prepare(&self) -> Result<(), Failure>;

    /// Gives an XSpace. Dropping the future ends the session.
    async fn record(
        &self,
        assignment: &Assignment,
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
) -> Result<Arc<Agent>, ApiError> {
    let mut agent = Agent::with_clock(config, wall)?;
    agent.simulated = Some(Box::new(move || prepare(&profiler)));
    agent.logdirs = Logdirs::always(logdir);
    Ok(Arc::new(agent))
}

fn prepare(profiler: &Arc<dyn SimulatedProfiler>) -> Result<Prepared, TargetError> {
    profiler.prepare().map_err(error)?;
    Ok(Prepared {
        profiler: Box::new(profiler.clone()),
        clock: ClockOffset::default(),
        round_trip: Duration::ZERO,
        may_freeze: false,
    })
}

#[async_trait::async_trait]
impl Profiler for Arc<dyn SimulatedProfiler> {
    async fn record(
        self: Box<Self>,
        take: RecordRequest<'_>,
    ) -> Result<(Recorded, Vec<String>), TargetError> {
        let RecordRequest { assignment, start, duration, stopped, spool, .. } = take;
        let trace =
            SimulatedProfiler::record(&**self, assignment, start, duration, stopped).await.map_err(error)?;
        let mut draft = spool.draft(trace.len() as u64)?;
        let scanned =
            draft.file.write_all(&trace).and_then(|()| xspace::scan(&trace[..], trace.len() as u64));
        let (facts, layout) = scanned.map_err(|cause| spool.unwritable(&cause))?;
        Ok((Recorded::Spooled { draft, format: Format::XSpace, scanned: Some((facts, layout)) }, Vec::new()))
    }
}

fn error((outcome, cause): Failure) -> TargetError {
    TargetError::new(outcome, cause)
}
