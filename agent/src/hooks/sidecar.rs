//! What the rest of `sliceprof run` may ask of its agent.

use std::time::Duration;

use sliceprof_core::ledger::Report;

use super::JobEvent;
use crate::agent::Agent;

impl Agent {
    pub async fn next_event(&self) -> JobEvent {
        self.hooks.events.next().await
    }

    /// What it would tell the ledger now.
    pub fn reports(&self) -> Vec<Report> {
        self.hooks.reported().iter().filter_map(|(watched, _)| watched.report()).collect()
    }

    /// The number of the first step of a job that does not number them. PyTorch's are counted as they end.
    pub fn first_counted_step(&self) -> i64 {
        self.hooks.targets().iter().any(|hook| hook.has_kineto).into()
    }

    /// Drops its link, because its dialer now leads elsewhere.
    pub fn attach_again(&self) {
        self.targets.send_modify(|_| {});
    }

    /// Somebody else says in the job's log why there is no link.
    pub fn keep_quiet_about_link(&self) {
        self.hooks.said.lock().insert("link");
    }

    /// Asks for the job to be ended once it has hung for so long. Completes when it has, and says why.
    pub async fn hung_for(&self, limit: Duration) -> String {
        self.hooks.abort.after.get_or_init(|| limit);
        self.hooks.abort.reason.wait().await.clone()
    }
}
