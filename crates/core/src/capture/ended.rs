//! What can still happen to a capture that has ended: traces turn up in the logdir, or in spools.

use super::targets::TargetSet;
use super::{Capture, CaptureError, ExpectedTarget, LateTrace, Phase, Record, Request, Target, Timing};
use crate::artifact::Artifacts;
use crate::link::{Origin, Status};
use crate::spec::{JobRef, Length};
use crate::steps::{self, Runs};
use crate::{Outcome, Reason, RefInstant, Spec, State, TargetResult};

impl Target {
    /// It was given up on, and its agent may have stored the trace without our hearing of it.
    pub fn may_be_stored(&self) -> bool {
        self.status.outcome().is_some_and(Outcome::may_be_stored)
    }
}

impl Record {
    /// Whether an agent may delete its spooled trace of `target` from `round`. Ask only once the capture has ended.
    pub fn releases(&self, round: u32, target: Option<&Target>) -> bool {
        let is_probe = self.attempts == 0;
        let is_listed = target.is_some_and(Target::has_trace) && !self.lacks_manifest();
        round < self.round || is_probe || self.is_cancelled() || is_listed
    }

    pub fn is_cancelled(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.state == State::Cancelled)
    }

    /// Traces are stored, and the logdir would not take their manifest.
    pub fn lacks_manifest(&self) -> bool {
        let failure = self.verdict.as_ref().and_then(|verdict| verdict.failure.as_ref());
        self.tally.captured > 0 && failure.is_some_and(|failure| failure.reason == Reason::LogdirUnwritable)
    }
}

impl Capture {
    pub(super) fn list_late_traces(&mut self, traces: Vec<LateTrace>) {
        for LateTrace { target, bytes, sha256 } in traces {
            let Some(index) = self.targets.index_of(&target) else { continue };
            let known = &self.targets()[index];
            if !known.may_be_stored() {
                continue;
            }
            let result = TargetResult {
                outcome: Outcome::Captured,
                artifacts: Artifacts::of_target(&target, self.record.request.spec.backend.format()).stored(bytes, sha256),
                warnings: vec![
                    "its agent stored it but could not report it, so its start and its warnings are not known".into(),
                ],
                ..TargetResult::default()
            };
            let evidence = known.status.evidence().cloned().unwrap_or_default();
            self.targets.set(index, Status::Settled { result: Box::new(result), evidence });
        }
    }

    /// Gives an ended capture the verdict that it has with `traces` stored too, and its manifest written.
    pub fn amend(&mut self, traces: Vec<LateTrace>) {
        let Some(verdict) = self.record.verdict.clone() else { return };
        let mut common_steps = verdict.common_steps;
        if !traces.is_empty() {
            self.list_late_traces(traces);
            // The finding was made without them.
            (self.record.finding, self.record.diagnosis) = (None, None);
            common_steps = self.listed_common_steps();
        }
        let cancelled = |target: &Target| target.result().outcome == Outcome::Cancelled;
        let is_cancelled = verdict.state == State::Cancelled || self.targets().iter().any(cancelled);
        self.set_conclusion(verdict.finished, is_cancelled.then(CaptureError::cancelled), common_steps);
    }

    /// The steps that every trace holds by its agent's own count, for when the summaries are not all there.
    pub fn listed_common_steps(&self) -> Runs {
        let sorted = |target: &Target| {
            let mut runs = target.status.evidence()?.whole_steps.clone();
            runs.sort_by_key(|run| *run.start());
            Some(runs)
        };
        let with_traces = self.targets().iter().filter(|target| target.has_trace());
        steps::common(&with_traces.filter_map(sorted).collect::<Vec<_>>())
    }

    /// An ended capture made from one spool's word. Every target is `lost` until [`Self::found_in_spool`].
    ///
    /// It has no logdir: an agent must not be able to choose which files the coordinator reads or writes.
    pub fn rebuild(id: String, round: u32, job: JobRef, origin: &Origin, now: RefInstant) -> Self {
        let spec = Spec {
            length: Length::Duration(origin.window.duration),
            backend: origin.backend,
            ..Spec::new(job)
        };
        let request = Request {
            session: origin.session.clone(),
            ..Request::new(id, spec, origin.window.start.min(now))
        };
        let record = Record {
            phase: Phase::Done,
            round,
            attempts: 1,
            window: Some(origin.window),
            rebuilt: true,
            ..Record::new(request)
        };
        let unknown = |index| Target {
            status: Status::settled(TargetResult::failure(Outcome::Lost, "no agent has offered its trace")),
            ..Target::new(ExpectedTarget {
                name: format!("unknown-{index}"),
                rank: index,
                ..ExpectedTarget::default()
            })
        };
        let message = format!(
            "the coordinator lost its record of this capture; `sliceprof fetch {}` recovers the traces in the spools",
            record.request.id
        );
        let mut capture = Self::restore(record, (0..origin.size).map(unknown).collect(), Timing::default());
        capture.set_conclusion(now, Some(CaptureError::new(Reason::NothingCaptured, message)), Runs::new());
        capture
    }

    /// Fills in targets of a rebuilt capture, each given as agent, name and origin. Says whether any was new.
    pub fn found_in_spool<'a>(
        &mut self,
        entries: impl Iterator<Item = (&'a str, &'a str, &'a Origin)>,
    ) -> bool {
        let (mut targets, mut is_changed) = (self.targets().to_vec(), false);
        let mut names: std::collections::HashSet<_> =
            targets.iter().map(|target| target.expected.name.clone()).collect();
        let job = self.record.request.spec.job.to_string();
        for (agent, name, origin) in entries.filter(|(.., origin)| origin.job == job) {
            let vacant =
                targets.get_mut(origin.index as usize).filter(|target| target.expected.agent.is_empty());
            let Some(target) = vacant.filter(|_| names.insert(name.into())) else { continue };
            let (name, agent, Origin { rank, slice, .. }) = (name.into(), agent.into(), origin.clone());
            target.expected = ExpectedTarget { name, rank, slice, agent, ..ExpectedTarget::default() };
            target.status =
                Status::settled(TargetResult::failure(Outcome::Undelivered, "it is in its agent's spool"));
            is_changed = true;
        }
        self.targets = TargetSet::new(targets);
        is_changed
    }
}
