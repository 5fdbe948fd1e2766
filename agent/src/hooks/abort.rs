//! `--abort-after`, as the agent sees it. The coordinator knows of the hang, but only the job can ask to be ended.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sliceprof_proto::link;
use tokio::sync::SetOnce;

use super::Hook;

#[derive(Default)]
pub(super) struct Abort {
    pub after: OnceLock<Duration>,
    pub reason: SetOnce<String>,
}

impl Abort {
    pub fn obey(&self, order: link::Abort, targets: &[Arc<Hook>]) {
        let Some(limit) = self.after.get() else { return };
        // The order may be old, or come from a coordinator that was frozen while the job went on.
        let has_stepped =
            targets.iter().any(|hook| !hook.has_ended() && hook.watched.reading().idle < *limit);
        if order.is_crash || !has_stepped {
            let _ = self.reason.set(order.reason);
        }
    }
}
