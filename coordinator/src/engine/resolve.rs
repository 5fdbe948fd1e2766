//! From a job's name to the frozen list of its targets.

use std::time::Duration;

use sliceprof_core::capture::{CaptureError, ExpectedTarget, Request};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;
use sliceprof_core::{ApiError, Reason, Spec, unique_host_names};
use tokio::time::{Instant, sleep};

use super::Engine;
use super::claims::{Obstacle, Ticket};
use crate::now;

/// How long a capture queues behind others that have its profilers.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(900);
/// How long it queues behind its tenant's other captures.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const POLL: Duration = Duration::from_millis(100);
const WORKLOAD_POLL: Duration = Duration::from_secs(1);

impl Engine {
    /// Waits as the request allows for the job to be whole and its profilers free, then claims them.
    pub(super) async fn resolve(
        &self,
        request: &Request,
        waiting: impl Fn(String),
    ) -> Result<Vec<ExpectedTarget>, CaptureError> {
        let is_new = !request.dry_run && self.record(&request.id).is_ok_and(|record| record.round == 0);
        let ticket = is_new.then(|| self.claims.enqueue(request));
        let writable = async {
            self.policy.roots.open(&request.logdir)?.check_writable().await.map_err(|e| e.to_string())
        };
        writable.await.map_err(|cause| {
            let message = format!("the coordinator {cause}; grant it write access, or choose another logdir");
            CaptureError::new(Reason::LogdirUnwritable, message)
        })?;

        let patience = request.spec.wait_for_job.unwrap_or_default();
        // Time spent at the tenant's limit does not count against the wait for the profilers.
        let mut queue_timeout = patience + QUEUE_TIMEOUT;
        loop {
            let (waited, began) = (now().since(request.created), Instant::now());
            let obstacle = match self.whole_job(&request.spec, waited < patience).await? {
                Err(absence) => {
                    ticket.iter().for_each(|ticket| ticket.missed_job(began));
                    absence
                }
                // A check does not queue: its agents will say who has their profilers.
                Ok(targets) if request.dry_run => return Ok(targets),
                Ok(targets) => match self.claim(request, ticket.as_ref(), &targets) {
                    Ok(()) => return Ok(targets),
                    Err(Obstacle::Capture(first)) if waited < queue_timeout => {
                        format!("waiting for capture {first} to end")
                    }
                    Err(Obstacle::Capture(first)) => {
                        let message = format!(
                            "capture {first} still has the profilers after {}; stop it",
                            human(waited)
                        );
                        return Err(CaptureError::new(Reason::JobBusy, message));
                    }
                    Err(Obstacle::Limit) if waited < patience + LIMIT_TIMEOUT => {
                        queue_timeout = queue_timeout.max(waited + QUEUE_TIMEOUT);
                        format!("waiting: {}", self.at_limit(&request.spec.tenant(&request.caller)))
                    }
                    Err(Obstacle::Limit) => {
                        let limit = self.at_limit(&request.spec.tenant(&request.caller));
                        return Err(CaptureError::new(
                            Reason::JobBusy,
                            format!("after {}, {limit}", human(waited)),
                        ));
                    }
                },
            };
            waiting(obstacle);
            sleep(poll_interval(&request.spec)).await;
        }
    }

    /// The job's targets, or what of it is absent and may still be waited for.
    async fn whole_job(
        &self,
        spec: &Spec,
        may_wait: bool,
    ) -> Result<Result<Vec<ExpectedTarget>, String>, CaptureError> {
        let targets = match self.targets(spec).await {
            Err(failure) if may_wait && failure.reason != Reason::InvalidSpec => {
                return Ok(Err(failure.message));
            }
            found => found?,
        };
        let absence = |target: &ExpectedTarget| {
            Some(format!("waiting for {}: {}", target.name, target.missing.as_ref()?))
        };
        Ok(targets.iter().find_map(absence).filter(|_| may_wait).map_or(Ok(targets), Err))
    }

    /// A capture with no ticket is between two of its rounds.
    fn claim(
        &self,
        request: &Request,
        ticket: Option<&Ticket>,
        targets: &[ExpectedTarget],
    ) -> Result<(), Obstacle> {
        let Some(ticket) = ticket else {
            return self.claims.take(&request.id, targets.iter()).map_err(Obstacle::Capture);
        };
        let running = self.in_flight(&request.spec.tenant(&request.caller)).filter(|record| record.round > 0);
        ticket.take(
            targets,
            running.map(|record| record.request.id).collect(),
            self.policy.limits.max_in_flight,
        )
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
        let invalid = |refusal: ApiError| CaptureError::new(Reason::InvalidSpec, refusal.message);
        let mut targets = match (&spec.job, &self.workloads) {
            (JobRef::Named(job), _) => {
                let size = self.registry.job(job).ok_or_else(|| unknown_job(job))?.expected;
                self.registry.targets(job, size)
            }
            (JobRef::Workload(workload), Some(workloads)) => {
                workloads.targets(workload, spec, &self.registry).await?
            }
            (job, None) => {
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
