//! The step time of a loop whose steps need not be alike.
//!
//! A loop that logs every tenth step, or that cycles through batch shapes, has a rhythm. That is part of
//! its pace, and no noise.

use sliceprof_core::statistics::{mean, median, quantile};
use sliceprof_trace::summary::{MIN_PAUSE_NS, Step, is_long};

const MAX_CYCLE: usize = 64;

/// The job's steps, taken over all hosts.
#[derive(Debug, Default)]
pub(crate) struct StepTimes {
    pub periods_ns: Vec<f64>,
    /// For each step, whether another loop ran in it.
    pub interrupted: Vec<bool>,
    /// For each step, whether it is neither that nor a pause.
    pub ordinary: Vec<bool>,
    pub has_cycle: bool,
    /// The median of the ordinary steps, or their mean over a cycle where they have a rhythm.
    pub step_ns: Option<f64>,
}

impl StepTimes {
    pub fn new(periods_ns: Vec<f64>, mut interrupted: Vec<bool>) -> Self {
        if !interrupted.contains(&false) {
            interrupted.fill(false);
        }
        let steps = || periods_ns.iter().copied().zip(interrupted.iter().copied());
        let Some(usual) = median(steps().filter(|(_, interrupted)| !interrupted).map(|(period, _)| period))
        else {
            return Self::default();
        };
        let is_pause = |period| is_long(period, usual) && period - usual >= MIN_PAUSE_NS;
        let ordinary: Vec<_> =
            steps().map(|(period, interrupted)| !interrupted && !is_pause(period)).collect();
        let even = periods_ns.iter().zip(&ordinary).map(|(period, is)| if *is { *period } else { usual });
        let cycle = Cycle::of(&even.collect::<Vec<_>>());
        let step_ns = Some(cycle.as_ref().map_or(usual, Cycle::mean));
        Self { periods_ns, interrupted, ordinary, has_cycle: cycle.is_some(), step_ns }
    }

    /// Of one host.
    pub fn of(steps: &[Step]) -> Self {
        let (periods, interrupted) =
            steps.iter().map(|step| (step.period_ns as f64, step.holds_another_loop())).unzip();
        Self::new(periods, interrupted)
    }

    pub fn uninterrupted_ns(&self) -> impl Iterator<Item = f64> {
        self.periods_ns.iter().zip(&self.interrupted).filter(|(_, is)| !**is).map(|(period, _)| *period)
    }
}

/// One host's step. Its three parts add up to it.
#[derive(Clone, Copy)]
pub(crate) struct TypicalStep {
    pub step_ns: f64,
    pub compute_ns: f64,
    pub wait_ns: f64,
    pub rest_ns: f64,
}

impl TypicalStep {
    pub fn of(steps: &[&Step], times: &StepTimes) -> Option<Self> {
        let ordinary = || steps.iter().zip(&times.ordinary).filter(|(_, is)| **is).map(|(step, _)| *step);
        let periods = || ordinary().map(|step| step.period_ns as f64);
        let (step_ns, range) = match times.has_cycle {
            true => (times.step_ns?, 0.0..=f64::MAX),
            false if ordinary().count() < 4 => (median(periods())?, 0.0..=f64::MAX),
            false => (median(periods())?, quantile(periods(), 0.25)?..=quantile(periods(), 0.75)?),
        };
        let middle = || ordinary().filter(|step| range.contains(&(step.period_ns as f64)));
        let part = |part: fn(&Step) -> u64| mean(middle().map(|step| part(step) as f64));
        let scale = step_ns / part(|step| step.period_ns)?.max(1.0);
        let [compute_ns, wait_ns, rest_ns] =
            [part(|step| step.compute_ns)?, part(|step| step.wait_ns)?, part(Step::rest_ns)?]
                .map(|ns| ns * scale);
        Some(Self { step_ns, compute_ns, wait_ns, rest_ns })
    }
}

/// The usual period of each step of a cycle.
pub(crate) struct Cycle(Vec<f64>);

impl Cycle {
    /// The shortest cycle that explains much of how the periods vary, if any does.
    pub fn of(periods: &[f64]) -> Option<Self> {
        let cycle = |length: usize| {
            let phase = |phase: usize| median(periods[phase..].iter().step_by(length).copied());
            Self((0..length).filter_map(phase).collect())
        };
        // A longer cycle always fits better, and is charged for each period that it may choose.
        let misfit = |cycle: &Self| {
            cycle.residuals(periods).map(f64::abs).sum::<f64>() / (periods.len() - cycle.0.len()) as f64
        };
        let longest = (periods.len() / 2).min(MAX_CYCLE);
        let all: Vec<_> = (1..=longest).map(cycle).map(|cycle| (misfit(&cycle), cycle)).collect();
        let (none, best) = (all.first()?.0, all.iter().map(|(misfit, _)| *misfit).fold(f64::MAX, f64::min));
        let explains = periods.len() >= 8 && best < 0.6 * none;
        let shortest = all.into_iter().find(|(misfit, _)| *misfit <= best + (none - best) / 10.0)?;
        explains.then_some(shortest.1)
    }

    pub fn mean(&self) -> f64 {
        mean(self.0.iter().copied()).unwrap_or(0.0)
    }

    pub fn median(&self) -> f64 {
        median(self.0.iter().copied()).unwrap_or(0.0)
    }

    pub fn length(&self) -> usize {
        self.0.len()
    }

    /// What is left of each period.
    pub fn residuals(&self, periods: &[f64]) -> impl Iterator<Item = f64> {
        periods.iter().zip(self.0.iter().cycle()).map(|(period, usual)| period - usual)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn periods(seed: u64, steps: usize, ms: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut random = StdRng::seed_from_u64(seed);
        (0..steps).map(|step| 1e6 * (ms(step) + random.random_range(-1.0..1.0))).collect()
    }

    #[test]
    fn a_longer_tenth_step_is_part_of_the_step_time_wherever_the_window_falls() {
        for first in 0..10 {
            let periods = periods(1, 34, |step| if (step + first) % 10 == 0 { 80.0 } else { 50.0 });
            let step_ms = StepTimes::new(periods, vec![false; 34]).step_ns.unwrap() / 1e6;
            assert!((step_ms - 53.0).abs() < 0.5, "{step_ms}");
        }
    }

    #[test]
    fn pauses_and_evaluations_are_not() {
        let periods = periods(2, 40, |step| [50.0, 900.0, 50.0, 50.0, 95.0][step % 5]);
        let step_ms =
            StepTimes::new(periods, (0..40).map(|step| step % 5 == 4).collect()).step_ns.unwrap() / 1e6;
        assert!((step_ms - 50.0).abs() < 1.0, "{step_ms}");
    }

    #[test]
    fn noise_seldom_has_a_rhythm() {
        assert!((0..100).filter(|seed| Cycle::of(&periods(*seed, 40, |_| 50.0)).is_some()).count() < 5);
    }
}
