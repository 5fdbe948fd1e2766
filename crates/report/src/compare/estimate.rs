//! How much the step time changed, and how much chance alone could change it.

use std::collections::HashSet;

use serde::Serialize;
use sliceprof_core::statistics::{mean, median, median_error, spread};

use crate::Report;
use crate::step_times::Cycle;
use crate::words::milliseconds;

#[derive(Debug, Serialize)]
pub(super) struct Change {
    pub base_ms: f64,
    pub new_ms: f64,
    pub change_percent: f64,
    /// The change that chance alone could give.
    pub noise_percent: f64,
}

/// The periods of a report's own loop, without the steps that an evaluation stretched.
pub(super) fn periods(report: &Report) -> Vec<f64> {
    own_periods(report).flatten().collect()
}

fn own_periods(report: &Report) -> impl Iterator<Item = Option<f64>> {
    let interrupted: HashSet<_> = report.interrupted_steps.iter().collect();
    let is_own = move |step| !interrupted.contains(&step);
    report.step_periods_ms.iter().enumerate().map(move |(step, period)| is_own(step).then_some(*period))
}

/// The changes of the median and of the mean.
pub(super) fn changes(base: &Report, new: &Report) -> [Change; 2] {
    let ([base_median, base_mean], [new_median, new_mean]) = (estimates(base), estimates(new));
    [Change::between(base_median, new_median), Change::between(base_mean, new_mean)]
}

/// A loop's rhythm counts towards its figures, over whole cycles, and only what is left of it is noise.
fn estimates(report: &Report) -> [Estimate; 2] {
    let periods = periods(report);
    // A step that is left out keeps its place, or the cycle would slip.
    let usual = median(periods.iter().copied()).unwrap_or(0.0);
    let in_place: Vec<_> = own_periods(report).map(|period| period.unwrap_or(usual)).collect();
    let Some(cycle) = Cycle::of(&in_place) else {
        return [Estimate::median(&periods), Estimate::mean(&periods)];
    };

    let residuals: Vec<_> = cycle.residuals(&in_place).collect();
    // The rhythm was fitted to these very steps, so they stray from it less than others would.
    let widening = residuals.len() as f64 / (residuals.len() - cycle.length()) as f64;
    let around = |centre: f64, rest: Estimate| Estimate {
        value: centre + rest.value,
        error: rest.error * widening,
        ..rest
    };
    [around(cycle.median(), Estimate::median(&residuals)), around(cycle.mean(), Estimate::mean(&residuals))]
}

/// A figure with its standard error. Steps come in slow and fast spells, so the error is also
/// taken between stretches of consecutive steps, and the larger one counts.
struct Estimate {
    value: f64,
    error: f64,
    stretches: usize,
}

impl Estimate {
    fn median(periods: &[f64]) -> Self {
        let of = |periods: &[f64]| median(periods.iter().copied()).unwrap_or(0.0);
        Self::new(periods, of, |values| median_error(spread(values), values.len()))
    }

    fn mean(periods: &[f64]) -> Self {
        let of = |periods: &[f64]| mean(periods.iter().copied()).unwrap_or(0.0);
        Self::new(periods, of, |values| {
            let centre = of(values);
            let variance = mean(values.iter().map(|value| (value - centre).powi(2))).unwrap_or(0.0);
            (variance / (values.len() as f64 - 1.0)).sqrt()
        })
    }

    fn new(periods: &[f64], of: impl Fn(&[f64]) -> f64, error: impl Fn(&[f64]) -> f64) -> Self {
        let count = periods.len().min(8);
        let edge = |stretch: usize| stretch * periods.len() / count;
        let stretches: Vec<_> =
            (0..count).map(|stretch| of(&periods[edge(stretch)..edge(stretch + 1)])).collect();
        Self { value: of(periods), error: error(periods).max(error(&stretches)), stretches: count }
    }
}

impl Change {
    fn between(base: Estimate, new: Estimate) -> Self {
        // Close to Student's t at 99%, one-sided, from 4 degrees of freedom up.
        let freedom = 2.0 * (base.stretches.min(new.stretches) as f64 - 1.0);
        let t = 2.326 + 3.73 / freedom + 7.8 / (freedom * freedom);
        let percent = |ms: f64| (1e6 * ms / base.value).round() / 1e4;
        Self {
            base_ms: milliseconds(base.value * 1e6),
            new_ms: milliseconds(new.value * 1e6),
            change_percent: percent(new.value - base.value),
            noise_percent: percent(t * base.error.hypot(new.error)),
        }
    }
}
