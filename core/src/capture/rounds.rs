//! A round is one prepared window. This decides when it starts, how long it is, and whether another follows.

use std::time::Duration;

use super::machine::SAVE_AND_ANNOUNCE;
use super::roster::Roster;
use super::{Action, Capture, Expected, Failure, Phase, Plan, Target};
use crate::link::{Evidence, Status};
use crate::spec::Length;
use crate::time::human;
use crate::{Outcome, Reason, RefInstant, TargetResult, Window, steps};

const PREPARE_TIMEOUT: Duration = Duration::from_secs(15);
const LEAST_LEAD: Duration = Duration::from_millis(30);
const MOST_LEAD: Duration = Duration::from_secs(10);
const LEAD_PER_TARGET: Duration = Duration::from_micros(200);

const FIRST_PROBE: Duration = Duration::from_millis(500);
const PROBE_GROWTH: u32 = 7;
const MAX_PROBES: u32 = 8;
const DEFAULT_MAX_STEP_TIME: Duration = Duration::from_secs(60);
/// A probe this long and this busy, with no marker in it, shows a job without markers, not one with long steps.
const TELLING_PROBE: (Duration, u64) = (Duration::from_secs(20), 2_000);

const ADD_MARKERS: &str = "wrap each step in jax.profiler.StepTraceAnnotation(\"train\", step_num=step) \
                           (PyTorch/XLA: xp.StepTrace), or give a duration";

impl Plan {
    pub(super) fn first(length: Length) -> Self {
        match length {
            Length::Duration(window) | Length::OpenEnded(window) => Self::Record(window),
            Length::Steps { .. } => Self::Probe(FIRST_PROBE),
        }
    }
}

impl Capture {
    /// Resolves the job again first: by now an address may have passed to somebody else's process.
    /// The last round's orders stand until the next one's replace them, which tells agents to drop its traces.
    pub(super) fn another_round(&mut self) -> Vec<Action> {
        (self.record.phase, self.record.window, self.record.deadline) = (Phase::Pending, None, None);
        vec![Action::Save, Action::Resolve]
    }

    pub(super) fn begin_round(&mut self, now: RefInstant, targets: Vec<Expected>) -> Vec<Action> {
        let target = |expected: Expected| {
            let missing = expected
                .missing
                .clone()
                .map(|why| Status::settled(TargetResult::failure(Outcome::Missing, why)));
            Target { expected, readiness: None, status: missing.unwrap_or_default() }
        };
        self.roster = Roster::new(targets.into_iter().map(target).collect());
        self.record.note.take_if(|_| self.record.round == 0);
        self.record.round += 1;
        self.record.phase = Phase::Preparing;
        self.record.deadline = Some(now + PREPARE_TIMEOUT + self.prepare_spread() * 10);
        SAVE_AND_ANNOUNCE.into()
    }

    /// The time for a decision to be saved and reach every profiler.
    pub(super) fn lead(&self) -> Duration {
        let round_trips =
            self.targets().iter().filter_map(|target| Some(target.readiness.as_ref()?.round_trip));
        let slowest = round_trips.max().unwrap_or_default().min(MOST_LEAD);
        let lead =
            LEAST_LEAD + slowest * 2 + self.save_time * 3 + LEAD_PER_TARGET * self.roster.tally().expected;
        lead.min(MOST_LEAD)
    }

    pub(super) fn commit(&mut self, now: RefInstant) -> Vec<Action> {
        let tally = self.roster.tally();
        let ready = || TargetResult { outcome: Outcome::Ready, ..TargetResult::default() };
        if self.record.request.dry_run {
            self.roster.settle_all(|_| Some(ready()));
            return self.conclude(now, None);
        }
        if tally.ready == 0 {
            return self.conclude(now, None);
        }
        let start = now + self.lead();
        self.record.deadline = None;
        self.record.hold = matches!(self.record.request.spec.length, Length::Steps { .. });
        match self.record.plan {
            Plan::Probe(duration) => {
                let first = self.targets().iter().find(|target| matches!(target.status, Status::Ready(_)));
                let probed = first.map(|target| target.expected.name.clone());
                self.roster.settle_all(|target| (Some(&target.expected.name) != probed.as_ref()).then(ready));
                self.record.probes += 1;
                self.record.phase = Phase::Probing;
                self.record.window = Some(Window { start, duration });
            }
            Plan::Record(duration) => {
                self.record.attempts += 1;
                self.record.note = None;
                self.record.phase = Phase::Recording;
                self.record.window = Some(Window { start, duration });
            }
        }
        SAVE_AND_ANNOUNCE.into()
    }

    pub(super) fn judge_probe(&mut self, now: RefInstant) -> Vec<Action> {
        let (Plan::Probe(probe), Length::Steps { count, max_step_time }) =
            (self.record.plan, self.record.request.spec.length)
        else {
            return self.another_round();
        };
        if let Some(period) = self.step_period() {
            let window = steps::window_for(count, period);
            if window <= self.timing.max_window {
                self.record.plan = Plan::Record(window);
                return self.another_round();
            }
            let (period, limit) = (human(period), human(self.timing.max_window));
            let message =
                format!("{count} steps of {period} pass the longest window of {limit}; ask for fewer");
            return self.give_up(now, Failure::new(Reason::InvalidSpec, message));
        }

        // Only a window of two steps is sure to hold a whole one.
        let longest = max_step_time.unwrap_or(DEFAULT_MAX_STEP_TIME).mul_f64(2.2).min(self.timing.max_window);
        let events = self.spooled().map(|evidence| evidence.events).max().unwrap_or(0);
        let telling = max_step_time.is_none() && probe >= TELLING_PROBE.0 && events >= TELLING_PROBE.1;
        let seen = format!("no whole step in a probe of {}", human(probe));
        if probe >= longest || telling || self.record.probes >= MAX_PROBES {
            let message = format!(
                "{seen}, so the job has no step markers: {ADD_MARKERS}. For longer steps give --max-step-time"
            );
            return self.give_up(now, Failure::new(Reason::NoStepMarkers, message));
        }
        self.record.note =
            Some(format!("{seen}; trying a longer one. If the job has no step markers, {ADD_MARKERS}"));
        self.record.plan = Plan::Probe((probe * PROBE_GROWTH).min(longest));
        self.another_round()
    }

    /// Releases the spooled traces, or records again if they hold too few or too many steps.
    pub(super) fn judge_steps(&mut self) -> Vec<Action> {
        if let Length::Steps { count, .. } = self.record.request.spec.length
            && let Some(window) = self.record.window.filter(|_| self.may_try_again())
        {
            let held = steps::count(&steps::common(self.spooled().map(|evidence| &evidence.whole_steps)));
            let most = self.spooled().map(|evidence| steps::count(&evidence.whole_steps)).max().unwrap_or(0);
            if held < count.into() || most > u64::from(count) + steps::SPARE_STEPS {
                // What the window really held reflects slow steps and the tracer's own cost; a median would not.
                let period = window.duration.div_f64(most as f64 + 1.0);
                self.record.plan = Plan::Record(steps::window_for(count, period).min(self.timing.max_window));
                self.record.note =
                    Some(format!("the window held {held} common steps, not {count}; recording again"));
                return self.another_round();
            }
        }
        self.record.hold = false;
        SAVE_AND_ANNOUNCE.into()
    }

    /// Repeats the whole window if every host came back empty. A lone retry would show another instant.
    pub(super) fn judge_attempt(&mut self, now: RefInstant) -> Vec<Action> {
        let outcomes = || self.targets().iter().filter_map(|target| Some(target.status.result()?.outcome));
        // One that we gave up on may yet have stored its trace, and a session must never mix two windows.
        let may_be_stored = |outcome| {
            matches!(outcome, Outcome::Captured | Outcome::Lost | Outcome::TimedOut | Outcome::Undelivered)
        };
        let idle = outcomes().any(|outcome| outcome == Outcome::Empty) && !outcomes().any(may_be_stored);
        if idle && self.may_try_again() {
            self.record.note = Some("every trace was empty; recording again".into());
            return self.another_round();
        }
        self.conclude(now, None)
    }

    fn may_try_again(&self) -> bool {
        !self.record.stopped && self.record.attempts < self.record.request.spec.max_attempts()
    }

    pub(super) fn give_up(&mut self, now: RefInstant, failure: Failure) -> Vec<Action> {
        let not_recorded = Status::settled(TargetResult::failure(Outcome::Failed, failure.message.clone()));
        for place in 0..self.targets().len() {
            let outcome = self.targets()[place].status.result().map(|result| result.outcome);
            if outcome.is_none_or(Outcome::is_good) {
                self.roster.set(place, not_recorded.clone());
            }
        }
        self.record.window = None;
        self.conclude(now, Some(failure))
    }

    fn spooled(&self) -> impl Iterator<Item = &Evidence> {
        self.targets().iter().filter_map(|target| match &target.status {
            Status::Spooled { evidence, .. } => Some(evidence),
            _ => None,
        })
    }

    fn step_period(&self) -> Option<Duration> {
        self.spooled().find_map(|evidence| evidence.step_period).filter(|period| !period.is_zero())
    }
}
