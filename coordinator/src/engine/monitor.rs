//! The thin shell around the jobs' monitors: it feeds in reports, takes stacks, saves, and tells of incidents.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sliceprof_core::capture::{Phase, Record};
use sliceprof_core::link::Declared;
use sliceprof_core::ledger::{Diagnosis, Incident, JobMonitor, JobState, JobStatus, Progress};
use sliceprof_core::spec::{Backend, JobRef};
use sliceprof_core::{ApiError, RefInstant, Spec};
use tokio::time::sleep;

use super::jobs::{KEYS, Monitored};
use super::{Engine, NewCapture};
use crate::now;
use crate::store::{Change, put};

const TICK: Duration = Duration::from_millis(250);
const MAX_JOBS: usize = 1000;

impl Engine {
    /// `target` is one that the reporting agent has declared.
    pub(crate) fn report_progress(&self, agent: &str, target: &Declared, progress: Progress) {
        self.monitor(&target.job, |monitor| monitor.report(now(), agent, target, progress));
    }

    pub(crate) fn job_status(&self, job: &JobRef, since: RefInstant) -> Result<JobStatus, ApiError> {
        let status = self.monitors.0.lock().get(job).map(|job| job.monitor.status(now(), since));
        match status {
            Some(status) if status.state != JobState::Gone || !self.registry.is_warming_up() => Ok(status),
            _ if self.registry.is_warming_up() => {
                Err(ApiError::unavailable("the coordinator has just started; try again"))
            }
            _ => Err(ApiError::not_found(format!(
                "no process of job {job} has reported; start it with `sliceprof run --job {job} -- COMMAND`, or see `sliceprof jobs`"
            ))),
        }
    }

    /// Takes a capture for the slow-step trigger, and keeps the slowdown on record.
    pub(crate) async fn capture_slowdown(self: &Arc<Self>, new: NewCapture) -> Result<String, ApiError> {
        let (job, why) = (new.spec.job.clone(), new.trigger.clone().unwrap_or_default());
        let created = self.trigger(new).await;
        self.monitor(&job, |monitor| monitor.slowdown_began(now(), created.clone().ok(), why));
        let (engine, id) = (self.clone(), created.clone()?);
        tokio::spawn(async move {
            if let Ok(Record { diagnosis: Some(diagnosis), .. }) = engine.ended_record(&id).await {
                engine.monitor(&job, |monitor| monitor.diagnosed(&id, diagnosis));
                engine.monitors.0.lock().entry(job).and_modify(|job| job.is_urgent = true);
            }
        });
        created
    }

    pub(crate) fn slowdown_continues(&self, job: &JobRef) {
        self.monitor(job, |monitor| monitor.slowdown_continues(now()));
    }

    /// Whether the job's processes run under the hook, and so can give their stacks.
    pub(super) fn is_monitored(&self, job: &JobRef) -> bool {
        self.monitors.0.lock().get(job).is_some_and(|job| job.monitor.state(now()) != JobState::Gone)
    }

    /// Takes the job's stacks unasked, and gives the capture once it has ended. Boxed, since a driver calls it too.
    pub(super) fn take_stacks<'a>(
        self: &'a Arc<Self>,
        job: &JobRef,
        request_id: Option<String>,
        why: String,
    ) -> BoxFuture<'a, Result<Record, ApiError>> {
        let spec = Spec { backend: Backend::Stacks, ..Spec::new(job.clone()) };
        let new = NewCapture { caller: job.as_caller(), request_id, trigger: Some(why), spec };
        Box::pin(async { self.ended_record(&self.enqueue(new).await?).await })
    }

    /// A capture has its finding before its manifest, which may wait long for the logdir.
    async fn ended_record(&self, id: &str) -> Result<Record, ApiError> {
        let _ = self.watch(id)?.wait_for(|record| record.phase >= Phase::Finalizing).await;
        self.record(id)
    }

    fn monitor(&self, job: &JobRef, work: impl FnOnce(&mut JobMonitor)) {
        let mut jobs = self.monitors.0.lock();
        if let Some(known) = jobs.get_mut(job) {
            work(&mut known.monitor);
        } else if jobs.len() <= MAX_JOBS {
            work(&mut jobs.entry(job.clone()).or_default().monitor);
        }
    }

    pub(super) async fn monitor_forever(self: &Arc<Self>) {
        // The term's end drops this future.
        let _gauges = scopeguard::guard((), |()| self.metrics.forget_jobs());
        loop {
            sleep(TICK).await;
            let mut news = Vec::new();
            for change in self.tick_monitors(&mut news) {
                if let Err(cause) = async { self.store.commit(vec![change?]).await }.await {
                    tracing::warn!("cannot save a job's history: {cause}");
                }
            }
            // Only now, so that a restart does not find an incident again and announce it twice.
            news.into_iter().for_each(|(job, incident)| self.announce_incident(&job, incident));
        }
    }

    /// Gives what is to be saved, and adds the new incidents to `news`.
    fn tick_monitors(self: &Arc<Self>, news: &mut Vec<(JobRef, Incident)>) -> Vec<Result<Change, ApiError>> {
        let (mut jobs, now, mut changes) = (self.monitors.0.lock(), now(), Vec::new());
        for (job, Monitored { monitor, saved, is_urgent }) in jobs.iter_mut() {
            if let Some(why) = monitor.tick(now, self.policy.stall_after) {
                tokio::spawn(self.clone().examine(job.clone(), why));
            }
            for incident in monitor.take_news() {
                *is_urgent = true;
                news.push((job.clone(), incident));
            }
            self.metrics.set_job(job, monitor.state(now), monitor.pace(now));
            let log = monitor.log();
            if std::mem::take(is_urgent)
                || log.last_heard > *saved && now.since(*saved) >= log.save_interval()
            {
                *saved = now;
                changes.push(put(format!("{KEYS}{job}"), log));
            }
        }
        // At the limit, the job that has been gone longest makes room for the next.
        let gone = jobs.iter().filter(|(_, job)| job.monitor.state(now) == JobState::Gone);
        let oldest = gone.min_by_key(|(_, job)| job.monitor.log().last_heard);
        let is_due = |(_, job): &(_, &Monitored)| jobs.len() > MAX_JOBS || job.monitor.log().has_expired(now);
        if let Some(job) = oldest.filter(is_due).map(|(job, _)| job.clone()) {
            jobs.remove(&job);
            self.metrics.forget_job(&job);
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
        let unexplained = |cause| Diagnosis::new(true, &[], &format!("unknown, for want of stacks: {cause}"));
        self.monitor(&job, |monitor| monitor.examined(now(), id, diagnosis.unwrap_or_else(unexplained)));
    }

    fn announce_incident(&self, job: &JobRef, incident: Incident) {
        let Incident { kind, ranks, cause, capture_id, .. } = &incident;
        tracing::info!(%job, %kind, ?ranks, cause, capture = capture_id, "incident");
        self.metrics.count_incident(job, *kind);
        if let (JobRef::Workload(workload), Some(workloads)) = (job.clone(), self.workloads.clone()) {
            tokio::spawn(async move { workloads.publish_incident(&workload, &incident).await });
        }
    }
}
