//! How each event moves a capture on.

use std::time::Duration;

use super::{Action, Capture, CaptureError, Event, JOIN_TIMEOUT, Phase, SAVE_AND_ANNOUNCE};
use crate::link::{Status, StatusReport};
use crate::steps::Assessment;
use crate::{ApiError, Outcome, Reason, RefInstant, State, TargetResult};

/// Reports are saved together. Each save encodes every target, so a larger job saves less often.
const SAVE_DELAY: Duration = Duration::from_secs(1);
const SAVE_DELAY_PER_TARGET: Duration = Duration::from_millis(2);
/// How long agents get to confirm a cancel. One that does not will find its assignment gone.
const CANCEL_WAIT: Duration = Duration::from_secs(3);

impl Capture {
    /// Sets a new capture going, or carries on with one that was restored after a restart or failover.
    pub fn resume(&mut self, now: RefInstant) -> Vec<Action> {
        self.targets.everyone_left(now);
        self.last_submission = now;
        if self.record.phase > Phase::Preparing {
            self.listening_since = now;
        }
        if matches!(self.record.phase, Phase::Recording | Phase::Delivering) {
            self.unheard =
                (0..self.targets().len()).filter(|index| self.targets()[*index].has_trace()).collect();
        }
        let actions = match self.record.phase {
            Phase::Pending => vec![Action::Resolve],
            Phase::Preparing if self.is_submitted() => {
                self.record.deadline = Some(now + JOIN_TIMEOUT);
                vec![]
            }
            // Offsets measured against another coordinator's clock must not be mixed with new ones.
            Phase::Preparing => self.another_round(),
            Phase::Probing | Phase::Recording | Phase::Delivering | Phase::Cancelling => {
                vec![Action::Announce]
            }
            Phase::Finalizing => vec![Action::Publish],
            Phase::Done => vec![],
        };
        self.then_advance(now, actions, None)
    }

    pub fn step(&mut self, now: RefInstant, event: Event) -> Vec<Action> {
        let phase = self.record.phase;
        let actions = match event {
            Event::Resolved(targets) if phase == Phase::Pending => self.begin_round(now, targets),
            Event::Unresolvable(failure) if phase == Phase::Pending => self.give_up(now, failure),
            Event::Waiting(note) if phase == Phase::Pending => {
                self.record.note = Some(note);
                vec![]
            }
            Event::Reported { agent, report } if phase < Phase::Finalizing => {
                self.reported(now, &agent, report);
                vec![]
            }
            Event::Submitted(submission) if self.is_submitted() => self.submitted(now, submission),
            Event::InSpools(entries) if self.is_submitted() && phase == Phase::Delivering => {
                self.found_in_spools(&entries)
            }
            Event::AgentUp(agent) => {
                self.targets.stop_waiting_for(&agent);
                vec![]
            }
            Event::AgentDown(agent) => {
                self.targets.agent_left(&agent, now);
                vec![]
            }
            Event::Interrupted => {
                self.listening_since = now;
                vec![]
            }
            Event::Found(traces) if phase < Phase::Finalizing => {
                self.list_late_traces(traces);
                vec![]
            }
            Event::Stop if phase == Phase::Recording => self.stop(now),
            // Before the window there is nothing to keep.
            Event::Stop if phase < Phase::Recording => self.cancel(now),
            Event::Cancel if phase < Phase::Cancelling => self.cancel(now),
            Event::Saved(took) => {
                self.save_time = took;
                self.postpone_if_overdue(now)
            }
            Event::Assessed(assessment) => return self.then_advance(now, vec![], Some(assessment)),
            Event::Published(written) if phase == Phase::Finalizing => self.published(written),
            Event::Tick => self.expire(now),
            _ => vec![],
        };
        self.then_advance(now, actions, None)
    }

    /// Leaves each phase that has nobody left to wait for.
    fn then_advance(
        &mut self,
        now: RefInstant,
        mut actions: Vec<Action>,
        mut assessment: Option<Assessment>,
    ) -> Vec<Action> {
        loop {
            let tally = self.targets.tally();
            self.record.tally = tally;
            actions.extend(match self.record.phase {
                Phase::Preparing if tally.preparing == 0 && self.is_submitted() => self.begin_delivery(),
                Phase::Preparing if tally.preparing == 0 => self.commit(now),
                Phase::Probing if tally.recording() == 0 => self.judge_probe(now),
                _ if !self.awaits_assessment() && !self.awaits_early_finding() => break,
                phase => match assessment.take() {
                    None => {
                        actions.push(Action::Assess);
                        break;
                    }
                    Some(assessment) if self.awaits_early_finding() => {
                        self.set_finding(&assessment);
                        continue;
                    }
                    Some(assessment) if tally.unsettled() > 0 => self.judge_steps(&assessment),
                    Some(assessment) if phase == Phase::Cancelling => {
                        self.conclude(now, Some(CaptureError::cancelled()), assessment)
                    }
                    Some(assessment) => self.judge_attempt(now, assessment),
                },
            });
        }
        self.fix_delivery_deadline(now);
        // Actions act on the state as it is now, so one of each will do, and saving comes first.
        let in_order = [Action::Save, Action::Announce, Action::Assess, Action::Resolve, Action::Publish];
        if actions.contains(&Action::Save) {
            self.save_at = None;
        }
        in_order.into_iter().filter(|action| actions.contains(action)).collect()
    }

    /// Every target has settled, or the traces are all in the spools and held there.
    fn awaits_assessment(&self) -> bool {
        let tally = self.targets.tally();
        match self.record.phase {
            Phase::Recording | Phase::Delivering if !self.unheard.is_empty() => false,
            Phase::Recording | Phase::Delivering if self.record.hold => tally.recording() == 0,
            Phase::Recording | Phase::Delivering | Phase::Cancelling => tally.unsettled() == 0,
            _ => false,
        }
    }

    /// Stacks are wanted while the job still hangs, and what hangs it may be the very disk that they go to.
    fn awaits_early_finding(&self) -> bool {
        let tally = self.targets.tally();
        let is_snapshot = !self.record.request.spec.backend.abilities().window;
        let is_storing =
            self.record.phase == Phase::Delivering && tally.recording() == 0 && tally.spooled > 0;
        is_snapshot && is_storing && self.unheard.is_empty() && !self.has_assessed
    }

    fn reported(&mut self, now: RefInstant, agent: &str, report: StatusReport) {
        let Some(index) =
            self.targets.find(agent, &report.target).filter(|_| report.round == self.record.round)
        else {
            return;
        };
        let known = &self.targets.targets()[index].status;
        if report.status.progress() >= known.progress() {
            self.unheard.remove(&index);
        }

        let is_news = match known.outcome() {
            // Its file reached the logdir after we had given up on it, and the manifest must list every file.
            Some(given) => given != Outcome::Captured && report.status.outcome() == Some(Outcome::Captured),
            None => report.status.progress() >= known.progress(),
        };
        if !is_news {
            return;
        }
        let is_further = report.status.progress() > known.progress() || report.status.result().is_some();
        if is_further && report.status.evidence().is_some() && self.record.phase > Phase::Preparing {
            self.save_soon(now);
        }
        if let Status::Spooled { problem: Some(problem), .. } = &report.status {
            self.record.note = Some(format!("{} is waiting to be stored: {problem}", report.target));
        }
        self.targets.set(index, report.status);
    }

    pub(super) fn save_soon(&mut self, now: RefInstant) {
        self.save_at.get_or_insert(now + SAVE_DELAY + SAVE_DELAY_PER_TARGET * self.targets.tally().expected);
    }

    /// Moves the window's end to the first instant that every agent can still make.
    fn stop(&mut self, now: RefInstant) -> Vec<Action> {
        let end = now + self.lead();
        let can_stop = self.record.request.spec.backend.abilities().early_stop;
        let Some(window) = self.record.window.as_mut().filter(|window| can_stop && end < window.end()) else {
            return vec![];
        };
        window.duration = end.since(window.start).max(Duration::from_millis(1));
        self.record.stopped = true;
        SAVE_AND_ANNOUNCE.into()
    }

    fn cancel(&mut self, now: RefInstant) -> Vec<Action> {
        self.record.phase = Phase::Cancelling;
        self.record.deadline = Some(now + CANCEL_WAIT);
        // Those set aside for a probe.
        for index in 0..self.targets.targets().len() {
            if self.targets.targets()[index].status.outcome() == Some(Outcome::Ready) {
                self.targets.set(index, Status::settled(TargetResult::cancelled()));
            }
        }
        SAVE_AND_ANNOUNCE.into()
    }

    fn published(&mut self, written: Result<(), ApiError>) -> Vec<Action> {
        if let (Err(cause), Some(verdict)) = (written, &mut self.record.verdict) {
            verdict.state = State::Failed;
            let message =
                format!("the traces are stored but their manifest is not yet: {cause}; `fetch` copies both");
            verdict.failure = Some(CaptureError::new(Reason::LogdirUnwritable, message));
        }
        self.record.phase = Phase::Done;
        vec![Action::Save]
    }
}
