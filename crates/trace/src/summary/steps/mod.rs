//! Makes steps of what the prepass found.
//!
//! JAX dispatches ahead of its devices, so a marker times the dispatch, and the pace comes from the runs of
//! the main program. A step lasts from the end of one run to the end of the next. Markers lend their names
//! and numbers, and join the runs that they launched into one step.

mod choose;
mod groups;
mod host_need;
mod launches;
mod loops;
mod marked;
mod of_runs;

use super::prepass::Program;
use super::{LoopStats, Marker, Step, StepSource};

/// The loop of a trace that is analysed.
#[derive(Default)]
pub(super) struct Loop<'s> {
    pub source: Option<StepSource>,
    /// Every whole step, in order.
    pub steps: Vec<Step>,
    /// See [`super::Summary::numbered`].
    pub numbered: bool,
    pub marker: Option<Marker>,
    /// The device that sets the pace, and its main program.
    pub main: Option<(usize, &'s Program)>,
    pub loop_stats: LoopStats,
}
