//! What the first pass over a trace finds, in no profiler's words.

use super::track::Running;
use super::{Call, LoopStats, Marker, RoleHints, Step, StepSource, Total};

#[derive(Default)]
pub(super) struct Outline {
    pub source: Option<StepSource>,
    /// Every whole step, in order.
    pub steps: Vec<Step>,
    /// See [`super::Summary::numbered`].
    pub numbered: bool,
    pub marker: Option<Marker>,
    /// Those that mark every step, or its parts, and so say nothing of what is done in it.
    pub markers: Vec<String>,
    pub loop_stats: LoopStats,
    pub role: RoleHints,
    /// The id of the main program.
    pub program: Option<u64>,
    pub programs: Vec<Total>,
    /// For each accelerator, if the gaps between the ops of a run are the device's own time.
    pub runs: Vec<Running>,
    /// Of the device that sets the pace.
    pub running: Option<Running>,
    /// The global ids of the CPU devices.
    pub cpu_devices: Vec<i64>,
    /// The time for which all devices were watched.
    pub device_ns: f64,
    pub calls: Vec<Call>,
}
