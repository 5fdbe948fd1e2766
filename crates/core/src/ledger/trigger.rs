//! What a job asks to be done about its slowdowns, and the capture that follows.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Setting, Tracer};
use crate::{ApiError, RefInstant};

/// A budget is so many captures in any stretch of this length.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(24 * 3600);

const MAX_SUSTAIN: u32 = 1000;
const MAX_BUDGET: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowStepRule {
    /// A step is slow if it takes more than this multiple of the usual time.
    pub factor: f64,
    /// How many laps in a row must be slow. A checkpoint or an evaluation slows only one.
    pub sustain: u32,
    /// These two limit captures, and never incidents.
    pub cooldown: Duration,
    pub budget: u32,
    /// Unset means one that holds a few of the slow steps.
    pub window: Option<Duration>,
}

impl SlowStepRule {
    /// With the other defaults of the Python package's `SlowSteps`.
    pub fn with_factor(factor: f64) -> Self {
        Self { factor, sustain: 5, cooldown: Duration::from_secs(600), budget: 3, window: None }
    }

    pub fn checked(self) -> Result<Self, ApiError> {
        let Self { factor, sustain, budget, .. } = self;
        let problem = if !(factor.is_finite() && factor > 1.0) {
            format!("factor is {factor}; give one above 1")
        } else if !(1..=MAX_SUSTAIN).contains(&sustain) {
            format!("sustain is {sustain}; give from 1 to {MAX_SUSTAIN} steps")
        } else if !(1..=MAX_BUDGET).contains(&budget) {
            format!("budget is {budget}; give from 1 to {MAX_BUDGET} captures")
        } else {
            return Ok(self);
        };
        Err(ApiError::invalid(format!("the slow-step {problem}")))
    }

    /// `earlier` are the times of the job's earlier captures of slowdowns.
    pub fn allows_capture(&self, now: RefInstant, earlier: &[RefInstant]) -> bool {
        let within = |span| earlier.iter().filter(|taken| now.since(**taken) < span).count();
        within(self.cooldown) == 0 && within(BUDGET_PERIOD) < self.budget as usize
    }
}

/// A slowdown that has just begun, and the capture that would show it.
#[derive(Clone, Debug, PartialEq)]
pub struct Slowdown {
    /// The time of its incident.
    pub began: RefInstant,
    pub why: String,
    pub window: Duration,
    pub rule: SlowStepRule,
}

/// The tracers for a window that nobody asked for, on devices that the framework calls `platform`.
pub fn unasked_tracer(platform: &str) -> Tracer {
    match platform {
        "cpu" => Tracer::default(),
        // Tracing every SparseCore swells a trace, and pushes its collectives out of the device's buffer.
        "tpu" => {
            let limits = ["tpu_num_sparse_cores_to_trace", "tpu_num_sparse_core_tiles_to_trace"];
            Tracer { advanced: limits.map(|key| (key.into(), Setting::Int(1))).into(), ..Tracer::default() }
        }
        // Jobs have crashed when CUDA's tracer stopped, and a platform that we do not know may be CUDA.
        _ => Tracer { device_level: Some(0), ..Tracer::default() },
    }
}
