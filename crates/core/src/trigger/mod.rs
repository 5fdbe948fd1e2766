//! When a job's step times call for a capture.

#[cfg(test)]
mod tests;
pub(crate) mod wait_cycle;

use std::collections::VecDeque;
use std::time::Duration;

use self::wait_cycle::{MEDIAN_OF, WaitCycle};
use crate::spec::{Setting, Tracer};
use crate::statistics::upper_median;
use crate::time::human;
use crate::{ApiError, RefInstant};

/// A budget is so many captures in any stretch of this length.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(24 * 3600);

/// A median of fewer steps could be that of compilation and warm-up.
const MIN_HISTORY: usize = 10;
/// A step this many times the median shows that the median times a dispatch, not a step.
const DISPATCH_RATIO: u32 = 50;
/// JAX queues 32 programs before a dispatch blocks, so this many first steps may all be dispatches.
const RUN_AHEAD_STEPS: usize = 70;
/// A checkpoint can slow two cycles, if it falls where they meet.
const MIN_SLOW_CYCLES: usize = 3;
/// A dispatch takes microseconds, and doubles whenever its thread is descheduled.
const MIN_DELAY: Duration = Duration::from_millis(1);
const MAX_SUSTAIN: u32 = 1000;
const MAX_BUDGET: u32 = 1000;
const STEPS_IN_WINDOW: u32 = 5;
/// Hosts start within milliseconds of each other, so a shorter window might not hold the same steps on all.
const MIN_WINDOW: Duration = Duration::from_millis(100);
/// The job holds a window's events in its memory.
const MAX_WINDOW: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlowStepRule {
    /// A step is slow if it takes more than this multiple of the rolling median.
    pub factor: f64,
    /// How many steps in a row must be slow. A checkpoint or an evaluation slows only one.
    pub sustain: u32,
    pub cooldown: Duration,
    pub budget: u32,
    /// Unset means one that holds a few of the slow steps.
    pub window: Option<Duration>,
}

impl SlowStepRule {
    pub fn checked(self) -> Result<Self, ApiError> {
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
        Err(ApiError::invalid(format!("the slow-step {problem}")))
    }

    fn is_slow(&self, time: Duration, usual: Duration) -> bool {
        time.as_secs_f64() > usual.as_secs_f64() * self.factor && time.saturating_sub(usual) >= MIN_DELAY
    }
}

/// A capture to take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slowdown {
    /// For the manifest.
    pub why: String,
    pub window: Duration,
}

/// The tracers for a window that nobody asked for, on devices that the framework calls `platform`.
pub fn unasked_tracer(platform: &str) -> Tracer {
    match platform {
        "cpu" => Tracer::default(),
        // Tracing every SparseCore swells a trace, and pushes its collectives out of the device's buffer.
        "tpu" => {
            let limits = ["tpu_num_sparse_cores_to_trace", "tpu_num_sparse_core_tiles_to_trace"];
            Tracer { advanced: limits.map(|key| (key.into(), Setting::Int(1))).into(), ..Tracer::default() }
        }
        // Jobs have crashed when CUDA's tracer stopped, and a platform that we do not know may be CUDA.
        _ => Tracer { device_level: Some(0), ..Tracer::default() },
    }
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
    /// Since the last capture or slow cycle.
    calm_steps: usize,
    steps_since_capture: Option<usize>,
    wait_cycle: WaitCycle,
    last_step: Option<i64>,
    restart: Option<Restart>,
}

/// Step numbers have gone back: an evaluation counts its own steps, or the job is warming up again.
#[derive(Clone, Copy, Debug)]
struct Restart {
    from: i64,
    slow_steps: usize,
    usual_steps: usize,
}

/// Evidence that the job is slow now.
struct Slow {
    why: String,
    step_time: Duration,
}

impl Detector {
    /// `captures` are the times of earlier captures, which count towards cool-down and budget.
    pub fn new(captures: Vec<RefInstant>) -> Self {
        Self { captures, ..Self::default() }
    }

    /// Whether the slowdown that it last captured still lasts.
    pub fn is_in_slowdown(&self) -> bool {
        self.has_captured_this_slowdown
    }

    /// Takes a step that profiling may have slowed. It is no evidence, either of a slowdown or of its end.
    pub fn skip(&mut self) {
        self.suspects.clear();
        self.slow_in_a_row = 0;
    }

    /// Takes the time that `step` took.
    pub fn observe(
        &mut self,
        rule: &SlowStepRule,
        now: RefInstant,
        step: i64,
        time: Duration,
    ) -> Option<Slowdown> {
        let median = upper_median(self.history.iter().copied(), MIN_HISTORY);
        let usual = median.and_then(|median| self.usual_time(median, time));
        let slower_than = usual.filter(|usual| rule.is_slow(time, *usual));
        if self.follows_restart(step, slower_than.is_some()) {
            return None;
        }
        self.steps_since_capture = self.steps_since_capture.map(|steps| steps.saturating_add(1));
        self.wait_cycle.push(time, median.is_none_or(|median| time > median.saturating_add(median / 4)));
        let by_step = self.judge_step(rule, step, time, slower_than);
        let (has_slow_cycle, by_cycle) = self.judge_cycles(rule, step);
        // Dispatches look healthy during a slowdown too, so its end takes a whole cycle to show.
        self.calm_steps = if has_slow_cycle { 0 } else { self.calm_steps.saturating_add(1) };
        let is_too_soon = self.calm_steps < self.wait_cycle.cycle().unwrap_or(0);
        self.has_captured_this_slowdown &= slower_than.is_some() || is_too_soon;
        let Slow { why, step_time } = by_step.or(by_cycle)?;

        self.captures.retain(|taken| now.since(*taken) < BUDGET_PERIOD.max(rule.cooldown));
        let is_cooling = self.captures.iter().any(|taken| now.since(*taken) < rule.cooldown);
        if self.has_captured_this_slowdown || is_cooling || self.captures.len() >= rule.budget as usize {
            return None;
        }
        (self.has_captured_this_slowdown, self.calm_steps, self.steps_since_capture) = (true, 0, Some(0));
        self.captures.push(now);
        let few_steps = step_time.saturating_mul(STEPS_IN_WINDOW).clamp(MIN_WINDOW, MAX_WINDOW);
        Some(Slowdown { why: format!("slow steps: {why}"), window: rule.window.unwrap_or(few_steps) })
    }

    /// What to hold one step's time against. It is the median, unless that times only a dispatch.
    fn usual_time(&self, median: Duration, time: Duration) -> Option<Duration> {
        match self.wait_cycle.usual_step_time(0) {
            Some(step_time) if step_time > median.saturating_mul(2) => Some(step_time),
            _ if time <= median.saturating_mul(DISPATCH_RATIO) => Some(median),
            _ if self.history.len() < RUN_AHEAD_STEPS => None,
            _ => Some(median.max(self.history.iter().map(|time| *time / self.history.len() as u32).sum())),
        }
    }

    /// Whether this is one of the slow steps with which a new count begins. They are no evidence.
    fn follows_restart(&mut self, step: i64, is_slow: bool) -> bool {
        if let Some(from) = self.last_step.replace(step).filter(|last| step < *last) {
            self.restart = Some(Restart { from, slow_steps: 0, usual_steps: 0 });
        }
        self.restart.take_if(|restart| {
            *(if is_slow { &mut restart.slow_steps } else { &mut restart.usual_steps }) += 1;
            step > restart.from || restart.usual_steps >= MIN_HISTORY || restart.slow_steps > MEDIAN_OF
        });
        is_slow && self.restart.is_some()
    }

    fn judge_step(
        &mut self,
        rule: &SlowStepRule,
        step: i64,
        time: Duration,
        slower_than: Option<Duration>,
    ) -> Option<Slow> {
        self.suspects.push(time);
        self.slow_in_a_row = slower_than.map_or(0, |_| self.slow_in_a_row.saturating_add(1));
        if (1..rule.sustain).contains(&self.slow_in_a_row) {
            return None;
        }
        self.remember_suspects();
        let why = format!(
            "{} in a row took over {} times the median of {}; step {step} took {}",
            self.slow_in_a_row,
            rule.factor,
            human(slower_than?),
            human(time)
        );
        Some(Slow { why, step_time: time })
    }

    /// Whether any of the last few cycles is slow, and the evidence if all of them are.
    fn judge_cycles(&self, rule: &SlowStepRule, step: i64) -> (bool, Option<Slow>) {
        let (Some(cycle), sustain) = (self.wait_cycle.cycle(), rule.sustain as usize) else {
            return (false, None);
        };
        let needed = (sustain.div_ceil(cycle) + 1).max(MIN_SLOW_CYCLES).min(sustain);
        let Some(usual) = self.wait_cycle.usual_step_time(needed) else { return (false, None) };
        let is_slow = |time: &Duration| rule.is_slow(*time, usual);
        let slow: Vec<_> = self.wait_cycle.step_times().take(needed).filter(is_slow).collect();
        // The cycle may be found only after single steps have shown the slowdown.
        let lasted = self.wait_cycle.step_times().take_while(is_slow).count();
        let is_new = self.steps_since_capture.is_none_or(|steps| steps > (lasted + 1) * cycle);
        let evidence = slow.first().filter(|_| is_new && slow.len() == needed).map(|step_time| Slow {
            why: format!(
                "{needed} cycles of {cycle} steps took over {} times the median of {} a step; \
                 up to step {step} they took {} a step",
                rule.factor,
                human(usual),
                human(*step_time)
            ),
            step_time: *step_time,
        });
        (!slow.is_empty(), evidence)
    }

    fn remember_suspects(&mut self) {
        self.history.extend(self.suspects.drain(..));
        self.history.drain(..self.history.len().saturating_sub(MEDIAN_OF));
    }
}
