//! When to look again for late traces.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::Record;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const FIRST_INTERVAL: Duration = Duration::from_secs(2);
const MAX_INTERVAL: Duration = Duration::from_secs(900);

/// The ended captures whose sessions may lack a manifest, or hold more than it lists.
#[derive(Default)]
pub(super) struct Searches {
    /// By capture: when to look next, and how long to wait after that.
    due: Mutex<HashMap<String, (Instant, Duration)>>,
    changed: Notify,
}

impl Searches {
    pub fn consider(&self, record: &Record) {
        if record.attempts > 0 && !record.rebuilt && (record.tally.failed > 0 || record.lacks_manifest()) {
            self.due.lock().insert(record.request.id.clone(), (Instant::now(), FIRST_INTERVAL));
            self.changed.notify_one();
        }
    }

    pub fn is_open(&self, id: &str) -> bool {
        self.due.lock().contains_key(id)
    }

    pub fn end(&self, id: &str) {
        self.due.lock().remove(id);
    }

    pub(super) async fn next(&self) -> String {
        loop {
            let first = self.due.lock().iter().map(|(id, (at, _))| (*at, id.clone())).min();
            let Some((at, id)) = first else {
                self.changed.notified().await;
                continue;
            };
            if timeout_at(at, self.changed.notified()).await.is_err()
                && let Some((at, interval)) = self.due.lock().get_mut(&id)
            {
                (*at, *interval) = (Instant::now() + *interval, MAX_INTERVAL.min(*interval * 2));
                return id;
            }
        }
    }
}
