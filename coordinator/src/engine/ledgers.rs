//! The thin shell around the jobs' ledgers: it feeds in reports, takes captures, saves, and passes on the news.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sliceprof_core::capture::{Kind, Phase, Record};
use sliceprof_core::ledger::{
    Incident, JobState, JobStatus, Ledger, News, Report, SlowStepRule, Slowdown, unasked_tracer,
};
use sliceprof_core::spec::{Backend, JobRef, Length};
use sliceprof_core::{ApiError, RefInstant, Spec};
use tokio::time::sleep;

use super::jobs::{KEYS, Watched};
use super::{Engine, NewCapture};
use crate::metrics::Ledgers;
use crate::now;
use crate::oncall::{Glance, OnCall};
use crate::store::{Change, put};

const TICK: Duration = Duration::from_millis(250);
const MAX_JOBS: usize = 1000;

impl Ledgers for Engine {
    fn glances(&self) -> Vec<Glance> {
        self.each_ledger(|job, ledger| Some(Glance::of(job, ledger, now())))
    }

    fn on_call(&self) -> &OnCall {
        &self.policy.on_call
    }
}

impl Engine {
    /// The agent's right to speak of the job has been checked. Gives the job's step, if this report says it.
    pub(crate) fn take_report(
        self: &Arc<Self>,
        job: &JobRef,
        agent: &str,
        host: &str,
        report: Report,
    ) -> Option<i64> {
        let platform = report.platform.clone();
        let reported = self.with_ledger(job, |ledger| ledger.report(now(), agent, host, report))?;
        if !platform.is_empty() {
            self.jobs.0.lock().entry(job.clone()).and_modify(|job| job.is_pathways = platform == "pathways");
        }
        if let Some(slowdown) = reported.slowdown {
            let (engine, job) = (self.clone(), job.clone());
            tokio::spawn(async move { engine.capture_slowdown(&job, &platform, slowdown).await });
        }
        reported.step
    }

    /// Takes the steps that a job reports itself. Gives a line for its log.
    pub(crate) async fn take_steps(
        self: &Arc<Self>,
        job: &JobRef,
        platform: &str,
        steps: &[(i64, Option<Duration>)],
        rule: Option<SlowStepRule>,
    ) -> Option<String> {
        let slowdown = self.with_ledger(job, |ledger| ledger.steps_reported(now(), steps, rule))??;
        self.capture_slowdown(job, platform, slowdown).await
    }

    pub(crate) fn job_status(&self, job: &JobRef, since: RefInstant) -> Result<JobStatus, ApiError> {
        let status = self.read_ledger(job, |ledger| ledger.status(now(), since, self.policy.stall_after));
        let is_settled = |status: &JobStatus| {
            status.state != JobState::Gone || status.attempts.last().is_some_and(|last| last.ended.is_some())
        };
        match status {
            Some(status) if is_settled(&status) || !self.registry.is_warming_up() => Ok(status),
            _ if self.registry.is_warming_up() => {
                Err(ApiError::unavailable("the coordinator has just started; try again"))
            }
            _ => Err(ApiError::not_found(format!(
                "no process of job {job} has reported; start it with `sliceprof run --job {job} -- COMMAND`, or see `sliceprof jobs`"
            ))),
        }
    }

    /// `None` if the job has had as many captures as its rule allows.
    async fn capture_slowdown(
        self: &Arc<Self>,
        job: &JobRef,
        platform: &str,
        slowdown: Slowdown,
    ) -> Option<String> {
        let Slowdown { began, why, window, rule } = slowdown;
        // From the stored captures, so that no restart of the job or the coordinator refills the budget.
        let earlier =
            self.records(|record| record.request.spec.job == *job && record.request.kind == Kind::Triggered);
        if !rule.allows_capture(now(), &Vec::from_iter(earlier.iter().map(|record| record.request.created))) {
            return None;
        }
        let length = Length::Duration(window.min(self.policy.limits.max_window));
        let spec = Spec { length, tracer: unasked_tracer(platform), ..Spec::new(job.clone()) };
        let new = NewCapture { caller: job.as_caller(), request_id: None, trigger: Some(why.clone()), spec };
        let note = match self.trigger(new).await {
            Ok(id) => {
                self.with_ledger(job, |ledger| ledger.slowdown_captured(began, &id, None));
                let (engine, job, note) = (self.clone(), job.clone(), format!("{why}; taking capture {id}"));
                tokio::spawn(async move {
                    let diagnosis =
                        engine.record_with_finding(&id).await.ok().and_then(|record| record.diagnosis);
                    engine.with_ledger(&job, |ledger| ledger.slowdown_captured(began, &id, diagnosis));
                });
                note
            }
            Err(error) => format!("{why}; cannot capture: {error}"),
        };
        tracing::info!(%job, "{note}");
        Some(note)
    }

    /// Takes the job's stacks unasked, and gives the capture once it has its finding. Boxed, since a driver calls it too.
    pub(super) fn take_stacks<'a>(
        self: &'a Arc<Self>,
        job: &JobRef,
        request_id: Option<String>,
        why: String,
    ) -> BoxFuture<'a, Result<Record, ApiError>> {
        let spec = Spec { backend: Backend::Stacks, ..Spec::new(job.clone()) };
        let new = NewCapture { caller: job.as_caller(), request_id, trigger: Some(why), spec };
        Box::pin(async { self.record_with_finding(&self.enqueue(new).await?).await })
    }

    /// The finding comes before the manifest, and before any stacks are stored: those may wait long for the logdir.
    async fn record_with_finding(&self, id: &str) -> Result<Record, ApiError> {
        let is_known = |record: &Record| record.finding.is_some() || record.phase >= Phase::Finalizing;
        let _ = self.watch(id)?.wait_for(is_known).await;
        self.record(id)
    }

    pub(crate) fn read_ledger<T>(&self, job: &JobRef, read: impl FnOnce(&Ledger) -> T) -> Option<T> {
        self.jobs.0.lock().get(job).map(|job| read(&job.ledger))
    }

    pub(crate) fn each_ledger<T>(&self, mut read: impl FnMut(&JobRef, &Ledger) -> Option<T>) -> Vec<T> {
        self.jobs.0.lock().iter().filter_map(|(job, watched)| read(job, &watched.ledger)).collect()
    }

    /// `None` if there is no room for another job.
    pub(super) fn with_ledger<T>(&self, job: &JobRef, work: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        let mut jobs = self.jobs.0.lock();
        match jobs.get_mut(job) {
            Some(known) => Some(work(&mut known.ledger)),
            None => (jobs.len() <= MAX_JOBS).then(|| work(&mut jobs.entry(job.clone()).or_default().ledger)),
        }
    }

    /// So that the job's log can say why it is not watched.
    pub(crate) fn check_room_for(&self, job: &JobRef) -> Result<(), ApiError> {
        let jobs = self.jobs.0.lock();
        match jobs.len() <= MAX_JOBS || jobs.contains_key(job) {
            true => Ok(()),
            false => {
                Err(ApiError::unavailable(format!("the coordinator watches {MAX_JOBS} running jobs already")))
            }
        }
    }

    pub(super) async fn keep_ledgers_forever(self: &Arc<Self>) {
        self.metrics.jobs.follow(Some(Arc::<Self>::downgrade(self)));
        // The term's end drops this future.
        let _gauges = scopeguard::guard((), |()| self.metrics.jobs.follow(None));
        loop {
            sleep(TICK).await;
            let mut news = Vec::new();
            for change in self.tick_ledgers(&mut news) {
                if let Err(cause) = async { self.store.commit(vec![change?]).await }.await {
                    tracing::warn!("cannot save a job's history: {cause}");
                }
            }
            // Only now, so that a restart does not find an incident again and announce it twice.
            news.into_iter().for_each(|(job, news)| self.announce(&job, news));
        }
    }

    /// Gives what is to be saved, and adds to `news`.
    fn tick_ledgers(self: &Arc<Self>, news: &mut Vec<(JobRef, News)>) -> Vec<Result<Change, ApiError>> {
        let (mut jobs, now, mut changes) = (self.jobs.0.lock(), now(), Vec::new());
        for (job, Watched { ledger, saved, rows, .. }) in jobs.iter_mut() {
            if let Some(why) = ledger.tick(now, self.policy.stall_after) {
                tokio::spawn(self.clone().examine(job.clone(), why));
            }
            let is_urgent = ledger.take_urgency();
            let fresh = ledger.take_news();
            rows.keep(&self.policy.roots, job, ledger, &fresh, now);
            news.extend(fresh.into_iter().map(|news| (job.clone(), news)));
            let log = ledger.log();
            if is_urgent || log.last_heard > *saved && now.since(*saved) >= log.save_interval() {
                *saved = now;
                changes.push(put(format!("{KEYS}{job}"), log));
            }
        }
        // At the limit, the job that has been gone longest makes room for the next.
        let gone = jobs.iter().filter(|(_, job)| job.ledger.state(now) == JobState::Gone);
        let oldest = gone.min_by_key(|(_, job)| job.ledger.log().last_heard);
        let is_due = |(_, job): &(_, &Watched)| {
            jobs.len() > MAX_JOBS || job.ledger.log().has_expired(now, self.policy.retention)
        };
        if let Some(job) = oldest.filter(is_due).map(|(job, _)| job.clone()) {
            jobs.remove(&job);
            self.metrics.jobs.forget(&job);
            changes.push(Ok(Change::Delete(format!("{KEYS}{job}"))));
        }
        changes
    }

    async fn examine(self: Arc<Self>, job: JobRef, why: String) {
        let (id, diagnosis) = match self.take_stacks(&job, None, why).await {
            Ok(record) => {
                let failure =
                    record.view(&[]).manifest.message.unwrap_or_else(|| "they could not be read".into());
                (Some(record.request.id), record.diagnosis.ok_or(failure))
            }
            Err(error) => (None, Err(error.message)),
        };
        self.with_ledger(&job, |ledger| ledger.examined(now(), id, diagnosis));
    }

    /// An agent may have reported to another job, before it knew that the name was taken.
    pub(crate) fn note_job_of(&self, agent: &str, job: &JobRef) {
        let mut jobs = self.jobs.0.lock();
        jobs.iter_mut().filter(|(other, _)| *other != job).for_each(|(_, other)| other.ledger.disown(agent));
    }

    /// The backend that a request with none of its own should get.
    pub(super) fn default_backend(&self, job: &JobRef) -> Backend {
        if self.jobs.0.lock().get(job).is_some_and(|job| job.is_pathways) {
            Backend::Pathways
        } else {
            Backend::default()
        }
    }

    /// Saves every ledger as it stands, for a coordinator that is about to end.
    pub async fn save_jobs(&self) {
        let logs = Vec::from_iter(
            self.jobs.0.lock().iter().map(|(job, it)| put(format!("{KEYS}{job}"), it.ledger.log())),
        );
        for change in logs.into_iter().flatten() {
            let _ = self.store.commit(vec![change]).await;
        }
        self.notes.save(&*self.store, RefInstant(i64::MAX)).await;
    }

    /// What happens to any job from now on, once it is saved.
    pub fn news(&self) -> tokio::sync::broadcast::Receiver<(JobRef, News)> {
        self.news.subscribe()
    }

    fn announce(&self, job: &JobRef, news: News) {
        let _ = self.news.send((job.clone(), news.clone()));
        let News::Began(incident) = news else { return };
        let Incident { kind, ranks, cause, capture_id, .. } = &incident;
        tracing::info!(%job, %kind, ?ranks, cause, capture = capture_id, "incident");
        self.metrics.jobs.count_incident(job, *kind);
        if let (JobRef::Workload(workload), Some(workloads)) = (job.clone(), self.workloads.clone()) {
            tokio::spawn(async move { workloads.publish_incident(&workload, &incident).await });
        }
    }
}
