//! Reports the job's processes to the coordinator's ledger.

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::ledger::{Report, SlowStepRule, report_interval};
use sliceprof_proto::link::{FromAgent, from_agent};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Hooks;
use super::watched::Watched;
use crate::agent::Agent;

/// Rank 0 reports more often, since schedules by steps follow it.
const LEAD_INTERVAL: Duration = Duration::from_millis(125);

/// Returns once the link has closed.
pub async fn send_forever(agent: &Agent, outbound: &mpsc::Sender<FromAgent>) -> Option<()> {
    let Some(settings) = agent.hooks.settings() else { return std::future::pending().await };
    let slow_steps = settings.slow_step_factor.map(SlowStepRule::with_factor);
    let mut launcher = agent.hooks.launcher().map(|command| (command, String::new()));
    loop {
        let mut wait = Duration::MAX;
        for (watched, platform) in launcher.take().into_iter().chain(agent.hooks.reported()) {
            let Some(report) = watched.take_report() else { continue };
            wait = wait.min(until_next(&report, agent.hooks.stall_after()));
            let abort_after = agent.hooks.abort.after.get().copied();
            let json = serde_json::to_vec(&Report { platform, slow_steps, abort_after, ..report }).ok()?;
            outbound
                .send(FromAgent { message: Some(from_agent::Message::Ledger(json.into())) })
                .await
                .ok()?;
        }
        let _ = timeout(wait, agent.hooks.has_news.notified()).await;
    }
}

/// A rank of a large job reports seldom, but at once when it has stalled.
fn until_next(Report { stage, reading, .. }: &Report, stall_after: Duration) -> Duration {
    let interval =
        if stage.rank() == Some(0) { LEAD_INTERVAL } else { report_interval(stage.size().unwrap_or(1)) };
    let until_stall = reading.stall_limit(stall_after).and_then(|limit| limit.checked_sub(reading.idle));
    until_stall.map_or(interval, |left| interval.min(left + LEAD_INTERVAL))
}

impl Hooks {
    /// The first attempt began with the command, and a job's own coordinator starts too late to have seen that.
    fn launcher(&self) -> Option<Arc<Watched>> {
        let is_first_attempt = self.targets().iter().all(|hook| !hook.has_ended());
        self.command.get().filter(|command| is_first_attempt && !command.is_over()).cloned()
    }

    /// The targets and the processes on their way to become one, or else the command. Each with its platform.
    pub(super) fn reported(&self) -> Vec<(Arc<Watched>, String)> {
        let mut all =
            Vec::from_iter(self.targets().iter().map(|hook| (hook.watched.clone(), hook.platform.clone())));
        let mut joining = self.joining.lock();
        joining.retain(|watched| !all.iter().any(|(target, _)| Arc::ptr_eq(target, watched)));
        all.extend(joining.iter().map(|watched| (watched.clone(), String::new())));
        if all.is_empty() {
            all.extend(self.command.get().map(|command| (command.clone(), String::new())));
        }
        all
    }
}
