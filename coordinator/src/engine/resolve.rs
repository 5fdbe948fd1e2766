//! From a job's name to the frozen list of its targets.

use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::{CaptureError, ExpectedTarget, Phase, Request};
use sliceprof_core::queue::{Obstacle, Queue, Wait};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, Reason, Spec, unique_host_names};
use tokio::time::sleep;

use super::Engine;
use crate::now;

const POLL: Duration = Duration::from_millis(100);
const WORKLOAD_POLL: Duration = Duration::from_secs(1);

enum Job {
    Present(Vec<ExpectedTarget>),
    /// What of it is absent, and may still be waited for.
    Absent(String),
}

/// A capture's place in the queue, which it gives up when this is dropped.
struct InQueue<'a>(&'a Mutex<Queue>, &'a Request);

impl<'a> InQueue<'a> {
    fn new(queue: &'a Mutex<Queue>, request: &'a Request) -> Self {
        queue.lock().enqueue(request);
        Self(queue, request)
    }
}

impl Drop for InQueue<'_> {
    fn drop(&mut self) {
        self.0.lock().dequeue(self.1);
    }
}

impl Engine {
    /// Waits as the request allows for the job to be whole and its profilers free, then claims them.
    pub(super) async fn resolve(
        &self,
        request: &Request,
        waiting: impl Fn(String),
    ) -> Result<Vec<ExpectedTarget>, CaptureError> {
        let is_new = request.records() && self.record(&request.id).is_ok_and(|record| record.round == 0);
        let _in_queue = is_new.then(|| InQueue::new(&self.queue, request));
        let writable =
            async { Ok::<_, ApiError>(self.policy.roots.open(&request.logdir)?.check_writable().await?) };
        writable.await.map_err(|cause| {
            let message = format!("the coordinator {cause}; grant it write access, or choose another logdir");
            CaptureError::new(Reason::LogdirUnwritable, message)
        })?;

        let mut wait = Wait::default();
        loop {
            let began = now();
            let may_wait = began.since(request.created) < request.spec.wait_for_job.unwrap_or_default();
            waiting(match self.whole_job(&request.spec, may_wait).await? {
                Job::Absent(note) => {
                    self.queue.lock().missed_job(request, began);
                    note
                }
                // Only what records queues. A check's agents will say who has their profilers.
                Job::Present(targets) if !request.records() => return Ok(targets),
                Job::Present(targets) => match self.claim(request, &targets) {
                    Ok(()) => return Ok(targets),
                    Err(obstacle) => wait.on(obstacle, now(), request, &self.policy.limits)?,
                },
            });
            sleep(poll_interval(&request.spec)).await;
        }
    }

    async fn whole_job(&self, spec: &Spec, may_wait: bool) -> Result<Job, CaptureError> {
        let targets = match self.targets(spec).await {
            Err(error) if may_wait && error.reason != Reason::InvalidSpec => {
                return Ok(Job::Absent(error.message));
            }
            found => found?,
        };
        let absence = |target: &ExpectedTarget| {
            Some(format!("waiting for {}: {}", target.name, target.missing.as_ref()?))
        };
        Ok(targets.iter().find_map(absence).filter(|_| may_wait).map_or(Job::Present(targets), Job::Absent))
    }

    pub(super) fn claim<'a>(
        &self,
        request: &Request,
        targets: impl IntoIterator<Item = &'a ExpectedTarget>,
    ) -> Result<(), Obstacle> {
        let tenant = request.tenant();
        let running = self.records(|other| {
            other.phase != Phase::Done && other.round > 0 && other.request.tenant() == tenant
        });
        let running = running.into_iter().map(|record| record.request.id).collect();
        self.queue.lock().claim(now(), request, targets, running, self.policy.limits.max_in_flight)
    }

    /// The targets that `spec` chooses, as they are now.
    pub(super) async fn targets(&self, spec: &Spec) -> Result<Vec<ExpectedTarget>, CaptureError> {
        loop {
            let found = self.look_up(spec).await;
            let is_whole =
                found.as_ref().is_ok_and(|targets| targets.iter().all(|target| target.missing.is_none()));
            if is_whole || !self.registry.is_warming_up() {
                return found;
            }
            sleep(poll_interval(spec) / 4).await;
        }
    }

    async fn look_up(&self, spec: &Spec) -> Result<Vec<ExpectedTarget>, CaptureError> {
        let invalid = |error: ApiError| CaptureError::new(Reason::InvalidSpec, error.message);
        let declared = self.registry.job(&spec.job);
        let mut targets = match (&spec.job, &self.workloads, declared) {
            (JobRef::Named(job), _, None) => return Err(unknown_job(job)),
            // The processes of a workload under `sliceprof run` know their ranks and ports better than its pods do.
            (job, _, Some(known)) if known.connected > 0 || matches!(job, JobRef::Named(_)) => {
                self.registry.targets(job, known.expected)
            }
            (JobRef::Workload(workload), Some(workloads), _) => {
                workloads.targets(workload, spec, &self.registry).await?
            }
            (job, ..) => {
                let message =
                    format!("{job} is a Kubernetes workload, but the coordinator runs without --kubernetes");
                return Err(CaptureError::new(Reason::InvalidSpec, message));
            }
        };
        // Before the choice, so that a target has the same name whichever others are chosen.
        unique_host_names(targets.iter_mut().map(|target| &mut target.name));
        let mut targets = spec.hosts.apply(targets).map_err(invalid)?;
        self.policy.limits.check_targets(&spec.job, targets.len()).map_err(invalid)?;
        if let Some(least) =
            spec.min_hosts.map(|least| least.of(targets.len())).filter(|least| *least > targets.len())
        {
            let message = format!(
                "at least {least} hosts must be captured, but only {} are chosen; ask for fewer",
                targets.len()
            );
            return Err(CaptureError::new(Reason::InvalidSpec, message));
        }
        for target in targets.iter_mut().filter(|target| !self.registry.is_connected(&target.agent)) {
            target.missing.get_or_insert_with(|| {
                format!("agent {} is not connected; start it, or check its log", target.agent)
            });
        }
        Ok(targets)
    }
}

fn poll_interval(spec: &Spec) -> Duration {
    if matches!(spec.job, JobRef::Named(_)) { POLL } else { WORKLOAD_POLL }
}

fn unknown_job(job: &str) -> CaptureError {
    let message =
        format!("no agent has declared a job named {job}; `sliceprof jobs` lists those that are known");
    CaptureError::new(Reason::JobNotFound, message)
}
