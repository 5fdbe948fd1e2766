//! When a job's step times call for a capture.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::human;
use crate::{RefInstant, Refusal};

/// How the `trigger` of every capture that this module asks for begins.
pub const SLOW_STEPS: &str = "slow steps";
/// A budget is so many captures in any stretch of this length.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(24 * 3600);

const MEDIAN_OF: usize = 100;
/// A median of fewer steps could be that of compilation and warm-up.
const LEAST_HISTORY: usize = 10;
const MAX_SUSTAIN: u32 = 1000;
const MAX_BUDGET: u32 = 1000;
const STEPS_IN_WINDOW: u32 = 5;
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
const LONGEST_WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    /// A step is slow if it takes more than this multiple of the rolling median.
    pub factor: f64,
    /// How many steps in a row must be slow. A checkpoint or an evaluation slows only one.
    pub sustain: u32,
    pub cooldown: Duration,
    pub budget: u32,
    /// Unset means one that holds a few of the slow steps.
    pub window: Option<Duration>,
}

impl Rule {
    pub fn checked(self) -> Result<Self, Refusal> {
        let Self { factor, sustain, budget, .. } = self;
        let problem = if !(factor.is_finite() && factor > 1.0) {
            format!("factor is {factor}; give one above 1")
        } else if !(1..=MAX_SUSTAIN).contains(&sustain) {
            format!("sustain is {sustain}; give from 1 to {MAX_SUSTAIN} steps")
        } else if !(1..=MAX_BUDGET).contains(&budget) {
            format!("budget is {budget}; give from 1 to {MAX_BUDGET} captures")
        } else {
            return Ok(self);
        };
        Err(Refusal::invalid(format!("the slow-step {problem}")))
    }
}

/// A capture to take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slowdown {
    /// For the manifest.
    pub why: String,
    pub window: Duration,
}

/// Watches one job. A slowdown gives one capture, however long it lasts.
#[derive(Clone, Debug, Default)]
pub struct Detector {
    history: VecDeque<Duration>,
    /// Slow steps stay out of the history until they are sustained, or they would raise the bar that they must clear.
    suspects: Vec<Duration>,
    slow_in_a_row: u32,
    has_captured_this_slowdown: bool,
    captures: Vec<RefInstant>,
}

impl Detector {
    /// `captures` are the times of earlier captures, which count towards cool-down and budget.
    pub fn new(captures: Vec<RefInstant>) -> Self {
        Self { captures, ..Self::default() }
    }

    /// Takes a step that profiling may have slowed. It is no evidence, either of a slowdown or of its end.
    pub fn skip(&mut self) {
        self.suspects.clear();
        self.slow_in_a_row = 0;
    }

    /// Takes the time that `step` took.
    pub fn observe(&mut self, rule: &Rule, now: RefInstant, step: i64, time: Duration) -> Option<Slowdown> {
        let is_passed = |median: &Duration| time.as_secs_f64() > median.as_secs_f64() * rule.factor;
        let slower_than = self.median().filter(is_passed);
        self.suspects.push(time);
        let Some(median) = slower_than else {
            (self.slow_in_a_row, self.has_captured_this_slowdown) = (0, false);
            self.remember_suspects();
            return None;
        };
        self.slow_in_a_row = self.slow_in_a_row.saturating_add(1);
        if self.slow_in_a_row < rule.sustain {
            return None;
        }
        self.remember_suspects();
        self.captures.retain(|taken| now.since(*taken) < BUDGET_PERIOD.max(rule.cooldown));
        let is_cooling = self.captures.iter().any(|taken| now.since(*taken) < rule.cooldown);
        if self.has_captured_this_slowdown || is_cooling || self.captures.len() >= rule.budget as usize {
            return None;
        }
        self.has_captured_this_slowdown = true;
        self.captures.push(now);
        Some(Slowdown {
            why: format!(
                "{SLOW_STEPS}: {} in a row took over {} times the median of {}; step {step} took {}",
                self.slow_in_a_row,
                rule.factor,
                human(median),
                human(time)
            ),
            window: (rule.window)
                .unwrap_or(time.saturating_mul(STEPS_IN_WINDOW).clamp(SHORTEST_WINDOW, LONGEST_WINDOW)),
        })
    }

    fn remember_suspects(&mut self) {
        self.history.extend(self.suspects.drain(..));
        self.history.drain(..self.history.len().saturating_sub(MEDIAN_OF));
    }

    fn median(&self) -> Option<Duration> {
        let mut times = Vec::from(self.history.clone());
        let middle = times.len() / 2;
        (times.len() >= LEAST_HISTORY).then(|| *times.select_nth_unstable(middle).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULE: Rule = Rule { factor: 2.0, sustain: 5, cooldown: Duration::ZERO, budget: 100, window: None };
    const TRACED: u64 = 0;

    /// Plays runs of `(steps, milliseconds each)`, and gives the steps that triggered.
    fn play(mut detector: Detector, rule: Rule, runs: &[(usize, u64)]) -> Vec<(i64, Slowdown)> {
        let mut now = RefInstant::default();
        let times = runs.iter().flat_map(|(count, ms)| std::iter::repeat_n(*ms, *count));
        let observe = |(step, ms)| {
            if ms == TRACED {
                detector.skip();
                return None;
            }
            now = now + Duration::from_millis(ms);
            Some((step, detector.observe(&rule, now, step, Duration::from_millis(ms))?))
        };
        (0..).zip(times).filter_map(observe).collect()
    }

    fn triggers(rule: Rule, runs: &[(usize, u64)]) -> Vec<i64> {
        play(Detector::default(), rule, runs).into_iter().map(|(step, _)| step).collect()
    }

    #[test]
    fn a_slowdown_gives_one_capture_that_says_why() {
        let why = "slow steps: 5 in a row took over 2 times the median of 100 ms; step 54 took 300 ms".into();
        let slowdown = Slowdown { why, window: Duration::from_millis(1500) };
        assert_eq!(play(Detector::default(), RULE, &[(50, 100), (500, 300)]), [(54, slowdown)]);
    }

    #[test]
    fn compilation_checkpoints_and_drift_trigger_nothing() {
        assert_eq!(triggers(RULE, &[(2, 1), (7, 9000), (50, 100), (4, 9000), (1, 100), (4, 9000)]), []);
        assert_eq!(triggers(RULE, &[(100, 100), (100, 150), (100, 220), (100, 400)]), []);
    }

    #[test]
    fn a_long_sustain_is_not_defeated_by_its_own_slow_steps() {
        assert_eq!(triggers(Rule { sustain: 200, ..RULE }, &[(10, 100), (300, 300)]), [209]);
    }

    #[test]
    fn traced_steps_neither_make_a_slowdown_nor_end_one() {
        assert_eq!(triggers(RULE, &[(50, 100), (4, 300), (9, TRACED), (4, 300)]), []);
        assert_eq!(triggers(RULE, &[(50, 100), (5, 300), (9, TRACED), (20, 300)]), [54]);
    }

    #[test]
    fn a_slowdown_within_the_cooldown_is_captured_only_if_it_outlasts_it() {
        let rule = Rule { cooldown: Duration::from_secs(10), ..RULE };
        assert_eq!(triggers(rule, &[(100, 100), (5, 300), (10, 100), (5, 300), (10, 100)]), [104]);
        assert_eq!(triggers(rule, &[(100, 100), (5, 300), (10, 100), (40, 300)]), [104, 144]);
    }

    #[test]
    fn the_budget_counts_earlier_captures_and_returns_after_a_day() {
        let (rule, episodes) = (Rule { budget: 2, ..RULE }, [(50, 100), (5, 300)].repeat(4));
        assert_eq!(triggers(rule, &episodes), [54, 109]);
        let earlier = |age| Detector::new(vec![RefInstant::default() - age]);
        assert_eq!(play(earlier(BUDGET_PERIOD / 2), rule, &episodes).len(), 1);
        assert_eq!(play(earlier(BUDGET_PERIOD), rule, &episodes).len(), 2);
    }

    #[test]
    fn a_rule_that_could_never_or_always_fire_is_refused() {
        for (rule, word) in [
            (Rule { factor: 1.0, ..RULE }, "factor"),
            (Rule { factor: f64::NAN, ..RULE }, "factor"),
            (Rule { sustain: 0, ..RULE }, "sustain"),
            (Rule { budget: 0, ..RULE }, "budget"),
        ] {
            assert!(rule.checked().unwrap_err().message.contains(word), "{word}");
        }
    }
}
