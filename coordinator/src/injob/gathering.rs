//! One session in the making: which processes belong in it, and what its manifest says.

use std::collections::BTreeMap;
use std::time::Duration;

use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::spec::{Backend, JobRef};
use sliceprof_core::steps::{self, Runs};
use sliceprof_core::time::millis;
use sliceprof_core::{
    Manifest, ManifestWindow, Outcome, Reason, RefInstant, State, TargetResult, Window, start_skew,
};

use super::members::Member;

/// Traces of the same steps overlap, or nearly. Any further apart come from different runs of the job.
const MAX_GAP: Duration = Duration::from_secs(30);
const MAX_COMMON_STEPS: usize = 100_000;
const MISSING: &str =
    "its process handed in no trace; see its log, which says if it skipped the window or kept the file";

/// What the processes of one session agree on.
#[derive(Clone, Debug, PartialEq)]
pub struct Purpose {
    pub job: JobRef,
    pub label: String,
    pub logdir: String,
    pub backend: Backend,
}

pub struct Gathering {
    pub purpose: Purpose,
    pub session: String,
    /// Fixed when the first trace is to be shifted to it.
    pub origin: Option<RefInstant>,
    /// Set when its manifest is made. Nothing is added after that.
    pub is_closed: bool,
    id: String,
    caller: String,
    created: RefInstant,
    span: (RefInstant, RefInstant),
    places: BTreeMap<u32, Place>,
    joined: usize,
    settled: usize,
}

struct Place {
    expected: ExpectedTarget,
    window: Option<Window>,
    result: Option<(TargetResult, Runs)>,
}

impl Gathering {
    pub fn new(
        purpose: Purpose,
        first: &Member,
        window: Window,
        targets: Vec<ExpectedTarget>,
        now: RefInstant,
    ) -> Self {
        let id = format!("{:08x}", rand::random::<u32>());
        let place =
            |expected: ExpectedTarget| (expected.rank, Place { expected, window: None, result: None });
        Self {
            session: format!(
                "{}_{}_{id}",
                window.start.timestamp().strftime("%Y_%m_%d_%H_%M_%S"),
                purpose.label
            ),
            purpose,
            origin: None,
            is_closed: false,
            id,
            caller: first.caller(),
            created: now,
            span: (window.start, window.end()),
            places: targets.into_iter().map(place).collect(),
            joined: 0,
            settled: 0,
        }
    }

    /// A process that asks again for the same trace gets the same place; with another trace it does not.
    pub fn has_place_for(&self, purpose: &Purpose, rank: u32, window: Window) -> bool {
        let is_near = window.start.since(self.span.1).max(self.span.0.since(window.end())) <= MAX_GAP;
        let is_free = |place: &Place| match place.window {
            Some(known) => known.duration == window.duration,
            None => !self.is_closed,
        };
        self.purpose == *purpose && is_near && self.places.get(&rank).is_some_and(is_free)
    }

    pub fn join(&mut self, member: &Member, window: Window) {
        let Some(place) = self.places.get_mut(&member.rank).filter(|place| place.window.is_none()) else {
            return;
        };
        (place.window, place.expected.addresses) = (Some(window), vec![member.address.clone()]);
        self.span = (self.span.0.min(window.start), self.span.1.max(window.end()));
        self.joined += 1;
    }

    pub fn fix_origin(&mut self) {
        self.origin.get_or_insert(self.span.0);
    }

    /// The name of a joined process's trace.
    pub fn name_of(&self, rank: u32) -> Option<String> {
        self.places.get(&rank).filter(|place| place.window.is_some()).map(|place| place.expected.name.clone())
    }

    pub fn has_settled(&self, rank: u32) -> bool {
        self.places.get(&rank).is_some_and(|place| place.result.is_some())
    }

    pub fn settle(&mut self, rank: u32, result: TargetResult, whole_steps: Runs) {
        if let Some(place) = self.places.get_mut(&rank).filter(|place| place.result.is_none()) {
            place.result = Some((result, whole_steps));
            self.settled += 1;
        }
    }

    pub fn have_all_joined(&self) -> bool {
        self.joined == self.places.len()
    }

    pub fn have_all_settled(&self) -> bool {
        self.settled == self.places.len()
    }

    /// `None` if no trace was stored: XProf must not see an empty session.
    pub fn manifest(&self) -> Option<Manifest> {
        let results = || self.places.values().filter_map(|place| place.result.as_ref());
        let captured = || results().filter(|(result, _)| result.outcome == Outcome::Captured);
        let (count, expected) = (captured().count(), self.places.len());
        let is_whole = count == expected;
        let origin = self.origin.unwrap_or(self.span.0);
        let (start_skew_us, start_skew_uncertainty_us) =
            start_skew(captured().map(|(result, _)| result.clone())).unzip();
        let common_steps = steps::common(captured().map(|(_, whole_steps)| whole_steps));
        (count > 0).then(|| Manifest {
            format: Manifest::FORMAT,
            id: self.id.clone(),
            session: self.session.clone(),
            state: if is_whole { State::Succeeded } else { State::Partial },
            reason: (!is_whole).then_some(Reason::Partial),
            message: (!is_whole).then(|| format!("{count} of {expected} targets captured")),
            job: self.purpose.job.to_string(),
            backend: self.purpose.backend,
            requested_by: self.caller.clone(),
            trigger: Some(format!("the job's Profiler: {}", self.purpose.label)),
            created: self.created.rfc3339(),
            window: Some(ManifestWindow {
                start: origin.rfc3339(),
                duration_ms: millis(self.span.1.since(origin)),
            }),
            attempts: 1,
            start_skew_us,
            start_skew_uncertainty_us,
            common_steps: common_steps.into_iter().flatten().take(MAX_COMMON_STEPS).collect(),
            targets: self.places.values().map(Place::result).collect(),
            ..Manifest::default()
        })
    }
}

impl Place {
    fn result(&self) -> TargetResult {
        let ExpectedTarget { name, rank, slice, addresses, .. } = self.expected.clone();
        let result = match (&self.result, self.window) {
            (Some((result, _)), _) => result.clone(),
            (None, Some(_)) => TargetResult::failure(
                Outcome::Undelivered,
                "recorded, but not stored in time; its process's log names the file",
            ),
            (None, None) => TargetResult::failure(Outcome::Missing, MISSING),
        };
        let address = addresses.first().map(ToString::to_string).unwrap_or_default();
        TargetResult { name, address, rank, slice, ..result }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(rank: u32) -> Member {
        Member { job: JobRef::Named("train".into()), rank, address: "127.0.0.1:9012".parse().unwrap() }
    }

    fn window(start_secs: u64, duration_ms: u64) -> Window {
        Window {
            start: RefInstant::default() + Duration::from_secs(start_secs),
            duration: Duration::from_millis(duration_ms),
        }
    }

    /// Three ranks, of which the first has joined.
    fn gathering() -> Gathering {
        let purpose = Purpose {
            job: member(0).job,
            label: "step5".into(),
            logdir: "/logs".into(),
            backend: Backend::Xla,
        };
        let targets = (0..3)
            .map(|rank| ExpectedTarget { name: format!("w{rank}"), rank, ..ExpectedTarget::default() })
            .collect();
        let mut gathering =
            Gathering::new(purpose, &member(0), window(100, 900), targets, RefInstant::default());
        gathering.join(&member(0), window(100, 900));
        gathering
    }

    #[test]
    fn two_runs_of_a_job_never_share_a_session() {
        let gathering = gathering();
        let fits = |rank, window| gathering.has_place_for(&gathering.purpose, rank, window);
        assert!(fits(1, window(101, 800)) && fits(0, window(100, 900)));
        assert!(!fits(1, window(200, 800)) && !fits(1, window(10, 800)) && !fits(0, window(110, 901)));
    }

    #[test]
    fn every_expected_process_has_an_outcome_and_no_trace_means_no_manifest() {
        let mut gathering = gathering();
        gathering.join(&member(1), window(100, 800));
        assert_eq!(gathering.manifest(), None);

        gathering.settle(
            0,
            TargetResult { outcome: Outcome::Captured, ..TargetResult::default() },
            vec![5..=6],
        );
        let manifest = gathering.manifest().unwrap();
        let outcomes: Vec<_> = manifest.targets.iter().map(|target| target.outcome).collect();
        assert_eq!(outcomes, [Outcome::Captured, Outcome::Undelivered, Outcome::Missing]);
        assert_eq!((manifest.state, manifest.common_steps), (State::Partial, vec![5, 6]));
    }
}
