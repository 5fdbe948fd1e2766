//! `--abort-after`, as the agent sees it. The coordinator knows of the hang, but only the job can ask to be ended.

use std::sync::OnceLock;
use std::time::Duration;

use sliceprof_proto::link;
use tokio::sync::SetOnce;

use super::Hooks;
use crate::agent::Agent;

#[derive(Default)]
pub(super) struct Abort {
    pub after: OnceLock<Duration>,
    reason: SetOnce<String>,
}

impl Agent {
    /// Asks for the job to be ended once it has hung for so long. Completes when it has, and says why.
    pub async fn hung_for(&self, limit: Duration) -> String {
        self.hooks.abort.after.get_or_init(|| limit);
        self.hooks.abort.reason.wait().await.clone()
    }
}

impl Hooks {
    pub fn obey(&self, order: link::Abort) {
        let Some(limit) = self.abort.after.get() else { return };
        // The order may be old, or come from a coordinator that was frozen while the job went on.
        let has_stepped =
            self.targets().iter().any(|hook| !hook.has_ended() && hook.watched.reading().idle < *limit);
        if order.is_crash || !has_stepped {
            let _ = self.abort.reason.set(order.reason);
        }
    }
}
