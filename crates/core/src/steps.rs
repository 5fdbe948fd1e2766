//! Step numbers, and the windows that catch whole steps.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RefInstant;
use crate::ledger::Diagnosis;

/// Runs of consecutive step numbers, in order of time. They are sorted unless the job's numbers restart.
pub type Runs = Vec<RangeInclusive<i64>>;

/// How many whole steps beyond those asked for a window may hold.
pub const SPARE_STEPS: u64 = 3;

/// A trace of this length shows the step time of any loop with shorter steps, marked or not.
pub const CONCLUSIVE_TRACE: Duration = Duration::from_secs(4);

/// What the summaries of a capture's traces say, taken together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    /// The report's one line. Empty where no trace was summarised.
    pub finding: String,
    /// The steps that every trace holds whole.
    pub common_steps: Runs,
    pub diagnosis: Diagnosis,
}

/// Where a process's loop stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepClock {
    /// The step that was under way `at` that instant.
    pub step: i64,
    pub at: RefInstant,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRange {
    pub first: i64,
    pub last: i64,
}

impl StepClock {
    /// A step that cannot have begun by `time`, even if the job gains a quarter on its pace.
    fn step_after(&self, time: RefInstant) -> i64 {
        let steps = 1.25 * time.since(self.at).div_duration_f64(self.period.max(Duration::from_micros(1)));
        self.step.saturating_add(steps.ceil() as i64).saturating_add(1)
    }
}

/// The first step that every process can still record whole if it is told by `start`, and the step time.
///
/// `None` if they count differently, as learners and actors do. Ranks that wait for each other differ by no
/// more than their hosts run ahead.
pub fn first_in_common(clocks: &[StepClock], start: RefInstant) -> Option<(i64, Duration)> {
    const MAX_LEAD: Duration = Duration::from_secs(2);
    let firsts = || clocks.iter().map(|clock| clock.step_after(start));
    let (earliest, latest) = (firsts().min()?, firsts().max()?);
    let period = clocks.iter().map(|clock| clock.period).max()?;
    let lead = u32::try_from(latest.abs_diff(earliest).saturating_sub(SPARE_STEPS)).ok()?;
    (period.saturating_mul(lead) <= MAX_LEAD).then_some((latest, period))
}

pub fn count(runs: &[RangeInclusive<i64>]) -> u64 {
    runs.iter()
        .filter(|run| !run.is_empty())
        .fold(0, |total, run| total.saturating_add(run.end().abs_diff(*run.start())).saturating_add(1))
}

/// The steps that every one of `hosts` holds. Each host's runs must be sorted.
pub fn common<'a>(hosts: impl IntoIterator<Item = &'a Runs>) -> Runs {
    let mut hosts = hosts.into_iter();
    let first = hosts.next().cloned().unwrap_or_default();
    hosts.fold(first, |so_far, next| intersect(&so_far, next))
}

fn intersect(mut left: &[RangeInclusive<i64>], mut right: &[RangeInclusive<i64>]) -> Runs {
    let mut both = Runs::new();
    while let ([a, after_a @ ..], [b, after_b @ ..]) = (left, right) {
        let run = *a.start().max(b.start())..=*a.end().min(b.end());
        if !run.is_empty() {
            both.push(run);
        }
        if a.end() < b.end() { left = after_a } else { right = after_b }
    }
    both
}

/// The window that holds `steps` whole steps wherever it starts, with as much room for error on either side.
///
/// A window of k periods holds about k - 1 whole steps.
pub fn window_for(steps: u32, period: Duration) -> Duration {
    let window = period.saturating_mul(steps.saturating_add(2)).saturating_add(period / 2);
    Duration::from_millis(crate::time::millis(window).saturating_add(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_common_step_is_one_that_no_rank_has_begun() {
        let clock = |step, at_ms: i64| StepClock {
            step,
            at: RefInstant(at_ms * 1_000_000),
            period: Duration::from_millis(100),
        };
        let first = |clocks: &[StepClock]| Some(first_in_common(clocks, RefInstant(800_000_000))?.0);
        assert_eq!(first(&[clock(7, 790), clock(8, 790)]), Some(10));
        assert_eq!(first(&[clock(0, 0), clock(8, 790)]), Some(11));
        assert_eq!(first(&[clock(7, 790), clock(500, 790)]), None);
        assert_eq!(first(&[clock(i64::MIN, 0), clock(i64::MAX, 0)]), None);
        assert_eq!(first(&[]), None);
    }

    #[test]
    fn only_steps_that_all_hosts_hold_are_common() {
        let hosts = [vec![1..=9], vec![2..=4, 6..=12], vec![0..=7]];
        assert_eq!(common(&hosts), [2..=4, 6..=7]);
        assert_eq!(count(&common(&hosts)), 5);
        assert_eq!(common(&[vec![1..=9], vec![]]), []);
    }
}
