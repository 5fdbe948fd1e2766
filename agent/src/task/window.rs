//! The middle of a task: from the assignment to record to a trace in the spool.

use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use sliceprof_core::artifact::Artifacts;
use sliceprof_core::link::{Origin, Recording, Stage, Status};
use sliceprof_core::spec::Backend;
use sliceprof_core::time::{human, millis};
use sliceprof_core::{HostInstant, Outcome, TargetResult, Window};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Collected, TargetTask};
use crate::backend::Locality;
use crate::backend::{Prepared, RecordRequest, Recorded};
use crate::clock::ClockMap;
use crate::error::TargetError;
use crate::{clock_step, inspect};

const PROGRESS_EVERY: Duration = Duration::from_millis(250);

impl TargetTask {
    pub(super) async fn record(
        &self,
        prepared: Prepared,
        clocks: &ClockMap,
        recording: Recording,
    ) -> Result<Collected, TargetError> {
        let (window, assignment) = (recording.window, &self.round.assignment);
        let (starts, ends) = (clocks.instant(window.start), clocks.instant(window.end()));
        let duration = window.duration.min(ends.saturating_duration_since(Instant::now()));
        if duration < Duration::from_millis(1) {
            let message = format!(
                "the assignment came {} after the window closed; check the host's load and its link, or use a longer window",
                human(ends.elapsed())
            );
            return Err(TargetError::new(Outcome::Late, message));
        }
        let start = HostInstant(clocks.wall_time(window.start).0.saturating_add(prepared.clock.nanos));
        let shares_clock = self.agent.behavior.locality != Locality::Remote && prepared.clock.nanos == 0;
        let (step_before, step_after) = (clocks.step(), OnceLock::new());
        let (received, cut_by) = (Arc::new(AtomicU64::new(0)), OnceLock::new());
        let request = RecordRequest {
            assignment,
            target: &self.key.target,
            start,
            starts,
            duration,
            steps: recording.steps,
            offset_ns: start.0.saturating_sub(window.start.0),
            stopped: self.stopped(window, ends, &cut_by).boxed(),
            cut_by: &cut_by,
            spool: &self.agent.spool,
            received: received.clone(),
        };
        // With its assignment gone, a window is still seen through if it has begun and can be ended now.
        let abandoned = async {
            self.withdrawn.cancelled().await;
            if Instant::now() >= if assignment.backend.abilities().early_stop { starts } else { ends } {
                pending().await
            }
        };
        let displaced = async {
            let cause = self.job_wants_profiler().await;
            if Instant::now() < starts { super::displaced(cause) } else { pending().await }
        };
        let watch_clock = async {
            sleep_until(ends).await;
            step_after.get_or_init(|| clocks.step());
            pending().await
        };
        let backend = prepared.profiler.stands_in().unwrap_or(assignment.backend);
        let hint = prepared.profiler.timeout_hint(assignment);
        let (recorded, mut warnings) = tokio::select! {
            biased;
            () = abandoned => return Ok(Collected::Settled(TargetResult::cancelled())),
            busy = displaced => return Err(busy),
            recorded = prepared.profiler.record(request) => recorded?,
            never = self.report_progress(&received) => never,
            never = watch_clock => never,
            late = self.round.reached(|recording| recording.export_deadline) => {
                let waited = human(late.export_deadline.since(late.window.end()));
                let message = format!("no trace came within {waited} of the window's end; use a shorter window, or raise --export-timeout{hint}");
                return Err(TargetError::new(Outcome::TimedOut, message));
            }
        };

        let window =
            if let Stage::Record(latest) = *self.round.stage.borrow() { latest.window } else { window };
        warnings.extend(cut_by.get().map(|cause| format!("the window ended early on this host: {cause}")));
        let export_ms = Some(millis(clocks.instant(window.end()).elapsed()));
        let (outcome, stopped_on_host) = (Outcome::Captured, cut_by.get().is_some());
        let mut result =
            TargetResult { outcome, export_ms, stopped_on_host, warnings, ..TargetResult::default() };
        let (mut draft, format, scanned) = match recorded {
            Recorded::Spooled { draft, format, scanned } => (draft, format, scanned),
            Recorded::Corrected { draft, start } => {
                result.start_delay_us = Some(start.0.saturating_sub(window.start.0).div_euclid(1000));
                (draft, backend.format(), None)
            }
            Recorded::Stored(list) => {
                return Ok(Collected::Settled(TargetResult {
                    artifacts: Artifacts::from_iter(list),
                    ..result
                }));
            }
        };
        if let Some((facts, _)) = &scanned {
            let step = if shares_clock { step_after.get_or_init(|| clocks.step()) - step_before } else { 0 };
            let seen =
                clock_step::Observed { start, window: window.duration, elapsed: starts.elapsed(), step };
            result.warnings.extend(clock_step::warning(facts, &seen));
            inspect::check_events(facts)?;
            inspect::align(facts, start, window.duration, &mut result);
        }
        result.artifacts = Artifacts::of_target(&self.key.target, format);
        draft.keeps_constants = assignment.tracer.keep_constants;
        let origin = (!recording.probe).then(|| self.origin(window, backend));
        self.agent.spool.keep(&self.key, draft, result, scanned, origin).await.map(Collected::Spooled)
    }

    /// Completes if the window is to end before `ends`: the caller has stopped it, its assignment has gone, or
    /// the job wants the profiler.
    async fn stopped(&self, window: Window, ends: Instant, cut_by: &OnceLock<String>) {
        let cut = |cause: &str| Instant::now() < ends && cut_by.set(cause.into()).is_ok();
        let is_early = tokio::select! {
            latest = self.round.reached(|recording| recording.window.end()) => latest.window.end() < window.end(),
            () = self.withdrawn.cancelled() => cut("the coordinator no longer knew of it"),
            cause = self.job_wants_profiler() => cut(cause),
        };
        if !is_early {
            pending().await
        }
    }

    pub(super) fn origin(&self, window: Window, backend: Backend) -> Origin {
        let (assignment, target) = (&self.round.assignment, &self.target);
        Origin {
            job: assignment.job.clone(),
            session: assignment.session.clone(),
            backend,
            window,
            size: assignment.size,
            index: target.index,
            rank: target.rank,
            slice: target.slice,
        }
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
}
