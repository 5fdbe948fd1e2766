//! Cuts a long list of steps down to what a summary can hold.

use super::Step;
use sliceprof_core::statistics::{mean, median};

/// Steps are kept in blocks, so that hosts whose counts differ by a few still keep mostly the same ones.
const BLOCK: i64 = 32;

/// Hosts are not compared on fewer steps.
pub const MIN_STEPS: usize = 3;

/// No shorter delay is a pause.
pub const MIN_PAUSE_NS: f64 = 100e6;

/// Whether a step is long enough to be a pause, beside the median period.
pub fn is_long(period_ns: f64, median_ns: f64) -> bool {
    period_ns > 2.0 * median_ns
}

/// The step time to size a window by.
pub(super) fn period_ns(steps: &[Step]) -> u64 {
    let periods = || steps.iter().map(|step| step.period_ns.saturating_sub(step.other_loop_ns) as f64);
    let usual = median(periods()).unwrap_or(0.0);
    let without_pauses = mean(periods().filter(|period| !is_long(*period, usual)));
    without_pauses.unwrap_or(usual).max(usual) as u64
}

/// Keeps `most` steps, and gives the number of long steps among all. The long ones come first, since a
/// pause must not be missed. Taking every nth of the others would hide a host that is slow in between, so
/// they are chosen by a hash of `key`, which hosts share.
pub(super) fn sample(steps: &mut Vec<Step>, most: usize, key: impl Fn(&Step) -> i64) -> u64 {
    let usual = median(steps.iter().map(|step| step.period_ns as f64)).unwrap_or(0.0);
    let long = |step: &Step| is_long(step.period_ns as f64, usual);
    let long_steps = steps.iter().filter(|step| long(step)).count();
    if steps.len() > most {
        steps.sort_by_key(|step| std::cmp::Reverse(step.period_ns));
        let hash =
            |step: &Step| key(step).div_euclid(BLOCK).cast_unsigned().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        steps[long_steps.min(most / 4)..].sort_by_key(|step| (hash(step), step.end_ns));
        steps.truncate(most);
        steps.shrink_to_fit();
        steps.sort_by_key(|step| step.end_ns);
    }
    long_steps as u64
}

/// The first and last number of each run of consecutive numbers.
pub fn runs_of(numbers: &[i64]) -> impl Iterator<Item = [i64; 2]> {
    numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| [run[0], run[run.len() - 1]])
}
