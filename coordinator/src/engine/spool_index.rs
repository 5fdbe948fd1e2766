//! Which agent has which trace in its spool.

use std::collections::{BTreeMap, HashMap, HashSet};

use parking_lot::Mutex;
use sliceprof_core::link::SpoolEntry;
use sliceprof_core::spec::JobRef;
use tokio::sync::Notify;
use tokio::time::{Duration, sleep};

#[derive(Clone)]
pub struct Spooled {
    pub entry: SpoolEntry,
    /// The job that the entry names, and whether the agent's credentials cover it.
    pub job: Option<JobRef>,
    pub has_rights: bool,
}

#[derive(Default)]
pub(super) struct Spools {
    inner: Mutex<Inner>,
    changed: Notify,
}

impl Spools {
    pub fn hold(&self, id: &str) -> bool {
        self.inner.lock().entries.contains_key(id)
    }

    /// By agent.
    pub fn of_capture(&self, id: &str) -> BTreeMap<String, Vec<Spooled>> {
        self.inner.lock().entries.get(id).cloned().unwrap_or_default()
    }

    pub fn replace(&self, agent: &str, entries: Vec<Spooled>) {
        let mut inner = self.inner.lock();
        inner.clear(agent);
        for spooled in entries {
            let id = spooled.entry.capture.clone();
            inner.captures_of.entry(agent.into()).or_default().insert(id.clone());
            inner.to_review.insert(id.clone());
            inner.entries.entry(id).or_default().entry(agent.into()).or_default().push(spooled);
        }
        self.changed.notify_one();
    }

    /// Waits for a change, and then for those that follow within `batch`.
    pub async fn next_to_review(&self, batch: Duration) -> HashSet<String> {
        self.changed.notified().await;
        sleep(batch).await;
        std::mem::take(&mut self.inner.lock().to_review)
    }

    pub fn review(&self, id: String) {
        if self.hold(&id) {
            self.inner.lock().to_review.insert(id);
            self.changed.notify_one();
        }
    }

    pub fn keep_agents(&self, is_kept: impl Fn(&str) -> bool) {
        let mut inner = self.inner.lock();
        let gone: Vec<_> = inner.captures_of.keys().filter(|agent| !is_kept(agent)).cloned().collect();
        gone.iter().for_each(|agent| inner.clear(agent));
    }
}

#[derive(Default)]
struct Inner {
    /// By capture, then by agent.
    entries: HashMap<String, BTreeMap<String, Vec<Spooled>>>,
    captures_of: HashMap<String, HashSet<String>>,
    to_review: HashSet<String>,
}

impl Inner {
    fn clear(&mut self, agent: &str) {
        for id in self.captures_of.remove(agent).unwrap_or_default() {
            if self
                .entries
                .get_mut(&id)
                .is_some_and(|agents| agents.remove(agent).is_some() && agents.is_empty())
            {
                self.entries.remove(&id);
            }
        }
    }
}
