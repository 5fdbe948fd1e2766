//! One target in one round: prepare, wait for the window, record, deliver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use sliceprof_core::link::{Evidence, Pickup, Readiness, Recording, Stage, Status};
use sliceprof_core::time::human;
use sliceprof_core::{Address, HostInstant, Outcome, TargetResult};
use tokio::time::{Instant, sleep};

use crate::backend::{Prepared, Recorded, Take};
use crate::clock::Timeline;
use crate::leases::{Holder, Lease};
use crate::round::{Key, Round};
use crate::spool::Spooled;
use crate::{Agent, Fault, Placement, deliver, inspect};

/// The profiler is locked from the moment it has our request, so that goes out as late as is safe.
const ARM_AHEAD: Duration = Duration::from_millis(100);
const ARM_AHEAD_PER_TARGET: Duration = Duration::from_micros(300);
const LEASE_PATIENCE: Duration = Duration::from_millis(300);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// A delivery that is about to land is let finish on a cancel, so that the manifest lists its file.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

pub struct Duty {
    agent: Arc<Agent>,
    round: Arc<Round>,
    key: Key,
    addresses: Vec<Address>,
    pub delivered: AtomicBool,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each target, and it is moved once")]
enum Taken {
    Spooled(Spooled),
    /// The profiler stored its files itself.
    Settled(TargetResult),
}

impl Duty {
    pub fn new(agent: Arc<Agent>, round: Arc<Round>, key: Key, addresses: Vec<Address>) -> Self {
        Self { agent, round, key, addresses, delivered: AtomicBool::new(false) }
    }

    pub async fn run(self: Arc<Self>, first_stage: Stage) {
        let take = async {
            match Pickup::decide(&first_stage, self.agent.spool.holds(&self.key)) {
                Pickup::Prepare => self.prepare_and_record(first_stage).await,
                Pickup::Resume => self.agent.spool.reopen(&self.key).await.map(Taken::Spooled),
                Pickup::ReportCancelled => Ok(Taken::Settled(TargetResult::cancelled())),
                Pickup::ReportLost => Err(Fault::new(
                    Outcome::Lost,
                    "the agent restarted before it had the whole trace, and a window is never recorded twice; capture again",
                )),
            }
        };
        let taken = tokio::select! {
            taken = take => taken,
            () = self.round.cancelled() => Ok(Taken::Settled(TargetResult::cancelled())),
        };
        let (status, summary) = match taken {
            Ok(Taken::Spooled(trace)) => self.see_through(trace).await,
            Ok(Taken::Settled(result)) => (Status::settled(result), Bytes::new()),
            Err(fault) => (Status::settled(fault.into()), Bytes::new()),
        };
        if let Some(result) = status.result() {
            let Key { capture, target, .. } = &self.key;
            tracing::info!(capture, name = target, outcome = %result.outcome, cause = result.message, "settled");
            // In direct mode one spool serves every host, and no restart will want it.
            let is_spare =
                result.outcome == Outcome::Captured && self.agent.config.placement == Placement::BuiltIn;
            if is_spare || result.outcome == Outcome::Cancelled {
                self.agent.spool.discard(&self.key);
            }
        }
        self.agent.board.post(&self.key, status, summary);
    }

    fn post(&self, status: Status) {
        self.agent.board.post(&self.key, status, Bytes::new());
    }

    async fn prepare_and_record(&self, stage: Stage) -> Result<Taken, Fault> {
        let spread = if let Stage::Prepare { spread } = stage { spread } else { Duration::ZERO };
        let turn = || sleep(spread.mul_f64(rand::random()));
        let timeline = *(self.round.timeline)
            .get_or_init(|| async {
                if self.agent.config.placement == Placement::BuiltIn {
                    return Timeline::unmeasured();
                }
                turn().await;
                self.agent.clock.measure().await
            })
            .await;
        if self.agent.config.placement == Placement::BuiltIn {
            turn().await;
        }
        self.agent.spool.check_room(0)?;
        let (address, lease, prepared) = self.find_profiler().await?;
        // A check may wait long for a slow host, and must not keep captures from the others meanwhile.
        let _lease = Some(lease).filter(|_| !self.round.order.dry_run);
        let clock = timeline.offset.then(prepared.clock);
        self.post(Status::Ready(Readiness {
            address,
            clock,
            round_trip: timeline.round_trip + prepared.round_trip,
            freeze_risk: prepared.freeze_risk,
        }));

        let ahead = ARM_AHEAD
            + prepared.round_trip * 2
            + ARM_AHEAD_PER_TARGET * self.round.order.targets.len() as u32;
        let recording = self.round.reached(|recording| recording.window.start - ahead).await;
        self.record(prepared, timeline, recording).await
    }

    /// Tries each address in turn. If none will do, a profiler that is busy says more than one that is absent.
    async fn find_profiler(&self) -> Result<(Address, Lease, Prepared), Fault> {
        let mut faults = Vec::new();
        for address in &self.addresses {
            match self.prepare(address).await {
                Ok((lease, prepared)) => return Ok((address.clone(), lease, prepared)),
                Err(fault) if fault.outcome == Outcome::Unreachable => faults.push(fault),
                Err(fault) => return Err(fault),
            }
        }
        let mut first =
            faults.into_iter().next().unwrap_or_else(|| Fault::failed("the order names no address"));
        if let [_, others @ ..] = &self.addresses[..]
            && !others.is_empty()
        {
            let ports: Vec<_> = others.iter().map(|address| address.port.to_string()).collect();
            first.message += &format!(" (also tried: {})", ports.join(", "));
        }
        Err(first)
    }

    async fn prepare(&self, address: &Address) -> Result<(Lease, Prepared), Fault> {
        let config = &self.agent.config;
        if config.placement == Placement::Host
            && !config.targets.iter().any(|target| target.address == *address)
        {
            return Err(Fault::failed(format!(
                "agent {} has no target at {address}; add it with --target",
                config.name
            )));
        }
        let holder = match self.round.order.dry_run {
            true => Holder::Check,
            false => Holder::Capture(self.key.capture.clone()),
        };
        let lease = self.agent.leases.take(address, holder, LEASE_PATIENCE).await.map_err(|holder| {
            Fault::new(
                Outcome::Busy,
                format!("{holder} is using the profiler at {address}; capture again when it ends"),
            )
        })?;
        Ok((lease, self.agent.backends.prepare(&self.round.order, address).await?))
    }

    async fn record(
        &self,
        prepared: Prepared,
        timeline: Timeline,
        recording: Recording,
    ) -> Result<Taken, Fault> {
        let window = recording.window;
        let (starts, ends) = (timeline.instant(window.start), timeline.instant(window.end()));
        let duration = window.duration.min(ends.saturating_duration_since(Instant::now()));
        if duration < Duration::from_millis(1) {
            let message = format!(
                "the order came {} after the window closed; check the host's load and its link, or use a longer window",
                human(ends.elapsed())
            );
            return Err(Fault::new(Outcome::Late, message));
        }
        let start = HostInstant(timeline.wall_time(window.start).0.saturating_add(prepared.clock.nanos));
        let stopped = async {
            if self.round.reached(|recording| recording.window.end()).await.window.end() >= window.end() {
                std::future::pending::<()>().await;
            }
        };
        let received = Arc::new(AtomicU64::new(0));
        let take = Take {
            order: &self.round.order,
            target: &self.key.target,
            start,
            starts,
            duration,
            stopped: stopped.boxed(),
            spool: &self.agent.spool,
            received: received.clone(),
        };
        let hint = prepared.profiler.timeout_hint(&self.round.order);
        let (recorded, warnings) = tokio::select! {
            biased;
            recorded = prepared.profiler.record(take) => recorded?,
            never = self.report_progress(&received) => never,
            late = self.round.reached(|recording| recording.export_deadline) => {
                let waited = human(late.export_deadline.since(late.window.end()));
                let message = format!("no trace came within {waited} of the window's end; use a shorter window, or raise --export-timeout{hint}");
                return Err(Fault::new(Outcome::TimedOut, message));
            }
        };

        let window =
            if let Stage::Record(latest) = *self.round.stage.borrow() { latest.window } else { window };
        let export_ms = Some(sliceprof_core::time::millis(timeline.instant(window.end()).elapsed()));
        let mut result =
            TargetResult { outcome: Outcome::Captured, export_ms, warnings, ..TargetResult::default() };
        let (draft, scanned) = match recorded {
            Recorded::Elsewhere { files, bytes } => {
                return Ok(Taken::Settled(TargetResult { files, bytes: Some(bytes), ..result }));
            }
            Recorded::Opaque(draft) => (draft, None),
            Recorded::XSpace(draft, facts, layout) => {
                inspect::judge(&facts, start, window.duration, &mut result)?;
                (draft, Some((facts, layout)))
            }
        };
        result.file = Some(format!("{}{}", self.key.target, self.round.order.backend.file_suffix()));
        self.agent.spool.keep(&self.key, draft, result, scanned).map(Taken::Spooled)
    }

    async fn report_progress<Never>(&self, received: &AtomicU64) -> Never {
        let mut reported = None;
        loop {
            let bytes = received.load(Ordering::Relaxed);
            if reported.replace(bytes) != Some(bytes) {
                self.post(Status::Armed { bytes });
            }
            sleep(PROGRESS_EVERY).await;
        }
    }

    /// Takes a spooled trace to its outcome. Its summary is made meanwhile, unless the coordinator waits for it.
    async fn see_through(&self, trace: Spooled) -> (Status, Bytes) {
        let reading = inspect::read(&self.agent, &trace).boxed().shared();
        let spooled = |problem| {
            let (evidence, summary) = reading.peek().cloned().unwrap_or_default();
            let evidence = Evidence { start_delay_ns: trace.result.start_delay_ns(), ..evidence };
            let status = Status::Spooled { bytes: trace.bytes, evidence, problem };
            self.agent.board.post(&self.key, status, summary);
        };
        let delivery = async {
            let recording = self.round.recording(|_| true).await;
            if recording.hold {
                reading.clone().await;
                if recording.probe { self.agent.spool.discard(&self.key) } else { trace.flush().await }
            }
            spooled(None);
            self.round.recording(|recording| !recording.hold).await;
            tokio::select! {
                result = self.deliver(&trace, spooled) => result,
                _ = self.round.reached(|recording| recording.delivery_deadline) => TargetResult::failure(
                    Outcome::Undelivered,
                    format!("recorded, but not stored in time; `sliceprof fetch {}` recovers it", self.key.capture),
                ),
            }
        };
        let delivery_or_cancel = async {
            tokio::select! {
                result = delivery => result,
                () = self.round.cancelled().then(|()| sleep(CANCEL_GRACE)) => TargetResult::cancelled(),
            }
        };
        let (result, (evidence, summary)) = tokio::join!(delivery_or_cancel, reading.clone());
        (Status::Settled { result: Box::new(result), evidence }, summary)
    }

    /// Tries until it works; the caller holds the deadline.
    async fn deliver(&self, trace: &Spooled, report_problem: impl Fn(Option<String>)) -> TargetResult {
        let mut retry = FIRST_RETRY;
        loop {
            match deliver::once(&self.agent, &self.round.order, &self.key, trace).await {
                Ok(result) => {
                    self.delivered.store(true, Ordering::Relaxed);
                    return result;
                }
                Err(problem) => {
                    tracing::warn!(
                        capture = self.key.capture,
                        name = self.key.target,
                        "{problem}; trying again"
                    );
                    trace.flush().await;
                    report_problem(Some(problem));
                }
            }
            sleep(retry.mul_f64(rand::random_range(0.5..1.0))).await;
            retry = SLOWEST_RETRY.min(retry * 2);
        }
    }
}
