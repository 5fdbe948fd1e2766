//! From the targets' outcomes to the capture's, and to the manifest that says both.

use super::{Action, Capture, CaptureError, Conclusion, Phase, Record, Target, View};
use crate::link::{Status, TraceStats};
use crate::manifest::{session_path, start_skew};
use crate::spec::{DEFAULT_DURATION, Length};
use crate::steps::{Assessment, Runs};
use crate::time::millis;
use crate::{Manifest, ManifestWindow, Outcome, Reason, RefInstant, State, TargetResult, steps};

const MAX_LISTED_STEPS: usize = 100_000;

impl Capture {
    pub(super) fn conclude(
        &mut self,
        now: RefInstant,
        failure: Option<CaptureError>,
        assessment: Assessment,
    ) -> Vec<Action> {
        self.warn_of_missing_device_planes();
        self.set_finding(&assessment);
        self.set_conclusion(now, failure, assessment.common_steps);
        self.record.deadline = None;
        self.record.note = None;
        // Without a trace there is no session folder to put a manifest in.
        if self.captured().next().is_none() {
            self.record.phase = Phase::Done;
            return vec![Action::Save, Action::Announce];
        }
        self.record.phase = Phase::Finalizing;
        vec![Action::Save, Action::Announce, Action::Publish]
    }

    pub(super) fn set_finding(&mut self, Assessment { finding, diagnosis, .. }: &Assessment) {
        let found = (!finding.is_empty()).then(|| (finding.clone(), diagnosis.clone()));
        (self.record.finding, self.record.diagnosis) = found.unzip();
        self.has_assessed = true;
    }

    pub(super) fn set_conclusion(
        &mut self,
        now: RefInstant,
        failure: Option<CaptureError>,
        common_steps: Runs,
    ) {
        self.record.tally = self.targets.tally();
        let failure = failure.or_else(|| self.shortfall(steps::count(&common_steps)));
        let state = match failure.as_ref().map(|failure| failure.reason) {
            None => State::Succeeded,
            Some(Reason::Cancelled) => State::Cancelled,
            Some(Reason::Partial | Reason::TooFewSteps) => State::Partial,
            Some(_) => State::Failed,
        };
        let (start_skew_us, start_skew_uncertainty_us) =
            start_skew(self.captured().map(|(result, _)| result)).unzip();
        let warnings = self.warnings(steps::count(&common_steps));
        self.record.verdict = Some(Conclusion {
            state,
            failure,
            finished: now,
            start_skew_us,
            start_skew_uncertainty_us,
            common_steps,
            warnings,
        });
    }

    fn captured(&self) -> impl Iterator<Item = (TargetResult, &TraceStats)> {
        let all =
            self.targets().iter().filter_map(|target| Some((target.result(), target.status.evidence()?)));
        all.filter(|(result, _)| result.outcome == Outcome::Captured)
    }

    fn shortfall(&self, common_steps: u64) -> Option<CaptureError> {
        let request = &self.record.request;
        let tally = self.targets.tally();
        let (good, expected) = (tally.captured as usize, tally.expected as usize);
        let count =
            format!("{good} of {expected} targets {}", if request.dry_run { "ready" } else { "captured" });
        match (request.spec.min_hosts.map(|least| least.of(expected)), request.spec.length) {
            _ if good == 0 => Some(CaptureError::new(Reason::NothingCaptured, count)),
            (Some(least), _) if good < least => {
                Some(CaptureError::new(Reason::TooFewHosts, format!("{count}, and at least {least} must be")))
            }
            (None, _) if good < expected => Some(CaptureError::new(Reason::Partial, count)),
            (_, Length::Steps { count, .. }) if common_steps < count.into() && !request.dry_run => {
                Some(CaptureError::new(
                    Reason::TooFewSteps,
                    format!(
                        "the traces share {common_steps} whole steps, not {count}: the step time varied, \
                     or some hosts have no step markers; capture again, or give a duration"
                    ),
                ))
            }
            _ => None,
        }
    }

    fn warnings(&self, common_steps: u64) -> Vec<String> {
        let spec = &self.record.request.spec;
        let mut warnings = Vec::from_iter(spec.backend.caveat().map(String::from));
        match spec.length {
            Length::Steps { count, .. } if common_steps > u64::from(count) + steps::SPARE_STEPS => {
                warnings.push(format!(
                    "the step time varied, so the traces hold {common_steps} whole steps, not {count}"
                ));
            }
            Length::OpenEnded(_) if self.record.attempts > 0 && !self.record.stopped => {
                warnings.push("nobody stopped the capture, so it ran to its longest duration".into());
            }
            Length::Duration(window) if window != DEFAULT_DURATION && !spec.backend.abilities().window => {
                warnings.push(format!(
                    "the {} backend takes a snapshot, so the duration is not used",
                    spec.backend
                ));
            }
            _ => {}
        }
        warnings
    }

    fn warn_of_missing_device_planes(&mut self) {
        if self.captured().all(|(_, evidence)| evidence.device_planes == 0) {
            return;
        }
        for index in 0..self.targets().len() {
            if let Status::Settled { mut result, evidence } = self.targets()[index].status.clone()
                && result.outcome == Outcome::Captured
                && evidence.events > 0
                && evidence.device_planes == 0
            {
                result.warnings.push(
                    "no device events, though other hosts have them; check that this process drives its accelerators"
                        .into(),
                );
                self.targets.set(index, Status::Settled { result, evidence });
            }
        }
    }

    /// A window has ended with no trace, and some profiler answered that nothing happened in it.
    pub fn recorded_nothing(&self) -> bool {
        let targets = self.targets();
        self.record.request.records()
            && targets.iter().any(|target| target.status.outcome() == Some(Outcome::Empty))
            && !targets.iter().any(Target::has_trace)
    }

    pub fn view(&self) -> View {
        self.record.view(self.targets())
    }
}

impl Target {
    /// Whether its trace is stored, or in its spool and on the way.
    pub fn has_trace(&self) -> bool {
        match &self.status {
            Status::Settled { result, .. } => result.outcome == Outcome::Captured,
            status => matches!(status, Status::Spooled { .. }),
        }
    }

    pub(super) fn may_freeze(&self) -> bool {
        self.readiness.as_ref().is_some_and(|ready| ready.may_freeze)
    }

    /// The agent's word on the outcome, under the identity that the coordinator knows the target by.
    pub fn result(&self) -> TargetResult {
        let address = self.readiness.as_ref().map(|ready| &ready.address).or(self.expected.addresses.first());
        let result = TargetResult {
            name: self.expected.name.clone(),
            address: address.map(ToString::to_string).unwrap_or_default(),
            rank: self.expected.rank,
            slice: self.expected.slice,
            ..self.status.result().cloned().unwrap_or_default()
        };
        match &self.readiness {
            Some(ready) => result.with_clock(ready.clock),
            None => result,
        }
    }
}

impl Record {
    /// Pass no targets for a view whose size does not depend on the job's.
    pub fn view(&self, targets: &[Target]) -> View {
        let request = &self.request;
        let verdict = self.verdict.as_ref();
        let failure = verdict.and_then(|verdict| verdict.failure.as_ref());
        let common_steps = verdict.into_iter().flat_map(|verdict| verdict.common_steps.clone()).flatten();
        let manifest = Manifest {
            format: Manifest::FORMAT,
            id: request.id.clone(),
            session: request.session.clone(),
            state: verdict.map(|verdict| verdict.state).unwrap_or_default(),
            reason: failure.map(|failure| failure.reason),
            message: failure.map(|failure| failure.message.clone()).or_else(|| self.note.clone()),
            finding: self.finding.clone(),
            job: request.spec.job.to_string(),
            backend: request.spec.backend,
            requested_by: request.caller.clone(),
            trigger: request.trigger.clone(),
            created: request.created.rfc3339(),
            window: self.window.map(|window| ManifestWindow {
                start: window.start.rfc3339(),
                duration_ms: millis(window.duration),
            }),
            attempts: self.attempts,
            start_skew_us: verdict.and_then(|verdict| verdict.start_skew_us),
            start_skew_uncertainty_us: verdict.and_then(|verdict| verdict.start_skew_uncertainty_us),
            common_steps: common_steps.take(MAX_LISTED_STEPS).collect(),
            warnings: verdict.map(|verdict| verdict.warnings.clone()).unwrap_or_default(),
            targets: targets.iter().map(Target::result).collect(),
        };
        let has_session = self.tally.captured > 0 && self.attempts > 0 && self.phase >= Phase::Recording;
        View {
            manifest,
            phase: self.phase,
            tally: self.tally,
            path: has_session.then(|| session_path(&request.logdir, &request.session)),
            spec: request.spec.clone(),
            request_id: request.request_id.clone(),
        }
    }
}
