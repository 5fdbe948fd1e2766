//! What each op of one device takes in a mean step.

use std::collections::HashMap;

use sliceprof_core::statistics::mean;

use super::detail::Op;
use super::track::Track;
use super::{CostCategory, Step};

#[derive(Default)]
pub(super) struct OpTimes {
    /// The mean of the steps that the device recorded, and that hold no other loop.
    pub period_ns: f64,
    pub compute_ns: f64,
    pub wait_ns: f64,
    pub ops: Vec<OpTime>,
}

pub(super) struct OpTime {
    /// An index into the activities.
    pub op: usize,
    /// With the ops that it holds. Of a collective, only what no kernel hides.
    pub ns: f64,
    pub calls: f64,
    /// Of a collective: a call for which nobody is late.
    pub quick_ns: Option<f64>,
}

impl OpTimes {
    /// A CPU's track holds the ops of several `devices`. For its `stretches` see [`super::handoffs`].
    pub fn of(track: &Track, ops: &[Op], devices: usize, stretches: &HashMap<String, f64>) -> Self {
        let counted = |step: &Step| !step.holds_another_loop() && step.compute_ns + step.wait_ns > 0;
        let steps: Vec<_> = track.steps().filter(counted).collect();
        let part = |part: fn(&Step) -> u64| mean(steps.iter().map(|step| part(step) as f64)).unwrap_or(0.0);
        let (count, exposures) = ((steps.len() * devices.max(1)) as f64, track.exposures());
        let times =
            track.costs.iter().zip(ops).enumerate().filter(|(_, (time, _))| time.calls > 0 && count > 0.0);
        let ops = times.map(|(index, (time, op))| {
            let (category, factor) = match op.is_collective {
                true => (CostCategory::Collective, exposures.get(&index)),
                false => (CostCategory::Device, stretches.get(&op.name)),
            };
            let ns = time.ns[category as usize][0] as f64 * factor.unwrap_or(&1.0) / count;
            OpTime { op: index, ns, calls: time.calls as f64 / count, quick_ns: time.quick_ns() }
        });
        Self {
            period_ns: part(|step| step.period_ns),
            compute_ns: part(|step| step.compute_ns),
            wait_ns: part(|step| step.wait_ns),
            ops: ops.collect(),
        }
    }

    /// A device that joins no collective never waits, and says nothing of who is waited for.
    pub fn is_busier_than(&self, other: &Self) -> bool {
        let rank = |times: &Self| (times.wait_ns > 0.0, times.compute_ns);
        rank(self) > rank(other)
    }
}
