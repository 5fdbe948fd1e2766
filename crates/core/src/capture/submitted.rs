//! Captures of traces that a job's processes recorded themselves.
//!
//! Such a capture prepares only by waiting for the processes to submit, so that the earliest start can be time zero.
//! Then it is delivered like any other: an agent gets its assignment once its spool holds the trace.

use std::time::Duration;

use super::{
    Action, Capture, ExpectedTarget, Kind, Phase, Record, Request, SAVE_AND_ANNOUNCE, Submission, Target,
    Timing,
};
use crate::link::{Origin, SpoolEntry, Status, TraceStats};
use crate::{Outcome, RefInstant, TargetResult, Window};

/// How long the first trace waits for the others before time zero is fixed.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long after the last submission the capture gives up on the others.
pub(super) const SUBMIT_TIMEOUT: Duration = Duration::from_secs(300);
/// Traces of the same steps overlap, or nearly. Any further apart come from different runs of the job.
const MAX_GAP: Duration = Duration::from_secs(30);

/// A submitted trace's place in a capture.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    /// What its agent spools it as. The origin's window starts at time zero.
    pub entry: SpoolEntry,
    pub logdir: String,
    /// Its outcome, if it has one already.
    pub result: Option<TargetResult>,
}

impl Record {
    /// Whether this capture collects the same steps as a new one for `request` would, of a trace of `window`.
    pub fn collects(&self, request: &Request, window: Window) -> bool {
        let is_near =
            |own: Window| window.start.since(own.end()).max(own.start.since(window.end())) <= MAX_GAP;
        let own = &self.request;
        (&own.kind, &own.spec.job, own.spec.backend, &own.logdir)
            == (&request.kind, &request.spec.job, request.spec.backend, &request.logdir)
            && self.window.is_some_and(is_near)
    }
}

impl Capture {
    /// Waits for a trace from each of `targets`, which are sorted by rank. The first to come is of `window`.
    pub fn for_submissions(
        request: Request,
        targets: Vec<ExpectedTarget>,
        window: Window,
        timing: Timing,
    ) -> Self {
        let record =
            Record { phase: Phase::Preparing, round: 1, window: Some(window), ..Record::new(request) };
        Self::restore(record, targets.into_iter().map(Target::new).collect(), timing)
    }

    pub(super) fn is_submitted(&self) -> bool {
        matches!(self.record.request.kind, Kind::Submitted { .. })
    }

    /// A process that offers the same trace again gets the same slot. With another trace it gets none.
    pub fn slot_for(&self, submission: &Submission) -> Option<Slot> {
        let index = self.index_for(submission)?;
        let (request, Target { expected, status, .. }) = (&self.record.request, &self.targets()[index]);
        let origin = Origin {
            job: request.spec.job.to_string(),
            session: request.session.clone(),
            backend: request.spec.backend,
            window: self.record.window?,
            size: self.targets.tally().expected,
            index: index as u32,
            rank: expected.rank,
            slice: expected.slice,
        };
        let (capture, round, target) = (request.id.clone(), self.record.round, expected.name.clone());
        Some(Slot {
            entry: SpoolEntry { capture, round, target, origin: Some(origin) },
            logdir: request.logdir.clone(),
            result: status.result().cloned(),
        })
    }

    fn index_for(&self, submission: &Submission) -> Option<usize> {
        let index =
            self.targets().binary_search_by_key(&submission.rank, |target| target.expected.rank).ok()?;
        let target = &self.targets()[index];
        let is_open = target.status.result().is_none() && self.record.phase < Phase::Cancelling;
        target.submitted.map_or(is_open, |duration| duration == submission.window.duration).then_some(index)
    }

    pub(super) fn submitted(&mut self, now: RefInstant, submission: Submission) -> Vec<Action> {
        let is_new = |index: &usize| self.targets()[*index].submitted.is_none();
        let Some((index, own)) = self.index_for(&submission).filter(is_new).zip(self.record.window) else {
            return vec![];
        };
        let Submission { agent, address, window, failure, .. } = submission;
        let start =
            if self.record.phase == Phase::Preparing { own.start.min(window.start) } else { own.start };
        self.record.window = Some(Window { start, duration: own.end().max(window.end()).since(start) });
        self.last_submission = now;
        self.targets.join(index, agent, address, window.duration);
        if self.targets()[index].status == Status::Preparing {
            self.targets.set(index, failure.map_or(Status::Armed { bytes: 0 }, Status::settled));
        }
        // Before time zero is fixed nobody has had an answer, so after a restart all submit again.
        if self.record.phase > Phase::Preparing {
            self.save_soon(now);
        }
        vec![]
    }

    /// Fixes time zero.
    pub(super) fn begin_delivery(&mut self) -> Vec<Action> {
        (self.record.phase, self.record.attempts, self.record.deadline) = (Phase::Delivering, 1, None);
        SAVE_AND_ANNOUNCE.into()
    }

    /// This needs no save: an agent whose assignment a restart has lost lists its trace again.
    pub(super) fn found_in_spools(&mut self, entries: &[(String, SpoolEntry)]) -> Vec<Action> {
        for (agent, entry) in entries {
            let spooled = Status::Spooled { bytes: 0, evidence: TraceStats::default(), problem: None };
            let is_behind = |index: &usize| self.targets()[*index].status.progress() < spooled.progress();
            if let Some(index) = self.targets.find(agent, &entry.target).filter(is_behind) {
                self.targets.set(index, spooled);
            }
        }
        vec![Action::Announce]
    }
}

/// The outcome of a target whose trace has not reached a spool in time.
pub(super) fn never_spooled(target: &Target) -> TargetResult {
    match target.submitted {
        Some(_) => TargetResult::failure(
            Outcome::Lost,
            "its agent did not keep the trace; its process's log names the file",
        ),
        None => TargetResult::failure(
            Outcome::Missing,
            "its process submitted no trace; see its log, which says if it skipped the window or kept the file",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Event;
    use super::*;
    use crate::Spec;
    use crate::steps::Assessment;

    fn at(secs: u64) -> RefInstant {
        RefInstant::default() + Duration::from_secs(secs)
    }

    fn submission(rank: u32, start_secs: u64, duration_ms: u64) -> Submission {
        let window = Window { start: at(start_secs), duration: Duration::from_millis(duration_ms) };
        Submission { agent: format!("a{rank}"), rank, address: "h:1".parse().unwrap(), window, failure: None }
    }

    /// Three ranks, of which the first has submitted.
    fn capture() -> Capture {
        let kind = Kind::Submitted { label: "step5".into() };
        let request =
            Request { kind, ..Request::new("id".into(), Spec::new("train".parse().unwrap()), at(102)) };
        let target = |rank| ExpectedTarget { name: format!("w{rank}"), rank, ..ExpectedTarget::default() };
        let first = submission(0, 100, 900);
        let mut capture =
            Capture::for_submissions(request, (0..3).map(target).collect(), first.window, Timing::default());
        capture.resume(at(102));
        capture.step(at(102), Event::Submitted(first));
        capture
    }

    #[test]
    fn two_runs_of_a_job_never_share_a_session() {
        let capture = capture();
        let fits = |offer: Submission| {
            capture.record.collects(&capture.record.request, offer.window)
                && capture.slot_for(&offer).is_some()
        };
        assert!(fits(submission(1, 101, 800)) && fits(submission(0, 100, 900)));
        assert!(
            !fits(submission(1, 200, 800)) && !fits(submission(1, 10, 800)) && !fits(submission(0, 110, 901))
        );
    }

    #[test]
    fn time_zero_is_the_earliest_start_until_it_is_fixed() {
        let mut capture = capture();
        capture.step(at(103), Event::Submitted(submission(1, 99, 800)));
        capture.step(capture.next_deadline().unwrap(), Event::Tick);
        capture.step(at(120), Event::Submitted(submission(2, 98, 700)));
        assert_eq!((capture.record.phase, capture.record.window.unwrap().start), (Phase::Delivering, at(99)));
    }

    #[test]
    fn only_a_spooled_trace_is_assigned_and_every_process_gets_an_outcome() {
        let mut capture = capture();
        capture.step(at(103), Event::Submitted(submission(1, 100, 800)));
        capture.step(capture.next_deadline().unwrap(), Event::Tick);
        assert!(capture.assignments().is_empty());

        let entry = capture.slot_for(&submission(0, 100, 900)).unwrap().entry;
        let offers = ["a0", "a1"].map(|agent| (agent.into(), entry.clone()));
        capture.step(at(115), Event::InSpools(offers.into()));
        assert_eq!(Vec::from_iter(capture.assignments().into_keys()), ["a0"]);

        while !capture.step(capture.next_deadline().unwrap(), Event::Tick).contains(&Action::Assess) {}
        capture.step(at(9000), Event::Assessed(Assessment::default()));
        let outcomes: Vec<_> = capture.view().manifest.targets.iter().map(|target| target.outcome).collect();
        assert_eq!(outcomes, [Outcome::Undelivered, Outcome::Lost, Outcome::Missing]);
    }
}
