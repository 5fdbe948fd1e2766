//! The latest report on each target, kept until its assignment ends so that any new link can be told everything.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use parking_lot::Mutex;
use sliceprof_core::TargetResult;
use sliceprof_core::link::{Status, StatusReport};
use sliceprof_proto::link;
use tokio::sync::{Notify, oneshot};

use crate::spool::Key;

#[derive(Default)]
pub struct StatusOutbox {
    reports: Mutex<Reports>,
    changed: Notify,
}

#[derive(Default)]
struct Reports {
    latest: HashMap<Key, link::StatusReport>,
    unsent: HashSet<Key>,
    /// Those who wait for a target to settle.
    waiters: Vec<(Key, oneshot::Sender<TargetResult>)>,
}

impl StatusOutbox {
    /// Makes room for `key`. Reports for any other are dropped, so a task that is being ended leaves none behind.
    pub fn open(&self, key: &Key) {
        self.reports.lock().latest.insert(key.clone(), wire(key, Status::Preparing));
    }

    pub fn close(&self, key: &Key) {
        let mut reports = self.reports.lock();
        reports.latest.remove(key);
        reports.unsent.remove(key);
    }

    pub fn post(&self, key: &Key, status: Status, summary: Bytes) {
        let mut reports = self.reports.lock();
        if let Some(result) = status.result() {
            for (_, waiter) in reports.waiters.extract_if(.., |(wanted, _)| wanted == key) {
                let _ = waiter.send(result.clone());
            }
        }
        if let Some(latest) = reports.latest.get_mut(key) {
            *latest = link::StatusReport { summary, ..wire(key, status) };
            reports.unsent.insert(key.clone());
            self.changed.notify_one();
        }
    }

    /// The outcome that is posted next for `key`.
    pub fn settled(&self, key: &Key) -> oneshot::Receiver<TargetResult> {
        let (waiter, settled) = oneshot::channel();
        let waiters = &mut self.reports.lock().waiters;
        waiters.retain(|(_, waiter)| !waiter.is_closed());
        waiters.push((key.clone(), waiter));
        settled
    }

    pub fn resend_all(&self) {
        let mut reports = self.reports.lock();
        reports.unsent = reports.latest.keys().cloned().collect();
        self.changed.notify_one();
    }

    /// Waits for news.
    pub async fn unsent(&self) -> Vec<link::StatusReport> {
        self.changed.notified().await;
        let Reports { latest, unsent, .. } = &mut *self.reports.lock();
        unsent.drain().filter_map(|key| latest.get(&key).cloned()).collect()
    }
}

fn wire(key: &Key, status: Status) -> link::StatusReport {
    let Key { capture, round, target } = key.clone();
    StatusReport { capture, round, target, status }.into()
}
