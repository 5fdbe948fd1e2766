//! Keeps the schedules, and starts their captures when they are due.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::capture::Phase;
use sliceprof_core::schedule::{Due, Every, Schedule, ScheduleSpec};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Refusal, RefusalKind};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use crate::access::audit;
use crate::engine::{Engine, Submission, check_request_id, new_id};
use crate::now;
use crate::store::{self, Change};

const KEYS: &str = "schedules/";
const MAX_SCHEDULES: usize = 256;
/// A job whose last report is older than this has stopped reporting.
const STEP_LIFETIME: Duration = Duration::from_secs(600);
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

pub struct Schedules {
    engine: Arc<Engine>,
    /// Always as saved.
    all: Mutex<BTreeMap<String, Schedule>>,
    steps: parking_lot::Mutex<HashMap<JobRef, (i64, Instant)>>,
    changed: Notify,
}

impl Schedules {
    pub async fn open(engine: Arc<Engine>) -> Result<Arc<Self>, Refusal> {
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
    ) -> Result<Schedule, Refusal> {
        let mut all = self.all.lock().await;
        if let Some(earlier) = request_id.as_deref().and_then(|request_id| find(&all, caller, request_id)) {
            let conflict = format!(
                "the request id belongs to schedule {}, which has another spec; use a new id",
                earlier.id
            );
            return if earlier.spec == spec {
                Ok(earlier)
            } else {
                Err(Refusal::new(RefusalKind::Conflict, conflict))
            };
        }
        request_id.as_deref().map_or(Ok(()), check_request_id)?;
        spec.validate()?;
        self.engine.validate(&spec.capture)?;
        self.engine.check_job(&spec.capture).await?;
        let (job, step) = (spec.capture.job.clone(), self.step(&spec.capture.job));
        if matches!(spec.every, Every::Steps(_)) && step.is_none() {
            let message = format!(
                "job {job} reports no steps; report them with the sliceprof Python package, or schedule by time"
            );
            return Err(Refusal::new(RefusalKind::Precondition, message));
        } else if all.len() >= MAX_SCHEDULES {
            return Err(Refusal::new(
                RefusalKind::Limit,
                format!("there are {MAX_SCHEDULES} schedules already; delete one"),
            ));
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

    pub async fn get(&self, id: &str) -> Result<Schedule, Refusal> {
        get(&*self.all.lock().await, id)
    }

    /// In the order of their ids.
    pub async fn list(&self) -> Vec<Schedule> {
        self.all.lock().await.values().cloned().collect()
    }

    /// After a suspension the next run is one whole interval away.
    pub async fn set_suspended(&self, id: &str, suspended: bool) -> Result<Schedule, Refusal> {
        let mut all = self.all.lock().await;
        let mut schedule = Schedule { suspended, ..get(&all, id)? };
        schedule.plan(now(), self.step(&schedule.spec.capture.job));
        self.save(&mut all, &schedule).await.map(|()| schedule)
    }

    /// Its captures, running or ended, are left as they are.
    pub async fn delete(&self, id: &str) -> Result<Schedule, Refusal> {
        let mut all = self.all.lock().await;
        let schedule = get(&all, id)?;
        self.engine.store.commit(vec![Change::Delete(format!("{KEYS}{id}"))]).await?;
        all.remove(id);
        Ok(schedule)
    }

    pub fn step_reported(&self, job: &JobRef, step: i64) {
        self.steps.lock().insert(job.clone(), (step, Instant::now()));
        self.changed.notify_one();
    }

    pub async fn run_forever(&self) {
        loop {
            self.steps.lock().retain(|_, (_, reported)| reported.elapsed() < STEP_LIFETIME);
            let mut wait = LONGEST_SLEEP;
            let ids: Vec<_> = self.all.lock().await.keys().cloned().collect();
            for id in ids {
                match self.tend(&id).await {
                    Ok(Some(Due::At(due))) => wait = wait.min(due.since(now())),
                    Ok(_) => {}
                    Err(refusal) => {
                        tracing::warn!(schedule = id, "{refusal}; trying again");
                        sleep(RETRY).await;
                        wait = Duration::ZERO;
                    }
                }
            }
            let _ = timeout(wait, self.changed.notified()).await;
        }
    }

    /// Runs one schedule if it is due, and says when it next is.
    async fn tend(&self, id: &str) -> Result<Option<Due>, Refusal> {
        let mut all = self.all.lock().await;
        let Some(mut schedule) = all.get(id).cloned() else { return Ok(None) };
        let is_expired =
            |last: &sliceprof_core::schedule::Run| now().since(last.at) > self.engine.policy.retention;
        if schedule.is_finished() && schedule.latest.as_ref().is_some_and(is_expired) {
            drop(all);
            return self.delete(id).await.map(|_| None);
        }

        let step = self.step(&schedule.spec.capture.job);
        schedule.plan(now(), step);
        let is_running =
            |capture: &str| self.engine.record(capture).is_ok_and(|record| record.phase != Phase::Done);
        if let Some(turn) = schedule.turn(now(), step, is_running) {
            let submission = Submission {
                caller: schedule.caller.clone(),
                request_id: Some(turn.request_id.clone()),
                trigger: Some(turn.trigger.clone()),
                spec: schedule.spec.capture.clone(),
            };
            let capture = match turn.skip.clone() {
                Some(why) => Err(why),
                None => match self.engine.create(submission).await {
                    Err(refusal) if refusal.kind == RefusalKind::Unavailable => return Err(refusal),
                    created => created.map_err(|refusal| refusal.message),
                },
            };
            schedule.record(turn, capture);
        }
        self.save(&mut all, &schedule).await.map(|()| schedule.next)
    }

    async fn save(&self, all: &mut BTreeMap<String, Schedule>, schedule: &Schedule) -> Result<(), Refusal> {
        if all.get(&schedule.id) != Some(schedule) {
            self.engine.store.commit(vec![store::put(format!("{KEYS}{}", schedule.id), schedule)?]).await?;
            all.insert(schedule.id.clone(), schedule.clone());
            self.changed.notify_one();
        }
        Ok(())
    }

    fn step(&self, job: &JobRef) -> Option<i64> {
        self.steps.lock().get(job).map(|(step, _)| *step)
    }
}

fn find(all: &BTreeMap<String, Schedule>, caller: &str, request_id: &str) -> Option<Schedule> {
    all.values()
        .find(|schedule| schedule.caller == caller && schedule.request_id.as_deref() == Some(request_id))
        .cloned()
}

fn get(all: &BTreeMap<String, Schedule>, id: &str) -> Result<Schedule, Refusal> {
    let unknown = || {
        Refusal::new(
            RefusalKind::NotFound,
            format!("there is no schedule {id:?}; `sliceprof schedule list` shows them"),
        )
    };
    all.get(id).cloned().ok_or_else(unknown)
}
