//! Keeps the schedules, and starts their captures when they are due.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sliceprof_core::capture::Phase;
use sliceprof_core::schedule::{Due, DueRun, Every, RunResult, Schedule, ScheduleSpec};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, ErrorCode};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};

use crate::access::{audit, audit_refusal};
use crate::engine::{Engine, NewCapture, check_request_id, new_id};
use crate::now;
use crate::store::{self, Change};

const KEYS: &str = "schedules/";
/// For each tenant.
const MAX_SCHEDULES: usize = 256;
/// A job whose last report is older than this has stopped reporting.
const STEP_TTL: Duration = Duration::from_secs(600);
const MAX_SLEEP: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum CreateScheduleError {
    #[error("job {0} reports no steps; start it with `sliceprof run`, or schedule by time")]
    NoStepReports(JobRef),
    #[error(transparent)]
    Other(#[from] ApiError),
}

impl From<CreateScheduleError> for ApiError {
    fn from(error: CreateScheduleError) -> Self {
        match error {
            CreateScheduleError::NoStepReports(_) => Self::new(ErrorCode::Precondition, error.to_string()),
            CreateScheduleError::Other(error) => error,
        }
    }
}

pub struct Schedules {
    engine: Arc<Engine>,
    /// Always as saved.
    all: Mutex<BTreeMap<String, Schedule>>,
    steps: parking_lot::Mutex<HashMap<JobRef, Steps>>,
    changed: Notify,
}

struct Steps {
    latest: i64,
    reported: Instant,
    /// Unset until the numbers first go back. Then, how far they have gone back since the schedules were moved.
    rewound: Option<i64>,
}

impl Schedules {
    pub async fn open(engine: Arc<Engine>) -> Result<Arc<Self>, ApiError> {
        let stored = engine.store.list(KEYS).await?;
        let decode = |(key, bytes): &(String, Vec<u8>)| {
            store::decode(key, bytes).map(|schedule: Schedule| (schedule.id.clone(), schedule))
        };
        let all = Mutex::new(stored.iter().map(decode).collect::<Result<_, _>>()?);
        Ok(Arc::new(Self { engine, all, steps: parking_lot::Mutex::default(), changed: Notify::new() }))
    }

    /// For a caller whose right to the job has been checked. The same `request_id` gives the same schedule.
    pub async fn create(
        &self,
        caller: &str,
        request_id: Option<String>,
        spec: ScheduleSpec,
        suspended: bool,
    ) -> Result<Schedule, CreateScheduleError> {
        let repeated = |all: &BTreeMap<String, Schedule>| {
            let earlier = find(all, caller, request_id.as_deref()?)?;
            let message = format!(
                "the request id belongs to schedule {}, which has another spec; use a new id",
                earlier.id
            );
            Some(if earlier.spec == spec { Ok(earlier) } else { Err(ApiError::conflict(message).into()) })
        };
        if let Some(earlier) = repeated(&*self.all.lock().await) {
            return earlier;
        }
        request_id.as_deref().map_or(Ok(()), check_request_id)?;
        spec.validate()?;
        self.engine.validate(&spec.capture).map_err(|error| audit_refusal(caller, error))?;
        // Finding a job may be slow, so the lock is never held meanwhile.
        self.engine.check_job(&spec.capture).await?;
        let mut all = self.all.lock().await;
        if let Some(earlier) = repeated(&all) {
            return earlier;
        }
        let tenant = spec.capture.tenant(caller);
        let (job, step) = (spec.capture.job.clone(), self.step(&spec.capture.job));
        let of_tenant = all.values().filter(|other| other.spec.capture.tenant(&other.caller) == tenant);
        if matches!(spec.every, Every::Steps(_)) && step.is_none() {
            return Err(CreateScheduleError::NoStepReports(job));
        } else if of_tenant.count() >= MAX_SCHEDULES {
            let message = format!("{tenant} has {MAX_SCHEDULES} schedules already; delete one");
            return Err(ApiError::limit(message).into());
        }
        let mut schedule =
            Schedule { suspended, ..Schedule::new(new_id(), caller.into(), request_id, spec, now()) };
        schedule.plan(now(), step);
        self.save(&mut all, &schedule).await?;
        audit(caller, "schedule", &job, &schedule.id);
        Ok(schedule)
    }

    pub async fn find(&self, caller: &str, request_id: &str) -> Option<Schedule> {
        find(&*self.all.lock().await, caller, request_id)
    }

    pub async fn get(&self, id: &str) -> Result<Schedule, ApiError> {
        get(&*self.all.lock().await, id)
    }

    /// In the order of their ids.
    pub async fn list(&self) -> Vec<Schedule> {
        self.all.lock().await.values().cloned().collect()
    }

    /// After a suspension the next run is one whole interval away.
    pub async fn set_suspended(&self, id: &str, suspended: bool) -> Result<Schedule, ApiError> {
        let mut all = self.all.lock().await;
        let mut schedule = Schedule { suspended, ..get(&all, id)? };
        schedule.plan(now(), self.step(&schedule.spec.capture.job));
        self.save(&mut all, &schedule).await.map(|()| schedule)
    }

    /// Its captures, running or ended, are left as they are.
    pub async fn delete(&self, id: &str) -> Result<Schedule, ApiError> {
        let mut all = self.all.lock().await;
        let schedule = get(&all, id)?;
        self.remove(&mut all, id).await.map(|()| schedule)
    }

    pub fn step_reported(&self, job: &JobRef, step: i64) {
        let (mut jobs, reported) = (self.steps.lock(), Instant::now());
        let steps = jobs.entry(job.clone()).or_insert(Steps { latest: step, reported, rewound: None });
        if step < steps.latest {
            // Once, the job has restarted from a checkpoint. Numbers that keep going back restart with each epoch.
            let by = steps.latest.saturating_sub(step).saturating_add(1);
            steps.rewound = Some(steps.rewound.map_or(0, |so_far| so_far.saturating_add(by)));
        }
        (steps.latest, steps.reported) = (step, reported);
        self.changed.notify_one();
    }

    /// Runs are started side by side, so that a job that is slow to find delays no other's.
    pub async fn run_forever(&self) {
        let (mut runs, mut starting) = (FuturesUnordered::new(), HashSet::new());
        loop {
            // A run that is being started may hold the lock, so it must go on meanwhile.
            let (mut started, busy) = (Vec::new(), starting.clone());
            let mut planning = std::pin::pin!(self.plan_all(&busy));
            let (due, wait) = loop {
                tokio::select! {
                    planned = &mut planning => break planned,
                    Some(id) = runs.next() => started.push(id),
                }
            };
            for (schedule, due_run) in due {
                starting.insert(schedule.id.clone());
                runs.push(self.run(schedule, due_run));
            }
            if started.is_empty() {
                tokio::select! {
                    Some(id) = runs.next() => started.push(id),
                    () = self.changed.notified() => {}
                    () = sleep(wait) => {}
                }
            }
            starting.retain(|id| !started.contains(id));
        }
    }

    /// Gives the runs that are due, of all schedules but those `starting` one, and the time until the next is.
    async fn plan_all(&self, starting: &HashSet<String>) -> (Vec<(Schedule, DueRun)>, Duration) {
        let mut all = self.all.lock().await;
        let steps: HashMap<_, _> = {
            let mut jobs = self.steps.lock();
            jobs.retain(|_, steps| steps.reported.elapsed() < STEP_TTL);
            let take = |steps: &mut Steps| (steps.latest, steps.rewound.as_mut().map_or(0, std::mem::take));
            jobs.iter_mut().map(|(job, steps)| (job.clone(), take(steps))).collect()
        };
        let is_running =
            |capture: &str| self.engine.record(capture).is_ok_and(|record| record.phase != Phase::Done);
        let (mut due, mut wait) = (Vec::new(), MAX_SLEEP);
        for mut schedule in Vec::from_iter(all.values().filter(|one| !starting.contains(&one.id)).cloned()) {
            let (step, rewound) = steps.get(&schedule.spec.capture.job).copied().unzip();
            schedule.rewind(rewound.unwrap_or(0));
            schedule.plan(now(), step);
            let last_run = schedule.latest.as_ref().filter(|_| schedule.is_finished());
            let saved = match last_run {
                Some(last) if now().since(last.at) > self.engine.policy.retention => {
                    self.remove(&mut all, &schedule.id).await
                }
                _ => self.save(&mut all, &schedule).await,
            };
            if let Err(error) = saved {
                tracing::warn!(schedule = schedule.id, "{error}; trying again");
                return (due, RETRY);
            }
            match (schedule.due_run(now(), step, is_running), schedule.next) {
                (Some(due_run), _) => due.push((schedule, due_run)),
                (None, Some(Due::At(next))) => wait = wait.min(next.since(now())),
                (None, _) => {}
            }
        }
        (due, wait)
    }

    /// Gives the schedule's id. A run that could not be recorded is still due, and finds its capture again.
    async fn run(&self, schedule: Schedule, due_run: DueRun) -> String {
        let id = schedule.id.clone();
        if let Err(error) = self.start_and_record(schedule, due_run).await {
            tracing::warn!(schedule = id, "{error}; trying again");
            sleep(RETRY).await;
        }
        id
    }

    async fn start_and_record(
        &self,
        Schedule { id, caller, spec, .. }: Schedule,
        due_run: DueRun,
    ) -> Result<(), ApiError> {
        let (request_id, trigger) = (Some(due_run.request_id.clone()), Some(due_run.trigger.clone()));
        let result = match due_run.skip.clone() {
            Some(why) => RunResult::Skipped(why),
            None => {
                match self.engine.create(NewCapture { caller, request_id, trigger, spec: spec.capture }).await
                {
                    Err(error) if error.kind == ErrorCode::Unavailable => return Err(error),
                    Err(error) => RunResult::Skipped(error.message),
                    Ok(id) => RunResult::Started(id),
                }
            }
        };
        // It may have been suspended or deleted meanwhile.
        let mut all = self.all.lock().await;
        let Some(mut schedule) = all.get(&id).cloned() else { return Ok(()) };
        schedule.record(due_run, result);
        schedule.next.take_if(|_| schedule.suspended);
        self.save(&mut all, &schedule).await
    }

    async fn remove(&self, all: &mut BTreeMap<String, Schedule>, id: &str) -> Result<(), ApiError> {
        self.engine.store.commit(vec![Change::Delete(format!("{KEYS}{id}"))]).await?;
        all.remove(id);
        Ok(())
    }

    async fn save(&self, all: &mut BTreeMap<String, Schedule>, schedule: &Schedule) -> Result<(), ApiError> {
        if all.get(&schedule.id) != Some(schedule) {
            self.engine.store.commit(vec![store::put(format!("{KEYS}{}", schedule.id), schedule)?]).await?;
            all.insert(schedule.id.clone(), schedule.clone());
            self.changed.notify_one();
        }
        Ok(())
    }

    fn step(&self, job: &JobRef) -> Option<i64> {
        self.steps.lock().get(job).map(|steps| steps.latest)
    }
}

fn find(all: &BTreeMap<String, Schedule>, caller: &str, request_id: &str) -> Option<Schedule> {
    all.values()
        .find(|schedule| schedule.caller == caller && schedule.request_id.as_deref() == Some(request_id))
        .cloned()
}

fn get(all: &BTreeMap<String, Schedule>, id: &str) -> Result<Schedule, ApiError> {
    let unknown =
        || ApiError::not_found(format!("there is no schedule {id:?}; `sliceprof schedule list` shows them"));
    all.get(id).cloned().ok_or_else(unknown)
}

#[cfg(test)]
mod tests {
    use sliceprof_core::schedule::Run;

    #[test]
    fn a_run_is_stored_as_state_format_1_has_it() {
        for (stored, capture) in [(r#"{"Ok":"id"}"#, Some("id")), (r#"{"Err":"busy"}"#, None)] {
            let json = format!(r#"{{"at":5,"step":null,"capture":{stored}}}"#);
            let run: Run = serde_json::from_str(&json).unwrap();
            assert_eq!((run.capture(), serde_json::to_string(&run).unwrap()), (capture, json));
        }
    }
}
