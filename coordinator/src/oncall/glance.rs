//! A job in a few figures, whatever its size: a row of the dashboard, of `sliceprof jobs` or of the metrics.

use std::time::Duration;

use sliceprof_core::RefInstant;
use sliceprof_core::ledger::{Attempt, Incident, JobState, Ledger, Seconds};
use sliceprof_core::spec::JobRef;

pub struct Glance {
    pub job: JobRef,
    pub state: JobState,
    pub attempt: Option<Attempt>,
    pub step: Option<i64>,
    pub pace: Option<Duration>,
    pub seconds: Seconds,
    pub heard: RefInstant,
    pub open: Vec<Incident>,
    /// The latest hang or crash.
    pub failure: Option<Incident>,
}

impl Glance {
    pub fn of(job: &JobRef, ledger: &Ledger, now: RefInstant) -> Self {
        let (state, attempt, incidents) = (ledger.state(now), ledger.attempts().last(), ledger.incidents());
        let (step, pace) = ledger.pace(now).unzip();

        Self {
            job: job.clone(),
            state,
            attempt: attempt.cloned(),
            step: step.or(attempt.and_then(|attempt| attempt.last_step)),
            pace,
            seconds: ledger.goodput(),
            heard: ledger.log().last_heard,
            open: incidents.iter().filter(|one| one.is_ongoing && state != JobState::Gone).cloned().collect(),
            failure: incidents.iter().rfind(|one| one.is_failure()).cloned(),
        }
    }

    pub fn goodput(&self) -> Option<f64> {
        (self.seconds.total() > 0.0).then(|| self.seconds.share())
    }
}
