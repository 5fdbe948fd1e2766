//! Decides whether one session's steps are slower than another's, and says what moved.

mod render;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Report;
use crate::analysis::align::FEWEST_STEPS;
use crate::report::HostReport;
use crate::statistics::{mean, median, median_error, spread};
use crate::summary::Place;
use crate::words::{count, milliseconds};

/// An op or a host is listed when it moved by this share of a step.
const WORTH_LISTING: f64 = 0.01;
const MOST_LISTED: usize = 10;

#[derive(Debug, thiserror::Error)]
#[error("the two cannot be compared: {0}")]
pub struct Incomparable(String);

#[derive(Debug, Serialize)]
pub struct Comparison {
    format: u32,
    verdict: Verdict,
    max_regression_percent: f64,
    base: String,
    new: String,
    base_steps: usize,
    new_steps: usize,
    median: Change,
    /// Catches steps that are slow too seldom to move the median.
    mean: Change,
    ops: Vec<MovedOp>,
    hosts: Vec<MovedHost>,
    /// The finding of the new session.
    finding: String,
    /// The traces that could not be read, in either.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Regression,
    /// Worse than the threshold allows, but steps vary by more than that.
    WithinNoise,
    WithinThreshold,
    Improvement,
}

#[derive(Debug, Serialize)]
struct Change {
    base_ms: f64,
    new_ms: f64,
    change_percent: f64,
    /// The change that chance alone could give.
    noise_percent: f64,
}

#[derive(Debug, Serialize)]
struct MovedOp {
    name: String,
    place: Place,
    base_ms: f64,
    new_ms: f64,
}

/// The time per step that a host spends outside collectives.
#[derive(Debug, Serialize)]
struct MovedHost {
    host: String,
    base_host: String,
    base_ms: f64,
    new_ms: f64,
}

impl Comparison {
    pub fn is_regression(&self) -> bool {
        self.verdict == Verdict::Regression
    }
}

pub fn compare(base: &Report, new: &Report, max_regression_percent: f64) -> Result<Comparison, Incomparable> {
    check(base, new).map_err(Incomparable)?;
    let (before, after) = (&base.step_periods_ms[..], &new.step_periods_ms[..]);
    let median = Change::between(Estimate::median(before), Estimate::median(after));
    let mean = Change::between(Estimate::mean(before), Estimate::mean(after));
    let beyond = |change: &Change| max_regression_percent.max(change.noise_percent);
    let verdict = if [&median, &mean].iter().any(|change| change.change_percent > beyond(change)) {
        Verdict::Regression
    } else if median.change_percent.max(mean.change_percent) > max_regression_percent {
        Verdict::WithinNoise
    } else if -median.change_percent > beyond(&median) {
        Verdict::Improvement
    } else {
        Verdict::WithinThreshold
    };
    let least = WORTH_LISTING * median.base_ms;
    Ok(Comparison {
        format: 1,
        verdict,
        max_regression_percent,
        base: base.session.clone(),
        new: new.session.clone(),
        base_steps: before.len(),
        new_steps: after.len(),
        median,
        mean,
        ops: largest(moved_ops(base, new), least, |op| op.new_ms - op.base_ms),
        hosts: largest(moved_hosts(base, new), least, |host| host.new_ms - host.base_ms),
        finding: new.finding.clone(),
        unreadable: base.unreadable.iter().chain(&new.unreadable).map(ToString::to_string).collect(),
    })
}

fn check(base: &Report, new: &Report) -> Result<(), String> {
    for report in [base, new] {
        let periods = &report.step_periods_ms;
        // Hosts that share no steps have theirs pooled, which would overstate how many there are.
        let most = report.hosts.iter().map(|host| host.steps).max().unwrap_or(0);
        let steps = periods.len().min(usize::try_from(most).unwrap_or(usize::MAX));
        if steps < FEWEST_STEPS || median(periods.iter().copied()).is_none_or(|period| period <= 0.0) {
            return Err(format!(
                "{} holds {}, and it takes {FEWEST_STEPS}; mark steps with StepTraceAnnotation and capture for longer",
                report.session,
                count(steps, "whole step"),
            ));
        }
    }
    let size = |report: &Report| report.hosts.len() + report.absent.len() + report.unreadable.len();
    let device = |report: &Report| format!("{:?}", report.device).to_uppercase();
    let differs = if base.device != new.device {
        format!("the base ran on {} and the new one on {}", device(base), device(new))
    } else if size(base) != size(new) {
        format!("the base has {} and the new one {}", count(size(base), "host"), size(new))
    } else if base.step_source != new.step_source {
        "their steps are marked in different ways".into()
    } else {
        return Ok(());
    };
    Err(format!("{differs}; record a new baseline"))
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

fn largest<T>(mut moved: Vec<T>, least: f64, change: impl Fn(&T) -> f64) -> Vec<T> {
    moved.retain(|item| change(item).abs() >= least);
    moved.sort_by(|a, b| change(b).abs().total_cmp(&change(a).abs()));
    moved.truncate(MOST_LISTED);
    moved
}

fn moved_ops(base: &Report, new: &Report) -> Vec<MovedOp> {
    let mut costs = BTreeMap::<_, [f64; 2]>::new();
    for (side, report) in [base, new].into_iter().enumerate() {
        for cost in &report.step_costs {
            costs.entry((cost.place, &cost.name)).or_default()[side] = cost.ms_per_step;
        }
    }
    let moved = costs.into_iter().map(|((place, name), [base_ms, new_ms])| MovedOp {
        name: name.clone(),
        place,
        base_ms,
        new_ms,
    });
    moved.collect()
}

/// Hosts are paired by name where the names are the same, else by rank, else in order.
fn moved_hosts(base: &Report, new: &Report) -> Vec<MovedHost> {
    let by_name: BTreeMap<_, _> = base.hosts.iter().map(|host| (&host.host, host)).collect();
    let by_rank: BTreeMap<_, _> = base.hosts.iter().filter_map(|host| Some((host.rank?, host))).collect();
    let same_names = new.hosts.iter().all(|host| by_name.contains_key(&host.host));
    let moved = |(place, host): (usize, &HostReport)| {
        let twin = match host.rank {
            _ if same_names => by_name.get(&host.host).copied(),
            Some(rank) if !by_rank.is_empty() => by_rank.get(&rank).copied(),
            _ => base.hosts.get(place),
        }?;
        let (base_ms, new_ms) = (milliseconds(twin.busy_ms()? * 1e6), milliseconds(host.busy_ms()? * 1e6));
        Some(MovedHost { host: host.host.clone(), base_host: twin.host.clone(), base_ms, new_ms })
    };
    new.hosts.iter().enumerate().filter_map(moved).collect()
}
