//! From a job's name to the frozen list of its targets.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use sliceprof_core::capture::{CaptureError, ExpectedTarget, Phase, Request};
use sliceprof_core::queue::{Obstacle, Queue, Wait};
use sliceprof_core::spec::{Backend, JobRef};
use sliceprof_core::{ApiError, Outcome, Reason, Spec, unique_host_names};
use tokio::time::sleep;

use super::{Engine, NewCapture};
use crate::now;

const POLL: Duration = Duration::from_millis(100);
const WORKLOAD_POLL: Duration = Duration::from_secs(1);
const PROFILER_POLL: Duration = Duration::from_secs(2);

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
        self: &Arc<Self>,
        request: &Request,
        waiting: impl Fn(String),
    ) -> Result<Vec<ExpectedTarget>, CaptureError> {
        let is_new = request.records() && self.record(&request.id).is_ok_and(|record| record.round == 0);
        let _in_queue = is_new.then(|| InQueue::new(&self.queue, request));
        let writable = async {
            // A stall is examined whether or not its stacks can be stored.
            if request.trigger.is_some() && request.spec.backend == Backend::Stacks {
                return Ok(());
            }
            Ok::<_, ApiError>(self.policy.roots.open(&request.logdir)?.check_writable(&waiting).await?)
        };
        writable.await.map_err(|cause| {
            let message =
                format!("the coordinator {cause}; grant it the rights to write and read there, or choose another logdir");
            CaptureError::new(Reason::LogdirUnwritable, message)
        })?;

        let (mut wait, mut profilers_answer) = (Wait::default(), !is_new);
        loop {
            let began = now();
            let may_wait = began.since(request.created) < request.spec.wait_for_job.unwrap_or_default();
            let (mut job, mut pause) =
                (self.whole_job(&request.spec, may_wait).await?, poll_interval(&request.spec));
            if may_wait && !profilers_answer && matches!(job, Job::Present(_)) {
                match self.silent_profiler(request).await {
                    Ok(None) => profilers_answer = true,
                    Ok(Some(note)) => {
                        (job, pause) = (Job::Absent(note), PROFILER_POLL.max(now().since(began)))
                    }
                    Err(error) => (job, pause) = (Job::Absent(error.message), PROFILER_POLL),
                }
            }
            waiting(match job {
                Job::Absent(note) => {
                    self.queue.lock().missed_job(request, began);
                    profilers_answer = !is_new;
                    note
                }
                // Only what records queues. A check's agents will say who has their profilers.
                Job::Present(targets) if !request.records() => return Ok(targets),
                Job::Present(targets) => match self.claim(request, &targets) {
                    Ok(()) => return Ok(targets),
                    Err(obstacle) => wait.on(obstacle, now(), request, &self.policy.limits)?,
                },
            });
            sleep(pause).await;
        }
    }

    async fn whole_job(&self, spec: &Spec, may_wait: bool) -> Result<Job, CaptureError> {
        let targets = match self.targets(spec).await {
            Err(error) if may_wait && error.reason != Reason::InvalidSpec && !error.is_final => {
                return Ok(Job::Absent(error.message));
            }
            found => found?,
        };
        let absence = |target: &ExpectedTarget| {
            let why = target.missing.as_ref().filter(|_| may_wait && !target.stays_missing)?;
            Some(format!("waiting for {}: {why}", target.name))
        };
        Ok(targets.iter().find_map(absence).map_or(Job::Present(targets), Job::Absent))
    }

    /// A pod runs, and is Ready, long before its profiler listens. Boxed, since the check's own driver resolves too.
    fn silent_profiler<'a>(
        self: &'a Arc<Self>,
        request: &Request,
    ) -> BoxFuture<'a, Result<Option<String>, ApiError>> {
        let spec = Spec { wait_for_job: None, ..request.spec.clone() };
        let check = NewCapture { caller: request.caller.clone(), request_id: None, trigger: None, spec };
        Box::pin(async move {
            // In a task of its own, so that the check is forgotten again even if this capture is cancelled.
            let engine = self.clone();
            let checked = tokio::spawn(async move { engine.check(check).await }).await;
            let targets =
                checked.map_err(|cause| ApiError::unavailable(cause.to_string()))??.manifest.targets;
            let silent = targets.into_iter().find(|target| target.outcome == Outcome::Unreachable);
            Ok(silent
                .map(|target| format!("waiting for {}: {}", target.name, target.message.unwrap_or_default())))
        })
    }

    pub(super) fn claim<'a>(
        &self,
        request: &Request,
        targets: impl IntoIterator<Item = &'a ExpectedTarget>,
    ) -> Result<(), Obstacle> {
        let tenant = request.tenant();
        let running = self.records(|other| {
            other.phase != Phase::Done
                && other.round > 0
                && !other.request.dry_run
                && other.request.tenant() == tenant
        });
        let running = running.into_iter().map(|record| record.request.id).collect();
        self.queue.lock().claim(now(), request, targets, running, self.policy.limits.max_in_flight)
    }

    /// The targets that `spec` chooses, as they are now.
    pub(super) async fn targets(&self, spec: &Spec) -> Result<Vec<ExpectedTarget>, CaptureError> {
        loop {
            let found = self.look_up(spec).await;
            let is_whole = found.as_ref().is_ok_and(|targets| {
                targets.iter().all(|target| target.missing.is_none() || target.stays_missing)
            });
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
            (job @ JobRef::Named(_), _, Some(known)) => self.registry.targets(job, known.expected),
            // The processes of a workload under `sliceprof run` know their ranks and ports better than its pods do.
            (job @ JobRef::Workload(workload), workloads, Some(known))
                if known.connected > 0 && spec.suits_run() =>
            {
                let mut targets = self.registry.targets(job, known.expected);
                // Stacks cannot wait for the API server, and would blame a process that is not one of the ranks.
                if let Some(workloads) = workloads.as_ref().filter(|_| spec.backend.abilities().window) {
                    workloads.account_for_pods(workload, &mut targets).await;
                }
                targets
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
        let targets = spec.hosts.apply(targets).map_err(invalid)?;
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
