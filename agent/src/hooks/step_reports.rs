//! Passes rank 0's steps to the coordinator, for step schedules and the slow-step trigger.

use std::sync::atomic::Ordering;
use std::time::Duration;

use sliceprof_proto::link::step_report::SlowSteps;
use sliceprof_proto::link::{Process, StepReport};
use tokio::time::sleep;

use super::hook::Hook;
use crate::agent::Agent;
use crate::injob::JobLink;

/// With the factor, these are the defaults of the Python package's `SlowSteps`.
const SUSTAIN: u32 = 5;
const COOLDOWN: Duration = Duration::from_secs(600);
const BUDGET: u32 = 3;
const RETRY: Duration = Duration::from_secs(1);

pub async fn send_forever(agent: &Agent, hook: &Hook) {
    let factor = agent.hooks.settings().and_then(|settings| settings.slow_step_factor);
    let cooldown_ns = COOLDOWN.as_nanos() as u64;
    let slow_steps = factor.map(|factor| SlowSteps {
        factor,
        sustain: SUSTAIN,
        cooldown_ns,
        budget: BUDGET,
        window_ns: None,
    });
    let link = JobLink::default();
    loop {
        hook.has_steps.notified().await;
        let steps: Vec<_> = hook.steps.lock().unreported.drain(..).collect();
        let process = hook.as_process(agent).filter(|_| hook.rank == 0 && !steps.is_empty());
        if process.is_none() || hook.has_step_reporter.load(Ordering::Relaxed) {
            continue;
        }
        let report = StepReport { process, steps, slow_steps, platform: hook.platform.clone() };
        if let Err(error) = link.report_steps(agent, report).await {
            tracing::debug!("could not report steps: {error}");
            sleep(RETRY).await;
        }
    }
}

impl Hook {
    /// How the coordinator knows it, if it does.
    pub(super) fn as_process(&self, agent: &Agent) -> Option<Process> {
        let declared = self.address().filter(|_| self.is_target() && agent.uplink.is_attached())?.to_string();
        Some(Process { agent: agent.config.name.clone(), declared, ..Process::default() })
    }
}
