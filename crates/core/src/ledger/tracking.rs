//! What the stall rule and the slowdown rule remember of the current attempt.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pace::{Lap, Pace};
use super::trigger::SlowStepRule;
use crate::RefInstant;

#[derive(Default)]
pub(super) struct Stall {
    /// When the stall began that stacks are being taken of.
    pub examining: Option<RefInstant>,
    /// A stall that was no hang is examined again once it has lasted this long.
    pub examine_after: Duration,
}

/// The best pace that a loop has kept up. It is stored, so that a restart of the coordinator ends no slowdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub source: u64,
    pub step_time: Duration,
}

#[derive(Default)]
pub(super) struct Slowdowns {
    pub source: Option<u64>,
    pub block: Vec<Lap>,
    pub blocks: u32,
    /// Laps in a row that would begin a slowdown, or end the one that lasts.
    pub streak: Vec<Lap>,
    /// A step that takes longer is slow.
    pub limit_secs: Option<f64>,
    /// The ranks' own samples have shown its cause.
    pub is_explained: bool,
}

/// What a job says of its steps through `StepReporter`.
#[derive(Default)]
pub(super) struct Reporter {
    pub step: i64,
    pub pace: Pace,
    pub rule: Option<SlowStepRule>,
    pub heard: RefInstant,
    /// By how much its numbers last rose.
    pub stride: Option<i64>,
    pub source: u64,
}
