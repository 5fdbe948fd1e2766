//! Adds the hook's samples up into costs.

use std::cmp::Reverse;

use super::hook::Sampled;
use super::spans::SpanReader;
use super::track::{ActivityTime, Track};
use super::{Cost, CostCategory, Op, Step};

const MAX_SAMPLES: usize = 24;

/// The time per step of each sampled name, in a track that holds nothing else.
pub(super) fn costs(track: &Track, reader: &SpanReader, steps: &[Step], knows_thread: bool) -> Vec<Cost> {
    // The hook notices a window up to a tenth of a second late.
    let from_ns = reader.hook.sampled_from_ns.unwrap_or(i64::MIN);
    let seen = |step: &Step| step.end_ns.saturating_sub(from_ns) as f64 / step.period_ns.max(1) as f64;
    let counted = steps.iter().filter(|step| !step.holds_another_loop());
    let steps = counted.map(|step| seen(step).clamp(0.0, 1.0)).sum::<f64>().max(1.0);

    let cost = |(index, (time, activity)): (usize, (&ActivityTime, &Op))| {
        let [own, others] =
            [CostCategory::StepThread, CostCategory::OtherThread].map(|at| time.ns[at as usize]);
        // A collection on any thread stops them all. A compilation in the background stops no other.
        let is_aside = knows_thread && Sampled::of(&activity.name) == Sampled::Compilation;
        let [all, idle] =
            [0, 1].map(|part| own[part].saturating_add(if is_aside { 0 } else { others[part] }));
        (all > 0).then(|| Cost {
            name: activity.name.clone(),
            category: CostCategory::StepThread.into(),
            ns_per_step: (all as f64 / steps) as u64,
            idle_ns_per_step: (idle as f64 / steps) as u64,
            longest_idle_ns: time.longest_idle_ns.min(idle),
            depth: reader.depths.of(index),
            ..Cost::default()
        })
    };
    let mut costs: Vec<_> = track.costs.iter().zip(&reader.activities).enumerate().filter_map(cost).collect();
    costs.sort_by_key(|cost| {
        Reverse((cost.idle_ns_per_step.saturating_mul(8).saturating_add(cost.ns_per_step), cost.depth))
    });
    costs.truncate(MAX_SAMPLES);
    costs.shrink_to_fit();
    costs
}
