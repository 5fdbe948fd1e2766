//! A round is one prepared window. This decides when it starts, how long it is, and whether another follows.

use std::time::Duration;

use super::targets::TargetSet;
use super::{Action, Capture, CaptureError, ExpectedTarget, Phase, Plan, SAVE_AND_ANNOUNCE, Target};
use crate::link::{Status, TraceStats};
use crate::spec::{Length, freeze};
use crate::steps::{self, Assessment};
use crate::time::human;
use crate::{Outcome, Reason, RefInstant, TargetResult, Window};

const PREPARE_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_LEAD: Duration = Duration::from_millis(30);
const MAX_LEAD: Duration = Duration::from_secs(10);
const MAX_POSTPONEMENTS: u8 = 2;
const LEAD_PER_TARGET: Duration = Duration::from_micros(200);

const FIRST_PROBE: Duration = Duration::from_millis(500);
const PROBE_GROWTH: u32 = 4;
const MAX_PROBES: u32 = 12;
/// After so many hosts have failed a probe, the fault is unlikely to be one host's.
const MAX_FAILED_PROBES: u32 = 3;
const DEFAULT_MAX_STEP_TIME: Duration = Duration::from_secs(60);
/// A job that records nothing at all for this long is not stepping.
const SILENT_PROBE: Duration = Duration::from_secs(8);
/// A host that is this busy for this long, with no device and no step, has no steps to find.
const BUSY_PROBE: (Duration, u64) = (Duration::from_secs(20), 2_000);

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
    /// The last round's assignments stand until the next one's replace them, which tells agents to drop its traces.
    pub(super) fn another_round(&mut self) -> Vec<Action> {
        (self.record.phase, self.record.window, self.record.deadline) = (Phase::Pending, None, None);
        vec![Action::Save, Action::Resolve]
    }

    pub(super) fn begin_round(&mut self, now: RefInstant, targets: Vec<ExpectedTarget>) -> Vec<Action> {
        let target = |expected: ExpectedTarget| {
            let missing = expected
                .missing
                .clone()
                .map(|why| Status::settled(TargetResult::failure(Outcome::Missing, why)));
            Target { status: missing.unwrap_or_default(), ..Target::new(expected) }
        };
        self.targets = TargetSet::new(targets.into_iter().map(target).collect());
        self.record.note.take_if(|_| self.record.round == 0);
        self.record.round += 1;
        if !self.record.request.spec.backend.abilities().window && !self.record.request.dry_run {
            // A snapshot has nothing to prepare or to time.
            (self.record.phase, self.record.attempts) = (Phase::Delivering, 1);
            self.record.window = Some(Window { start: now, duration: Duration::ZERO });
            return SAVE_AND_ANNOUNCE.into();
        }
        self.record.phase = Phase::Preparing;
        self.record.deadline = Some(now + PREPARE_TIMEOUT + self.prepare_spread() * 10);
        SAVE_AND_ANNOUNCE.into()
    }

    /// The time for a decision to be saved and reach every profiler.
    pub(super) fn lead(&self) -> Duration {
        let round_trips =
            self.targets().iter().filter_map(|target| Some(target.readiness.as_ref()?.round_trip));
        let slowest = round_trips.max().unwrap_or_default().min(MAX_LEAD);
        let lead =
            MIN_LEAD + slowest * 2 + self.save_time * 3 + LEAD_PER_TARGET * self.targets.tally().expected;
        lead.min(MAX_LEAD)
    }

    pub(super) fn commit(&mut self, now: RefInstant) -> Vec<Action> {
        self.adopt_backend();
        let tally = self.targets.tally();
        let ready = || TargetResult { outcome: Outcome::Ready, ..TargetResult::default() };
        if self.record.request.dry_run {
            let warnings =
                |target: &Target| Vec::from_iter(target.may_freeze().then(|| freeze::WARNING.into()));
            self.targets.settle_all(|target| Some(TargetResult { warnings: warnings(target), ..ready() }));
            return self.conclude(now, None, Assessment::default());
        }
        if tally.ready == 0 {
            return self.conclude(now, None, Assessment::default());
        }
        let start = now + self.lead();
        self.choose_steps(start);
        self.record.deadline = None;
        self.record.hold = matches!(self.record.request.spec.length, Length::Steps { .. });
        match self.record.plan {
            Plan::Probe(duration) => {
                // Each probe takes the next host, so that one bad host cannot spoil them all.
                let mut all =
                    self.targets().iter().filter(|target| matches!(target.status, Status::Ready(_)));
                let next = all.nth((self.record.probes % tally.ready) as usize);
                let probed = next.map(|target| target.expected.name.clone());
                self.targets
                    .settle_all(|target| (Some(&target.expected.name) != probed.as_ref()).then(ready));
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
        self.record.note = self.freeze_warning().or(self.record.note.take());
        self.postponements_left = MAX_POSTPONEMENTS;
        SAVE_AND_ANNOUNCE.into()
    }

    /// If saving the window used up its lead, every host would start late. Nobody knows of it yet, so it can move.
    /// After an outage it stays, since the clocks were measured too long ago.
    pub(super) fn postpone_if_overdue(&mut self, now: RefInstant) -> Vec<Action> {
        let left = std::mem::take(&mut self.postponements_left);
        let is_overdue = |window: &Window| window.start < now + MIN_LEAD / 2 && self.save_time < MAX_LEAD;
        let Some(window) = self.record.window.filter(|window| left > 0 && is_overdue(window)) else {
            return vec![];
        };
        self.record.window = Some(Window { start: now + self.lead(), ..window });
        self.postponements_left = left - 1;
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
            return self.give_up(now, CaptureError::new(Reason::InvalidSpec, message));
        }

        // Only a window of two steps is sure to hold a whole one.
        let longest = max_step_time.unwrap_or(DEFAULT_MAX_STEP_TIME).max(steps::CONCLUSIVE_TRACE / 2);
        let longest = longest.mul_f64(2.2).min(self.timing.max_window);
        let (next, note) = match self.next_probe(probe, longest, max_step_time.is_some()) {
            Ok(next) => next,
            Err(failure) => return self.give_up(now, failure),
        };
        self.record.note = Some(note);
        self.record.plan = Plan::Probe(next);
        self.another_round()
    }

    /// The probe to follow one that gave no step time, and why; or why none would do better.
    fn next_probe(
        &self,
        probe: Duration,
        longest: Duration,
        expects_long_steps: bool,
    ) -> Result<(Duration, String), CaptureError> {
        let is_last = probe >= longest || self.record.probes >= MAX_PROBES;
        let longer = (probe * PROBE_GROWTH).min(longest);
        if let Some(evidence) = self.spooled().next() {
            let is_busy =
                evidence.device_planes == 0 && probe >= BUSY_PROBE.0 && evidence.events >= BUSY_PROBE.1;
            let seen = format!("no whole step in a probe of {}", human(probe));
            if is_last || is_busy && !expects_long_steps {
                let message = format!(
                    "{seen}: no XLA program ran again and again, and no StepTraceAnnotation marks steps. The job \
                     may be hung or compiling. If its steps are longer, give --max-step-time; or give a duration"
                );
                return Err(CaptureError::new(Reason::NoStepMarkers, message));
            }
            return Ok((longer, format!("{seen}; trying a longer one")));
        }

        // Of the targets that were ready, only the probed one can have an outcome that is not good.
        let probed = self.targets().iter().filter(|target| target.readiness.is_some()).find_map(|target| {
            Some((target, target.status.result().filter(|result| !result.outcome.is_good())?))
        });
        let Some((target, result)) = probed else {
            return Err(CaptureError::new(
                Reason::NothingCaptured,
                "the probe for the step time gave no trace",
            ));
        };
        let host = &target.expected.name;
        if result.outcome == Outcome::Empty {
            // With no host tracer and no device, any probe would be as empty. A second one rules out a short pause.
            if target.may_freeze() && (is_last || probe > FIRST_PROBE) {
                return Err(CaptureError::new(
                    Reason::NothingCaptured,
                    format!("no step can be seen on {host}: {}", freeze::why_empty()),
                ));
            }
            let seen = format!("{host} recorded nothing in a probe of {}", human(probe));
            if is_last || probe >= SILENT_PROBE && !expects_long_steps {
                let cause = result.message.as_deref().unwrap_or_default();
                let message = format!(
                    "{seen}, so the job is hung, idle or compiling; for steps as long as that, give \
                     --max-step-time. Its outcome was empty: {cause}"
                );
                return Err(CaptureError::new(Reason::NothingCaptured, message));
            }
            return Ok((longer, format!("{seen}; trying a longer one")));
        }
        let cause = result.message.as_deref().unwrap_or_default();
        let seen = format!("the probe for the step time ended {} on {host}: {cause}", result.outcome);
        let grown = (probe.as_millis() / FIRST_PROBE.as_millis()).max(1).ilog(PROBE_GROWTH.into());
        if self.record.probes.saturating_sub(grown) >= MAX_FAILED_PROBES {
            return Err(CaptureError::new(Reason::NothingCaptured, seen));
        }
        Ok((probe, format!("{seen}. Probing again")))
    }

    /// Releases the spooled traces, or records again if they hold too few or too many steps.
    pub(super) fn judge_steps(&mut self, assessment: &Assessment) -> Vec<Action> {
        // Traces of the moment at which the job stopped are worth more than any that could follow.
        if let Length::Steps { count, .. } = self.record.request.spec.length
            && let Some(window) =
                self.record.window.filter(|_| self.may_try_again() && !assessment.diagnosis.is_hang)
            && let held = steps::count(&assessment.common_steps)
            && let Some(better) = self.better_window(window.duration, count, held)
        {
            self.record.plan = Plan::Record(better.min(self.timing.max_window));
            self.record.note =
                Some(format!("the window held {held} common steps, not {count}; recording again"));
            return self.another_round();
        }
        self.record.hold = false;
        SAVE_AND_ANNOUNCE.into()
    }

    /// Too many steps only earn a warning and too few fail, so the last attempt errs on the long side.
    fn better_window(&self, window: Duration, count: u32, held: u64) -> Option<Duration> {
        let is_last = self.record.attempts + 1 >= self.record.request.spec.max_attempts();
        // What the window really held reflects pauses and the tracer's own cost; a median would not.
        let period = window.div_f64(held as f64 + 1.0);
        if held < count.into() {
            let longer = steps::window_for(count, period).min(window.saturating_mul(PROBE_GROWTH));
            return Some(if is_last { longer.mul_f64(1.25) } else { longer });
        }
        // With no step time the steps were an evaluation's, which says nothing of the window.
        let shorter = self.step_period().map_or(window, |_| steps::window_for(count, period));
        let is_worth_the_last = held > 3 * u64::from(count) && !self.had_empty_window;
        (held > u64::from(count) + steps::SPARE_STEPS && (!is_last || is_worth_the_last)).then_some(shorter)
    }

    /// Repeats the whole window if every host came back empty. A lone retry would show another instant.
    pub(super) fn judge_attempt(&mut self, now: RefInstant, assessment: Assessment) -> Vec<Action> {
        let outcomes = || self.targets().iter().filter_map(|target| target.status.outcome());
        // One that we gave up on may yet have stored its trace, and a session must never mix two windows.
        let is_stored = |target: &Target| target.has_trace() || target.may_be_stored();
        let idle =
            outcomes().any(|outcome| outcome == Outcome::Empty) && !self.targets().iter().any(is_stored);
        if idle && self.may_try_again() {
            // Steps may come in bursts, and a window that is sized by their pace then falls between two.
            if let (Length::Steps { .. }, Plan::Record(window)) =
                (self.record.request.spec.length, self.record.plan)
            {
                let longer = window.saturating_mul(PROBE_GROWTH).clamp(FIRST_PROBE, SILENT_PROBE);
                self.record.plan = Plan::Record(longer.min(self.timing.max_window).max(window));
                self.had_empty_window = true;
            }
            self.record.note = Some("every trace was empty; recording again".into());
            return self.another_round();
        }
        self.conclude(now, None, assessment)
    }

    fn freeze_warning(&self) -> Option<String> {
        let target = self.targets().iter().find(|target| target.may_freeze())?;
        Some(format!("warning: {}: {}", target.expected.name, freeze::WARNING))
    }

    fn may_try_again(&self) -> bool {
        self.record.request.records()
            && !self.record.stopped
            && self.record.attempts < self.record.request.spec.max_attempts()
    }

    pub(super) fn give_up(&mut self, now: RefInstant, failure: CaptureError) -> Vec<Action> {
        let not_recorded = Status::settled(TargetResult::failure(Outcome::Failed, failure.message.clone()));
        for index in 0..self.targets().len() {
            let outcome = self.targets()[index].status.outcome();
            // After the probes, a spooled trace is a whole window's, which another round was to replace.
            if outcome.is_none() && self.record.attempts > 0 && self.targets()[index].has_trace() {
                let id = &self.record.request.id;
                let message =
                    format!("{}. `sliceprof fetch {id}` recovers an earlier window", failure.message);
                self.targets
                    .set(index, Status::settled(TargetResult::failure(Outcome::Undelivered, message)));
            } else if outcome.is_none_or(Outcome::is_good) {
                self.targets.set(index, not_recorded.clone());
            }
        }
        self.record.window = None;
        self.conclude(now, Some(failure), Assessment::default())
    }

    fn spooled(&self) -> impl Iterator<Item = &TraceStats> {
        self.targets().iter().filter_map(|target| match &target.status {
            Status::Spooled { evidence, .. } => Some(evidence),
            _ => None,
        })
    }

    fn step_period(&self) -> Option<Duration> {
        self.spooled().find_map(|evidence| evidence.step_period).filter(|period| !period.is_zero())
    }
}
