//! Decides whether one session's steps are slower than another's, and says what moved.

mod estimate;
pub(crate) mod likeness;
mod moved;
mod render;
mod scopes;

use estimate::Change;
use moved::MovedHost;
use scopes::{MovedLayer, MovedOp};
use serde::Serialize;

use crate::{Error, Report};

#[derive(Debug, Serialize)]
pub struct Comparison {
    format: u32,
    verdict: Conclusion,
    /// False where noise could hide a regression of the threshold's size.
    pub conclusive: bool,
    max_regression_percent: f64,
    base: String,
    new: String,
    base_steps: usize,
    new_steps: usize,
    median: Change,
    /// Catches steps that are slow too seldom to move the median.
    mean: Change,
    /// Where the added time goes, if steps are slower than the threshold allows.
    cause: Option<String>,
    /// If they are not: a part of the model that has grown by more than the threshold, while the rest has shrunk.
    grown: Option<String>,
    layers: Vec<MovedLayer>,
    ops: Vec<MovedOp>,
    hosts: Vec<MovedHost>,
    /// The finding of the new session.
    finding: String,
    /// The traces that could not be read, in either.
    pub unreadable: Vec<String>,
    notes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Conclusion {
    Regression,
    /// Worse than the threshold allows, but steps vary by more than that.
    WithinNoise,
    WithinThreshold,
    Improvement,
}

impl Comparison {
    pub fn is_regression(&self) -> bool {
        self.verdict == Conclusion::Regression
    }
}

pub fn compare(base: &Report, new: &Report, max_regression_percent: f64) -> Result<Comparison, Error> {
    let mut notes = likeness::check(base, new).map_err(Error::Incomparable)?;
    if base.scopes.is_empty() && !new.scopes.is_empty() {
        let note = "the baseline has no scopes, so ops are matched by names that a new build may renumber; record it again";
        notes.push(note.into());
    }
    let ([median, mean], limit) = (estimate::changes(base, new), max_regression_percent);
    let beyond = |change: &Change| limit.max(change.noise_percent);
    let verdict = if [&median, &mean].iter().any(|change| change.change_percent > beyond(change)) {
        Conclusion::Regression
    } else if median.change_percent.max(mean.change_percent) > limit {
        Conclusion::WithinNoise
    } else if -median.change_percent > beyond(&median) {
        Conclusion::Improvement
    } else {
        Conclusion::WithinThreshold
    };
    let conclusive = match verdict {
        Conclusion::Regression | Conclusion::Improvement => true,
        Conclusion::WithinNoise => false,
        Conclusion::WithinThreshold => {
            median.change_percent.max(0.0) + median.noise_percent <= limit && mean.noise_percent <= limit
        }
    };
    let is_slower = matches!(verdict, Conclusion::Regression | Conclusion::WithinNoise);
    let added_ms = is_slower.then(|| (median.new_ms - median.base_ms).max(mean.new_ms - mean.base_ms));
    let moved = moved::between(base, new, median.base_ms, added_ms);
    let is_unexplained = !is_slower && scopes::are_known(base, new);
    let least_ms = (limit / 100.0).max(moved::WORTH_LISTING) * median.base_ms;
    let grown = is_unexplained.then(|| scopes::growth(base, new, least_ms)).flatten();
    Ok(Comparison {
        format: 1,
        verdict,
        conclusive,
        max_regression_percent,
        base: base.session.clone(),
        new: new.session.clone(),
        base_steps: estimate::periods(base).len(),
        new_steps: estimate::periods(new).len(),
        median,
        mean,
        cause: moved.cause,
        grown: grown.map(|growth| growth.words),
        layers: moved.layers,
        ops: moved.ops,
        hosts: moved.hosts,
        finding: new.finding.clone(),
        unreadable: base.unreadable.iter().chain(&new.unreadable).map(ToString::to_string).collect(),
        notes,
    })
}
