//! Reports each rank's progress to the coordinator.

use sliceprof_core::ledger::{Progress, report_interval};
use sliceprof_proto::link::{self, FromAgent, from_agent};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::agent::Agent;

/// Returns once the link has closed.
pub async fn send_forever(agent: &Agent, outbound: &mpsc::Sender<FromAgent>) -> Option<()> {
    if agent.hooks.settings().is_none() {
        return std::future::pending().await;
    }
    loop {
        let targets = agent.hooks.targets();
        for hook in &targets {
            let progress = Progress { pauses: hook.take_pauses(), ..hook.progress() };
            let progress = link::Progress::new(hook.rank, progress);
            outbound.send(FromAgent { message: Some(from_agent::Message::Progress(progress)) }).await.ok()?;
        }
        sleep(report_interval(targets.first().map_or(1, |hook| hook.size))).await;
    }
}
