//! Every wait's deadline, and the outcome of those who miss it.
//!
//! No deadline runs while the coordinator cannot hear. After a restart, a pause or a stall of its store, agents get
//! time to return and report, and the grace and the delivery timeout start again.

use std::time::Duration;

use super::submitted::{SUBMIT_TIMEOUT, never_spooled};
use super::{Action, Capture, Phase, SAVE_AND_ANNOUNCE, Target};
use crate::link::{Recording, Status};
use crate::time::human;
use crate::{Outcome, RefInstant, TargetResult};

/// Agents enforce the export deadline themselves and know more of the cause, so they get to speak first.
const AGENTS_HEAD_START: Duration = Duration::from_secs(5);
/// An agent takes up to 10 s to notice that its link is dead, and up to 2 s to dial again.
const RECONNECT: Duration = Duration::from_secs(12);
const RECONNECT_PER_TARGET: Duration = Duration::from_millis(5);

impl Capture {
    /// When to send the next [`Event::Tick`](super::Event::Tick).
    pub fn next_deadline(&self) -> Option<RefInstant> {
        let Some(recording) = self.recording() else {
            return self.phase_deadline();
        };
        let phase_end = match self.record.phase {
            Phase::Recording => recording.window.end(),
            _ if self.targets.tally().recording() > 0 => self.export_limit(&recording),
            _ => recording.delivery_deadline,
        };
        let given_up = self.first_to_be_lost(&recording).map(|(at, _)| at);
        let summaries = (!self.unheard.is_empty()).then(|| self.all_heard());
        [Some(phase_end), given_up, summaries, self.save_at].into_iter().flatten().min()
    }

    /// By then every agent that is alive has had its chance to report.
    fn all_heard(&self) -> RefInstant {
        self.listening_since + RECONNECT + self.queue_at_the_door()
    }

    /// A crowd of agents loses its links together, and comes back one by one.
    fn queue_at_the_door(&self) -> Duration {
        RECONNECT_PER_TARGET * self.targets.tally().expected
    }

    fn phase_deadline(&self) -> Option<RefInstant> {
        Some(self.record.deadline?.max(self.all_heard()))
    }

    fn export_limit(&self, recording: &Recording) -> RefInstant {
        (recording.export_deadline + AGENTS_HEAD_START).max(self.all_heard())
    }

    /// The committed window and its deadlines, while agents should be working on it.
    pub(super) fn recording(&self) -> Option<Recording> {
        let active = matches!(self.record.phase, Phase::Probing | Phase::Recording | Phase::Delivering);
        let window = self.record.window.filter(|_| active)?;
        let export_deadline = match self.is_submitted() {
            true => self.last_submission + SUBMIT_TIMEOUT,
            false => window.end() + self.record.request.spec.export_timeout_after(window.duration),
        };
        let delivery_deadline = (self.record.deadline)
            .unwrap_or(export_deadline + AGENTS_HEAD_START + self.timing.delivery_timeout)
            .max(self.listening_since + self.timing.delivery_timeout)
            .max(self.all_heard());
        let probe = self.record.phase == Phase::Probing;
        let (hold, steps) = (self.record.hold, self.record.steps);
        Some(Recording { window, export_deadline, delivery_deadline, hold, probe, steps })
    }

    fn first_to_be_lost(&self, recording: &Recording) -> Option<(RefInstant, &str)> {
        // We hear of the comings and goings only of agents that have an assignment.
        let (since, agent) = self.targets.longest_away().filter(|_| !self.is_submitted())?;
        let counted_from = recording.window.end().max(*since).max(self.listening_since);
        Some((
            (counted_from + self.timing.agent_grace + self.queue_at_the_door()).max(self.all_heard()),
            agent,
        ))
    }

    pub(super) fn expire(&mut self, now: RefInstant) -> Vec<Action> {
        let unsettled = self.targets.tally().unsettled();
        let overdue = self.phase_deadline().is_some_and(|deadline| now >= deadline);
        if now >= self.all_heard() {
            self.unheard.clear();
        }
        match (self.record.phase, self.recording()) {
            (Phase::Preparing, _) if overdue && self.is_submitted() => return self.begin_delivery(),
            (Phase::Preparing, _) if overdue => self.give_up_preparing(),
            (Phase::Cancelling, _) if overdue => self.targets.settle_all(|_| Some(TargetResult::cancelled())),
            (_, Some(recording)) => self.expire_recording(now, &recording),
            _ => {}
        }
        if self.targets.tally().unsettled() < unsettled {
            SAVE_AND_ANNOUNCE.into()
        } else if self.save_at.is_some_and(|at| now >= at) {
            vec![Action::Save]
        } else {
            vec![]
        }
    }

    fn give_up_preparing(&mut self) {
        let away = self.targets.away();
        self.targets.settle_all(|target| {
            let agent = &target.expected.agent;
            (target.status == Status::Preparing).then(|| match away.contains(agent) {
                true => {
                    TargetResult::failure(Outcome::Missing, format!("agent {agent} disconnected; restart it"))
                }
                false => TargetResult::failure(
                    Outcome::Unreachable,
                    format!("agent {agent} did not answer before the window; check its host and its log"),
                ),
            })
        });
    }

    fn expire_recording(&mut self, now: RefInstant, recording: &Recording) {
        if self.record.phase == Phase::Recording && now >= recording.window.end() {
            self.record.phase = Phase::Delivering;
        }
        let unspooled = |target: &Target| !matches!(target.status, Status::Spooled { .. });
        let recover =
            format!("`sliceprof fetch {}` recovers what its spool still holds", self.record.request.id);

        while let Some((_, agent)) = self.first_to_be_lost(recording).filter(|(at, _)| now >= *at) {
            let agent = agent.to_owned();
            let message =
                format!("agent {agent} went away after the window was set; once it is back, {recover}");
            self.targets.settle_agent(&agent, |target| {
                unspooled(target).then(|| TargetResult::failure(Outcome::Lost, &message))
            });
            self.targets.stop_waiting_for(&agent);
        }
        if now >= self.export_limit(recording) && self.targets.tally().recording() > 0 {
            let waited = human(recording.export_deadline.since(recording.window.end()));
            let message = format!(
                "no trace came within {waited} of the window's end; raise --export-timeout. If one comes later, {recover}"
            );
            let is_submitted = self.is_submitted();
            let timed_out = |target: &Target| match is_submitted {
                true => never_spooled(target),
                false => TargetResult::failure(Outcome::TimedOut, &message),
            };
            self.targets.settle_all(|target| unspooled(target).then(|| timed_out(target)));
        }
        if now >= recording.delivery_deadline {
            self.targets.settle_all(|target| {
                let cause = match &target.status {
                    Status::Spooled { problem: Some(problem), .. } => problem,
                    _ => "its agent did not finish storing it",
                };
                let message = format!("recorded, but not stored in time: {cause}. {recover}");
                Some(TargetResult::failure(Outcome::Undelivered, message))
            });
        }
    }

    /// Starts the delivery timeout once the last export has ended, so that a slow export does not use it up.
    pub(super) fn fix_delivery_deadline(&mut self, now: RefInstant) {
        if self.recording().is_some() && self.targets.tally().recording() == 0 {
            self.record.deadline.get_or_insert(now + self.timing.delivery_timeout);
        }
    }
}
