//! The end of a task: from the spool to the logdir.

use std::sync::atomic::Ordering;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use futures::FutureExt;
use sliceprof_core::TargetResult;
use sliceprof_core::artifact::Format;
use sliceprof_core::link::{Status, TraceStats};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::TargetTask;
use crate::spool::{Key, Spooled};
use crate::{deliver, summary};

const MIN_BACKOFF: Duration = Duration::from_millis(125);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A delivery that is about to land is let finish on a cancel, so that the manifest lists its file.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

impl TargetTask {
    /// Takes a spooled trace to its outcome. Its summary is made meanwhile, unless the coordinator waits for it.
    pub(super) async fn finish(&self, trace: &Spooled) -> (Status, Bytes) {
        let delivered = CancellationToken::new();
        let reading = summary::read(&self.agent, trace, &delivered).boxed().shared();
        let spooled = |problem| {
            let summary::Reading { evidence, summary, .. } = reading.peek().cloned().unwrap_or_default();
            let (start_delay_ns, stopped_on_host) =
                (trace.result.start_delay_ns(), trace.result.stopped_on_host);
            let evidence = TraceStats { start_delay_ns, stopped_on_host, ..evidence };
            let status = Status::Spooled { bytes: trace.bytes, evidence, problem };
            self.post_with(status, summary);
        };
        let delivery = async {
            let recording = self.round.recording(|_| true).await;
            if recording.hold || trace.format() == Format::Stacks {
                reading.clone().await;
            }
            if recording.hold && recording.probe {
                let _ = self.agent.spool.discard(&self.key).await;
            } else if recording.hold {
                trace.flush().await;
            } else if !self.agent.behavior.frees_spool_at_once {
                trace.flush_in_background();
            }
            spooled(None);
            self.round.recording(|recording| !recording.hold).await;
            self.deliver(trace, spooled).await
        };
        let delivery_or_cancel = async {
            let _at_the_end = delivered.drop_guard_ref();
            tokio::select! {
                result = delivery => result,
                () = self.round.cancelled().then(|()| sleep(CANCEL_GRACE)) => TargetResult::cancelled(),
            }
        };
        let (mut result, reading) = tokio::join!(delivery_or_cancel, reading.clone());
        result.warnings.extend(reading.warning);
        (Status::Settled { result: Box::new(result), evidence: reading.evidence }, reading.summary)
    }

    /// Tries for as long as the assignment stands. The deadline is the coordinator's to keep: it may have been away itself.
    async fn deliver(&self, trace: &Spooled, report_problem: impl Fn(Option<String>) + Sync) -> TargetResult {
        let Key { capture, target, .. } = &self.key;
        let backoff = ExponentialBuilder::new().with_min_delay(MIN_BACKOFF).with_max_delay(MAX_BACKOFF);
        let (mut pauses, began) = (backoff.with_jitter().without_max_times().build(), Instant::now());
        loop {
            if let Err(damage) = trace.check() {
                let _ = self.agent.spool.discard(&self.key).await;
                return damage.into();
            }
            let on_delay = |delay| report_problem(Some(delay));
            let turn = self.agent.deliveries.acquire().await;
            let assignment = &self.round.assignment;
            let tried =
                deliver::once(&self.agent, assignment, &self.key, trace, began, on_delay).boxed().await;
            drop(turn);
            match tried {
                Ok(result) => {
                    self.delivered.store(true, Ordering::Relaxed);
                    return result;
                }
                Err(problem) => {
                    tracing::warn!(capture, name = target, "{problem}; trying again");
                    trace.flush().await;
                    report_problem(Some(problem.to_string()));
                }
            }
            let _ = timeout(pauses.next().unwrap_or(MAX_BACKOFF), self.agent.uplink.reattached()).await;
        }
    }
}
