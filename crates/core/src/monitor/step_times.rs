//! One rank's pace, from the times at which its loop begins steps.
//!
//! JAX dispatches ahead of its devices. A loop that waits for them every Nth step shows N - 1 quick steps and one
//! long one, and only their mean is the time that a step takes.

use std::collections::VecDeque;
use std::time::Duration;

use crate::statistics::upper_median;
use crate::trigger::wait_cycle::WaitCycle;

/// The first steps compile.
const WARM_UP_STEPS: usize = 2;
const MIN_STEPS: usize = 3;
const MAX_HISTORY: usize = 1024;
const BURST_HISTORY: usize = 256;
/// A loop that fetches its loss one step late has this many steps queued.
const MAX_LAG: usize = 2;
const WAIT_FACTOR: u32 = 4;
const MEDIAN_OF: usize = 9;
/// Two pauses in a row are not the median of this many steps or cycles.
const LATEST: usize = 5;
const MIN_CYCLES: usize = 3;
/// A longer cycle shares a pause among enough steps.
const SHORT_CYCLE: usize = 10;
/// JAX queues 32 programs before a dispatch blocks.
const MAX_RUN_AHEAD: usize = 40;
/// The devices finish some while that queue fills. A longer run of quick steps is the real pace.
const MAX_QUICK_RUN: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct StepTimes {
    seen: usize,
    /// Each step's time and its longest idle time, oldest first.
    history: VecDeque<(Duration, Duration)>,
    cycle: WaitCycle,
}

impl StepTimes {
    /// Takes steps that have ended: the time of each, and the longest that the loop was idle in it.
    pub fn extend(&mut self, steps: &[(Duration, Duration)]) {
        for (index, step) in steps.iter().enumerate() {
            self.seen = self.seen.saturating_add(1);
            if self.seen > WARM_UP_STEPS {
                self.history.push_back(*step);
                // The search for a cycle is dear, and once for a batch is enough.
                self.cycle.push(step.0, index + 1 == steps.len());
            }
        }
        self.history.drain(..self.history.len().saturating_sub(MAX_HISTORY));
    }

    /// `queued` is how many steps are known to be dispatched and not finished.
    pub fn step_time(&self, queued: usize) -> Option<Duration> {
        let times: Vec<_> = self.history.iter().map(|(time, _)| *time).collect();
        if times.len() < MIN_STEPS {
            return None;
        }
        if let Some(cycle) = self.cycle.cycle() {
            let count = if cycle < SHORT_CYCLE { LATEST } else { MIN_CYCLES };
            return upper_median(self.cycle.step_times().take(count), 1);
        }
        // Until the loop first waits for the devices that it runs ahead of, these are the times of dispatches.
        let has_waited = || {
            Some(times.iter().max().map_or(Duration::ZERO, |longest| *longest / WAIT_FACTOR))
                > upper_median(times.iter().copied(), 1)
        };
        if queued > MAX_LAG && times.len() < MAX_RUN_AHEAD && !has_waited() {
            return None;
        }
        let times = &times[times.len().saturating_sub(BURST_HISTORY)..];
        let (bursts, unfinished) = bursts(times);
        // The first may have lost its beginning, and its wait would then be shared among too few steps.
        let bursts = &bursts[usize::from(bursts.len() > 1).max(bursts.len().saturating_sub(MEDIAN_OF))..];
        let longest_burst = bursts.iter().map(|burst| burst.len()).max()?;
        if unfinished.len() > MAX_QUICK_RUN.max(2 * longest_burst) {
            return upper_median(unfinished.iter().rev().take(MEDIAN_OF).copied(), 1);
        }
        // A pause that follows another long step is a burst by itself, and may be the median of a few.
        // The mean lacks only the steps that are still queued, which are at most half.
        let latest = upper_median(times.iter().rev().take(LATEST).copied(), 1)?;
        let pace = upper_median(bursts.iter().map(|burst| mean(burst)), 1)?;
        Some(pace.min(mean(times).saturating_mul(2).max(latest)))
    }

    /// The longest idle time that has come twice. Once is a pause.
    pub fn usual_idle(&self) -> Duration {
        let mut idle: Vec<_> = self.history.iter().map(|(_, idle)| *idle).collect();
        idle.len().checked_sub(2).map_or(Duration::ZERO, |second| *idle.select_nth_unstable(second).1)
    }
}

/// Splits steps into runs of quick ones, each with the wait that ends it, and gives the rest apart.
fn bursts(times: &[Duration]) -> (Vec<&[Duration]>, &[Duration]) {
    let (at, longest) =
        times.iter().enumerate().max_by_key(|(_, time)| **time).unwrap_or((0, &Duration::ZERO));
    // One long step is a pause, such as a checkpoint, unless it may be the first of the loop's waits.
    let may_be_first_wait = at < MAX_RUN_AHEAD && times.len() <= 2 * (at + 1) + WARM_UP_STEPS;
    let total: Duration = times.iter().sum();
    let usual = if may_be_first_wait { mean(times) } else { (total - *longest) / (times.len() as u32 - 1) };
    let is_wait = |time: &Duration| *time >= usual * 4 / 5;
    let (whole, rest) = times.split_at(times.iter().rposition(is_wait).map_or(0, |last| last + 1));
    (whole.split_inclusive(is_wait).collect(), rest)
}

fn mean(times: &[Duration]) -> Duration {
    times.iter().sum::<Duration>() / times.len().max(1) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICE_MS: u64 = 250;

    /// The times between step starts of a loop that fetches the result of `lag` steps ago in every `every`th step.
    fn run_loop(steps: usize, every: usize, lag: usize, host_ms: u64) -> Vec<u64> {
        let (mut now, mut finished) = (0, Vec::<u64>::new());
        let mut step = |step: usize| {
            let began = now;
            now = (now + host_ms).max(step.checked_sub(32).map_or(0, |oldest| finished[oldest]));
            finished.push(now.max(finished.last().copied().unwrap_or(0)) + DEVICE_MS);
            if step.is_multiple_of(every) && step >= lag {
                now = now.max(finished[step - lag]);
            }
            now - began
        };
        (0..steps).map(&mut step).collect()
    }

    /// The state after each step.
    fn follow(times: &[u64]) -> Vec<StepTimes> {
        let mut state = StepTimes::default();
        let after = |ms: &u64| {
            state.extend(&[(Duration::from_millis(*ms), Duration::from_millis(*ms))]);
            state.clone()
        };
        times.iter().map(after).collect()
    }

    fn ms(state: &StepTimes) -> u64 {
        state.step_time(0).unwrap().as_millis() as u64
    }

    #[test]
    fn the_step_time_is_the_devices_however_the_loop_waits() {
        for (every, lag) in
            [(1, 0), (1, 1), (2, 0), (5, 0), (10, 0), (10, 1), (30, 0), (50, 0), (100, 0), (300, 0)]
        {
            for host_ms in [1, 40, 100] {
                let states = follow(&run_loop(650, every, lag, host_ms));
                for (step, state) in states.iter().enumerate().skip(2 * every.min(50) + 5) {
                    let found = ms(state);
                    let case = format!("every {every}, lag {lag}, host {host_ms}, step {step}");
                    assert!(
                        found.abs_diff(DEVICE_MS) <= DEVICE_MS / 10 + host_ms / every as u64,
                        "{case}: {found}"
                    );
                }
            }
        }
    }

    #[test]
    fn compilation_and_mere_dispatches_give_no_step_time() {
        assert!(follow(&[90_000, 20_000, 250, 250]).iter().all(|state| state.step_time(0).is_none()));
        assert_eq!(follow(&run_loop(9, 10, 0, 1))[8].step_time(8), None);
    }

    #[test]
    fn one_pause_changes_neither_the_step_time_nor_the_usual_idle_time() {
        let times = [vec![100; 60], vec![30_000], vec![100; 60]].concat();
        for state in &follow(&times)[10..] {
            assert_eq!((ms(state), state.usual_idle()), (100, Duration::from_millis(100)));
        }
    }

    /// A step before a checkpoint may compile or evaluate, and so two long steps come together.
    #[test]
    fn long_steps_in_a_row_are_not_the_pace_until_there_are_three() {
        let quick = |count| vec![35; count];
        for (between, long) in [20, 70, 110, 200].into_iter().zip([[200, 9_000], [9_000, 9_000]].repeat(2)) {
            let times = [quick(150), vec![9_000], quick(between), long.to_vec(), quick(100)].concat();
            for (step, state) in follow(&times).iter().enumerate().skip(10) {
                assert!(ms(state) < 400, "{between} steps between, step {step}: {}", ms(state));
            }
        }
        assert_eq!(ms(&follow(&[quick(150), vec![9_000; 3]].concat())[152]), 9_000);
    }

    #[test]
    fn two_pauses_in_a_row_are_not_the_pace_of_a_short_cycle() {
        for every in 2..SHORT_CYCLE {
            let times = [run_loop(60, every, 0, 1), vec![90_000; 2], run_loop(30, every, 0, 1)].concat();
            let longest = follow(&times)[30..].iter().map(ms).max().unwrap();
            assert!(longest <= 2 * DEVICE_MS, "every {every}: {longest}");
        }
    }

    #[test]
    fn a_wait_that_comes_again_is_usual() {
        let state = follow(&run_loop(25, 10, 0, 1)).pop().unwrap();
        assert!(
            state.usual_idle().abs_diff(Duration::from_millis(10 * DEVICE_MS)) < Duration::from_millis(20)
        );
    }

    #[test]
    fn a_new_pace_is_followed() {
        let states = follow(&[vec![100; 100], vec![900; 100], vec![100; 100]].concat());
        assert_eq!([99, 110, 199, 270].map(|step| ms(&states[step])), [100, 900, 900, 100]);
    }
}
