//! The pace of a loop that waits for its devices only every so many steps.
//!
//! Such a loop reports the time to dispatch for most steps, and the devices' whole backlog for one.
//! Only the mean over a cycle, from one wait to the next, is the time that a step takes.

use std::collections::VecDeque;
use std::time::Duration;

use crate::statistics::upper_median;

pub(super) const MEDIAN_OF: usize = 100;

/// Enough for the cycles that are judged and their baseline, with a wait every 1,000 steps.
const MAX_HISTORY: usize = 8192;
/// A step is a wait if it takes over this multiple of the mean.
const WAIT_FACTOR: f64 = 1.5;
/// Waits that take less of the time than this are noise, and hide no slowdown.
const MIN_WAIT_SHARE: f64 = 0.25;
const MIN_BASELINE_CYCLES: usize = 3;
const BASELINE_CYCLES: usize = 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct WaitCycle {
    /// In seconds, newest first.
    times: VecDeque<f64>,
    /// Steps from one wait to the next. It is kept while a checkpoint or a slowdown hides the waits.
    cycle: Option<usize>,
}

impl WaitCycle {
    /// The cycle is looked for only after a long step, since only that can show a new one.
    pub fn push(&mut self, time: Duration, is_long: bool) {
        self.times.push_front(time.as_secs_f64());
        self.times.truncate(MAX_HISTORY);
        if is_long {
            let times = &*self.times.make_contiguous();
            let mut lengths =
                std::iter::successors(Some(times.len()), |length| (*length > 8).then_some(length / 2));
            self.cycle = lengths.find_map(|length| cycle(&times[..length])).or(self.cycle);
        }
    }

    pub fn cycle(&self) -> Option<usize> {
        self.cycle
    }

    /// The mean step time of each whole cycle, newest first.
    pub fn step_times(&self) -> impl Iterator<Item = Duration> {
        let (length, count) = self.cycle.map_or((1, 0), |cycle| (cycle, self.times.len() / cycle));
        (0..count).map(move |at| {
            let seconds: f64 = self.times.range(at * length..(at + 1) * length).sum();
            Duration::try_from_secs_f64(seconds / length as f64).unwrap_or(Duration::MAX)
        })
    }

    /// The median pace of the cycles before the newest `skipped`.
    pub fn usual_step_time(&self, skipped: usize) -> Option<Duration> {
        let count = BASELINE_CYCLES.max(super::MEDIAN_OF / self.cycle?);
        upper_median(self.step_times().skip(skipped).take(count), MIN_BASELINE_CYCLES)
    }
}

/// The distance between waits, if most of them keep it to within a tenth.
fn cycle(times: &[f64]) -> Option<usize> {
    let total: f64 = times.iter().sum();
    let threshold = WAIT_FACTOR * total / times.len() as f64;
    let is_wait = |at: &usize| times[*at] > threshold;
    // Where many steps lie near the threshold, noise decides which of them count as waits.
    let beyond = |limit: f64| times.iter().filter(|time| **time > limit).count();
    if 2 * beyond(1.2 * threshold) < beyond(threshold) {
        return None;
    }
    let waited: f64 = (0..times.len()).filter(is_wait).map(|at| times[at]).sum();
    let waits: Vec<_> =
        (0..times.len()).filter(is_wait).filter(|at| *at == 0 || !is_wait(&(at - 1))).collect();
    let gaps: Vec<_> = waits.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let usual = upper_median(gaps.iter().copied(), 2).filter(|_| waited >= MIN_WAIT_SHARE * total)?;
    let regular = gaps.iter().filter(|gap| gap.abs_diff(usual) <= usual / 10).count();
    (3 * regular > 2 * gaps.len()).then_some(usual)
}
