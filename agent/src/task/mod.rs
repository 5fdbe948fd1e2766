//! One target in one round: prepare, wait for the window, record, deliver.

mod delivery;
mod snapshot;
mod window;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use sliceprof_core::link::{AssignedTarget, Readiness, Recovery, Stage, Status};
use sliceprof_core::spec::Backend;
use sliceprof_core::steps::StepClock;
use sliceprof_core::{Address, Outcome, TargetResult};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::agent::Agent;
use crate::backend::Locality;
use crate::backend::Prepared;
use crate::clock::ClockMap;
use crate::error::TargetError;
use crate::leases::{Holder, Lease};
use crate::round::Round;
use crate::spool::Key;
use crate::spool::Spooled;

/// The profiler is locked from the moment it has our request, so that goes out as late as is safe.
const ARM_AHEAD: Duration = Duration::from_millis(100);
const ARM_AHEAD_PER_TARGET: Duration = Duration::from_micros(300);
const PREPARE_TURN: Duration = Duration::from_millis(8);
const LEASE_TIMEOUT: Duration = Duration::from_millis(300);

pub struct TargetTask {
    agent: Arc<Agent>,
    round: Arc<Round>,
    key: Key,
    target: AssignedTarget,
    withdrawn: CancellationToken,
    pub delivered: AtomicBool,
    /// Holds stacks for which the agent's spool has no room.
    overflow: OnceLock<TempDir>,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each target, and it is moved once")]
enum Collected {
    Spooled(Spooled),
    /// The profiler stored its files itself.
    Settled(TargetResult),
}

impl TargetTask {
    pub fn new(agent: Arc<Agent>, round: Arc<Round>, key: Key, target: AssignedTarget) -> Self {
        Self {
            agent,
            round,
            key,
            target,
            withdrawn: CancellationToken::new(),
            delivered: AtomicBool::new(false),
            overflow: OnceLock::new(),
        }
    }

    /// The assignment has gone. A window that has begun is ended and spooled, for `fetch`; nothing more is stored.
    pub fn withdraw(&self) {
        self.withdrawn.cancel();
    }

    /// Each stage's future is boxed when it is reached: in direct mode thousands of these wait at once.
    pub async fn run(self: Arc<Self>, first_stage: Stage) {
        let collect = async {
            match Recovery::decide(
                self.round.assignment.backend,
                &first_stage,
                self.agent.spool.holds(&self.key),
            ) {
                Recovery::Prepare if !self.round.assignment.backend.abilities().window => {
                    self.check_snapshot().boxed().await
                }
                Recovery::Prepare => self.prepare_and_record(first_stage).boxed().await,
                Recovery::Snapshot => self.snapshot().boxed().await,
                Recovery::Resume => self.agent.spool.reopen(&self.key).await.map(Collected::Spooled),
                Recovery::ReportCancelled => Ok(Collected::Settled(TargetResult::cancelled())),
                Recovery::ReportLost => Err(TargetError::new(
                    Outcome::Lost,
                    "the agent restarted before it had the whole trace, and a window is never recorded twice; capture again",
                )),
            }
        };
        let collected = tokio::select! {
            collected = collect => collected,
            () = self.round.cancelled() => Ok(Collected::Settled(TargetResult::cancelled())),
        };
        let (status, summary) = match collected {
            Ok(Collected::Spooled(trace)) => {
                match self.withdrawn.run_until_cancelled(self.finish(&trace).boxed()).await {
                    Some(settled) => settled,
                    None if self.delivered.load(Ordering::Relaxed) => return,
                    None => return trace.flush().await,
                }
            }
            Ok(Collected::Settled(result)) => (Status::settled(result), Bytes::new()),
            Err(error) => (Status::settled(error.into()), Bytes::new()),
        };
        if let Some(result) = status.result().filter(|_| !self.withdrawn.is_cancelled()) {
            let Key { capture, target, .. } = &self.key;
            tracing::info!(capture, name = target, outcome = %result.outcome, cause = result.message, "settled");
            let is_spare = result.outcome == Outcome::Captured && self.agent.behavior.frees_spool_at_once;
            if is_spare || result.outcome == Outcome::Cancelled {
                let _ = self.agent.spool.discard(&self.key).await;
            }
        }
        self.post_with(status, summary);
    }

    fn post(&self, status: Status) {
        self.post_with(status, Bytes::new());
    }

    /// If the assignment has gone and come again, another task speaks for the target.
    fn post_with(&self, status: Status, summary: Bytes) {
        if !self.withdrawn.is_cancelled() {
            self.agent.outbox.post(&self.key, status, summary);
        }
    }

    async fn prepare_and_record(&self, stage: Stage) -> Result<Collected, TargetError> {
        let ready = async {
            let (clocks, lease, prepared) = self.get_ready(stage).await?;
            let ahead = ARM_AHEAD
                + prepared.round_trip * 2
                + ARM_AHEAD_PER_TARGET * self.round.assignment.targets.len() as u32;
            Ok((
                clocks,
                lease,
                prepared,
                self.round.reached(|recording| recording.window.start - ahead).await,
            ))
        };
        let ready = async {
            tokio::select! {
                ready = ready => ready,
                cause = self.job_wants_profiler() => Err(displaced(cause)),
            }
        };
        match self.withdrawn.run_until_cancelled(ready.boxed()).await.transpose()? {
            Some((clocks, _lease, prepared, recording)) => {
                self.record(prepared, clocks, recording).boxed().await
            }
            None => Ok(Collected::Settled(TargetResult::cancelled())),
        }
    }

    /// Completes if the target wants its profiler back, and says why. The job comes before a capture.
    async fn job_wants_profiler(&self) -> &'static str {
        let hook = self.target.addresses.iter().find_map(|address| self.agent.hooks.get(address));
        let is_its_own = matches!(self.round.assignment.backend, Backend::Xla | Backend::Kineto);
        match hook.filter(|hook| is_its_own && !hook.has_ended()) {
            Some(hook) => hook.wants_profiler().await,
            None => std::future::pending().await,
        }
    }

    async fn get_ready(&self, stage: Stage) -> Result<(&ClockMap, Option<Lease>, Prepared), TargetError> {
        let spread = if let Stage::Prepare { spread, .. } = stage { spread } else { Duration::ZERO };
        sleep(spread.mul_f64(rand::random())).await;
        let clocks =
            self.round.clocks.get_or_init(|| self.agent.clock.measure(self.round.assignment.size)).await;
        self.agent.spool.check_room(0)?;
        let (address, lease, prepared) = self.find_profiler_in_turn().await?;
        // A check may wait long for a slow host, and must not keep captures from the others meanwhile.
        let lease = Some(lease).filter(|_| !self.round.assignment.dry_run);
        let clock = clocks.offset.then(prepared.clock);
        self.post(Status::Ready(Readiness {
            address,
            clock,
            round_trip: clocks.round_trip + prepared.round_trip,
            may_freeze: prepared.may_freeze,
            backend: prepared.profiler.stands_in(),
            step_clock: prepared.profiler.pace().map(|(step, period)| StepClock {
                step,
                at: clocks.now(),
                period,
            }),
        }));
        Ok((clocks, lease, prepared))
    }

    /// In direct mode one process measures every host's clock, and doing all at once would measure its own backlog.
    /// A host that is far away or silent costs no CPU, so it gives its turn to the next.
    async fn find_profiler_in_turn(&self) -> Result<(Address, Lease, Prepared), TargetError> {
        let turn = self.agent.preparations.acquire().await;
        let mut prepare = self.find_profiler().boxed();
        let early = timeout(PREPARE_TURN, &mut prepare).await;
        drop(turn);
        if let Ok(prepared) = early { prepared } else { prepare.await }
    }

    /// Tries each address in turn. If none will do, a profiler that is busy says more than one that is absent.
    async fn find_profiler(&self) -> Result<(Address, Lease, Prepared), TargetError> {
        let mut errors = Vec::new();
        for address in &self.target.addresses {
            match self.prepare(address).await {
                Ok((lease, prepared)) => return Ok((address.clone(), lease, prepared)),
                Err(error) if error.outcome == Outcome::Unreachable => errors.push(error),
                Err(error) => return Err(error),
            }
        }
        let mut first = errors
            .into_iter()
            .next()
            .unwrap_or_else(|| TargetError::failed("the assignment names no address"));
        if let [_, others @ ..] = &self.target.addresses[..]
            && !others.is_empty()
        {
            let ports: Vec<_> = others.iter().map(|address| address.port.to_string()).collect();
            first.message += &format!(" (also tried: {})", ports.join(", "));
        }
        Err(first)
    }

    async fn prepare(&self, address: &Address) -> Result<(Lease, Prepared), TargetError> {
        let config = &self.agent.config;
        let declared = self.agent.targets.borrow().iter().find(|target| target.address == *address).cloned();
        // Another process may have the port by now.
        if declared.as_ref().is_some_and(|target| target.has_ended) {
            let message =
                format!("the process at {address} has ended; capture again when the job is running");
            return Err(TargetError::new(Outcome::Unreachable, message));
        }
        if self.agent.behavior.locality == Locality::Declared && declared.is_none() {
            return Err(TargetError::failed(format!(
                "agent {} has no target at {address}; add it with --target",
                config.name
            )));
        }
        let holder = match self.round.assignment.dry_run {
            true => Holder::Check,
            false => Holder::Capture(self.key.capture.clone()),
        };
        let lease = self.agent.leases.take(address, holder, LEASE_TIMEOUT).await.map_err(|holder| {
            TargetError::new(
                Outcome::Busy,
                format!("{holder} is using the profiler at {address}; capture again when it ends"),
            )
        })?;
        #[cfg(feature = "rig")]
        if let Some(prepare) = &self.agent.simulated {
            return Ok((lease, prepare()?));
        }
        let hook = self.agent.hooks.get(address);
        Ok((lease, self.agent.backends.prepare(&self.round.assignment, address, hook).await?))
    }
}

fn displaced(cause: &str) -> TargetError {
    TargetError::new(Outcome::Busy, format!("{cause}; capture again when its profiler is free"))
}
