//! When recurring captures run. Changing these types changes the coordinator's state format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::Length;
use crate::time::{human, nanos};
use crate::{ApiError, RefInstant, Spec};

const DEFAULT_MIN_GAP: Duration = Duration::from_secs(10);
const DEFAULT_HISTORY: u32 = 10;
const MAX_HISTORY: u32 = 100;
const MAX_INTERVAL: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Every {
    Time(Duration),
    Steps(u32),
}

impl Every {
    pub fn from_fields(time: Option<Duration>, steps: Option<u32>) -> Result<Self, ApiError> {
        match (time, steps) {
            (Some(time), None) => Ok(Self::Time(time)),
            (None, Some(steps)) => Ok(Self::Steps(steps)),
            (Some(_), Some(_)) => {
                Err(ApiError::invalid("the schedule has both a time and a step interval; give one"))
            }
            (None, None) => {
                Err(ApiError::invalid("the schedule has neither a time nor a step interval; give one"))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleSpec {
    pub capture: Spec,
    pub every: Every,
    /// How many captures to start. Unset means no end.
    pub count: Option<u32>,
    /// How many started runs, and how many skipped ones, to list. Unset means 10.
    pub history_limit: Option<u32>,
    /// The least time from one run's start to the next. Unset means 10 s.
    pub min_gap: Option<Duration>,
}

impl ScheduleSpec {
    /// The capture's own spec is checked apart from this, as any other is.
    pub fn validate(&self) -> Result<(), ApiError> {
        let gap = self.min_gap.unwrap_or(DEFAULT_MIN_GAP);
        Err(ApiError::invalid(match self.every {
            Every::Time(time) if !(Duration::from_secs(1)..=MAX_INTERVAL).contains(&time) => {
                format!("the interval is {}; give one from 1 s to {}", human(time), human(MAX_INTERVAL))
            }
            Every::Time(time) if time < gap => format!(
                "an interval of {} is under the least gap of {} between runs; lengthen it, or lower the schedule's min gap",
                human(time),
                human(gap)
            ),
            Every::Steps(0) => "the interval is 0 steps; give at least 1".into(),
            _ if self.count == Some(0) => "the count is 0; give at least 1, or none for no end".into(),
            _ if self.history_limit > Some(MAX_HISTORY) => {
                format!("the history limit is over {MAX_HISTORY}; lower it")
            }
            _ if matches!(self.capture.length, Length::OpenEnded(_)) => {
                "nobody would stop a scheduled capture that is open-ended; give a duration or steps".into()
            }
            _ => return Ok(()),
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub id: String,
    pub caller: String,
    pub request_id: Option<String>,
    pub created: RefInstant,
    pub spec: ScheduleSpec,
    pub suspended: bool,
    /// Unset while suspended, once finished, and until the job's step is known.
    pub next: Option<Due>,
    pub started: u32,
    pub skipped: u32,
    /// Oldest first.
    pub runs: Vec<Run>,
    /// The last run that started a capture, whatever the history limit.
    pub latest: Option<Run>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Due {
    At(RefInstant),
    Step(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub at: RefInstant,
    /// The job's step then, for a schedule by steps.
    pub step: Option<i64>,
    #[serde(rename = "capture")]
    pub result: RunResult,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunResult {
    /// The capture's id.
    #[serde(rename = "Ok")]
    Started(String),
    /// The cause, in words.
    #[serde(rename = "Err")]
    Skipped(String),
}

impl Run {
    pub fn capture(&self) -> Option<&str> {
        if let RunResult::Started(id) = &self.result { Some(id) } else { None }
    }
}

/// A run that is due. The caller starts its capture unless `skip` says why not, and then calls [`Schedule::record`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DueRun {
    /// The same until the run is recorded, so that a restart in between starts no second capture.
    pub request_id: String,
    pub trigger: String,
    pub skip: Option<String>,
    at: RefInstant,
    step: Option<i64>,
}

impl Schedule {
    pub fn new(
        id: String,
        caller: String,
        request_id: Option<String>,
        spec: ScheduleSpec,
        now: RefInstant,
    ) -> Self {
        let (started, skipped, runs) = (0, 0, Vec::new());
        Self {
            id,
            caller,
            request_id,
            created: now,
            spec,
            suspended: false,
            next: None,
            started,
            skipped,
            runs,
            latest: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.spec.count.is_some_and(|count| self.started >= count)
    }

    pub fn latest_capture(&self) -> Option<&str> {
        self.latest.as_ref()?.capture()
    }

    /// Keeps the next run one interval away at most: at first, after a suspension, and when the clock or the job's
    /// step has gone back. `step` is the job's latest, if it reports any.
    pub fn plan(&mut self, now: RefInstant, step: Option<i64>) {
        self.next = match (self.spec.every, self.next, step) {
            _ if self.suspended || self.is_finished() => None,
            (Every::Time(interval), Some(Due::At(due)), _) => Some(Due::At(due.min(now + interval))),
            (Every::Time(interval), ..) => Some(Due::At(now + interval)),
            (Every::Steps(interval), Some(Due::Step(due)), Some(step)) => {
                Some(Due::Step(due.min(step.saturating_add(interval.into()))))
            }
            (Every::Steps(interval), _, Some(step)) => Some(Due::Step(step.saturating_add(interval.into()))),
            (Every::Steps(_), next, None) => next,
        };
    }

    /// The job's step numbers have gone back by `steps`, and the next run stays as many steps away as it was.
    pub fn rewind(&mut self, steps: i64) {
        if let Some(Due::Step(due)) = &mut self.next {
            *due = due.saturating_sub(steps);
        }
    }

    pub fn due_run(
        &self,
        now: RefInstant,
        step: Option<i64>,
        is_running: impl Fn(&str) -> bool,
    ) -> Option<DueRun> {
        let (at, step, trigger) = match (self.next?, step, self.spec.every) {
            // The latest multiple of the interval: a timer that fires late must not shorten the next gap.
            (Due::At(due), _, Every::Time(interval)) if now >= due => (
                RefInstant(last_multiple(due.0, now.0, nanos(interval))),
                None,
                format!("schedule {}", self.id),
            ),
            (Due::Step(due), Some(step), _) if step >= due => {
                (now, Some(step), format!("schedule {} at step {step}", self.id))
            }
            _ => return None,
        };
        let gap = self.spec.min_gap.unwrap_or(DEFAULT_MIN_GAP);
        let skip = self.latest.as_ref().and_then(|latest| match latest.capture() {
            Some(capture) if is_running(capture) => Some(format!("capture {capture} was still going")),
            _ => (at >= latest.at && at.since(latest.at) < gap)
                .then(|| format!("the run before was under {} ago", human(gap))),
        });
        let number = u64::from(self.started) + u64::from(self.skipped);
        Some(DueRun { request_id: format!("schedule-{}-{number}", self.id), trigger, skip, at, step })
    }

    /// Intervals that passed unseen are not made up for: runs are never stacked.
    pub fn record(&mut self, due_run: DueRun, result: RunResult) {
        let run = Run { at: due_run.at, step: due_run.step, result };
        if run.capture().is_some() {
            self.started = self.started.saturating_add(1);
            self.latest = Some(run.clone());
        } else {
            self.skipped = self.skipped.saturating_add(1);
        }
        self.next = match (self.spec.every, self.next, run.step) {
            _ if self.is_finished() => None,
            (Every::Time(interval), ..) => Some(Due::At(run.at + interval)),
            (Every::Steps(interval), Some(Due::Step(due)), Some(step)) => {
                Some(Due::Step(last_multiple(due, step, interval.into()).saturating_add(interval.into())))
            }
            _ => None,
        };

        // Each kind has its own limit, so that skips never push the captures out.
        let is_same_kind = |other: &Run| other.capture().is_some() == run.capture().is_some();
        self.runs.push(run.clone());
        if self.runs.iter().filter(|run| is_same_kind(run)).count()
            > self.spec.history_limit.unwrap_or(DEFAULT_HISTORY) as usize
            && let Some(oldest) = self.runs.iter().position(is_same_kind)
        {
            self.runs.remove(oldest);
        }
    }
}

/// The last of `first`, `first + interval`, … that is not after `now`.
fn last_multiple(first: i64, now: i64, interval: i64) -> i64 {
    now - now.saturating_sub(first) % interval.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> RefInstant {
        RefInstant(0) + Duration::from_secs(seconds)
    }

    fn schedule(every: Every, count: Option<u32>) -> Schedule {
        let capture = Spec::new("train".parse().unwrap());
        let spec = ScheduleSpec { capture, every, count, history_limit: Some(2), min_gap: None };
        Schedule::new("s".into(), "me".into(), None, spec, at(0))
    }

    /// Drives it through `(second, step)` pairs, and gives the seconds at which a capture started.
    fn starts(
        schedule: &mut Schedule,
        moments: impl Iterator<Item = (u64, i64)>,
        busy_until: u64,
    ) -> Vec<u64> {
        let mut started = Vec::new();
        for (second, step) in moments {
            schedule.plan(at(second), Some(step));
            if let Some(due_run) = schedule.due_run(at(second), Some(step), |_| second < busy_until) {
                let result = due_run
                    .skip
                    .clone()
                    .map_or(RunResult::Started(due_run.request_id.clone()), RunResult::Skipped);
                started.extend(due_run.skip.is_none().then_some(second));
                schedule.record(due_run, result);
            }
        }
        started
    }

    #[test]
    fn the_first_run_comes_after_one_interval_and_the_count_ends_it() {
        let mut schedule = schedule(Every::Time(Duration::from_secs(10)), Some(3));
        assert_eq!(starts(&mut schedule, (0..99).map(|second| (second, 0)), 0), [10, 20, 30]);
        assert_eq!((schedule.is_finished(), schedule.runs.len()), (true, 2));
    }

    #[test]
    fn runs_are_skipped_and_recorded_never_stacked() {
        let mut schedule = schedule(Every::Time(Duration::from_secs(10)), None);
        let with_an_outage = (0..55).chain(203..215).map(|second| (second, 0));
        assert_eq!(starts(&mut schedule, with_an_outage, 45), [10, 50, 203, 210]);
        assert_eq!(schedule.skipped, 3);
        assert!(matches!(&schedule.runs[0].result, RunResult::Skipped(why) if why.contains("still going")));
    }

    #[test]
    fn a_step_schedule_keeps_its_interval_and_the_least_gap() {
        let mut schedule = schedule(Every::Steps(100), None);
        assert_eq!(starts(&mut schedule, (0..30).map(|second| (second, 7 + 15 * second as i64)), 0), [7, 20]);
        assert_eq!((schedule.skipped, schedule.next), (2, Some(Due::Step(507))));
    }

    #[test]
    fn a_job_that_restarts_from_a_checkpoint_is_counted_from_there() {
        let mut schedule = schedule(Every::Steps(100), None);
        assert_eq!(
            starts(&mut schedule, [(0, 5000), (20, 1000), (40, 1099), (60, 1100)].into_iter(), 0),
            [60]
        );
    }
}
