//! What is kept of a job beside its ledger. Changing these types changes the coordinator's state format.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sliceprof_core::ledger::{Incident, JobState, Ledger, Phase};
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, RefInstant, host_of_process};

use super::rank_map::RankMap;
use crate::store::{Change, Store, batches, decode, put};

const KEYS: &str = "notes/";

/// An incident is known by its time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobNotes {
    pub map: Option<RankMap>,
    /// The nodes that a workload's hosts were on. Its pods move.
    nodes: BTreeMap<RefInstant, Vec<String>>,
    /// The incidents for which the job was told to end.
    pub aborted: BTreeSet<RefInstant>,
    /// When they are next to be saved, if they have changed.
    #[serde(skip)]
    due: Option<RefInstant>,
}

impl JobNotes {
    /// One for each of the incident's hosts.
    pub fn nodes(&self, incident: &Incident) -> Vec<String> {
        let known = self.nodes.get(&incident.time).filter(|nodes| nodes.len() == incident.hosts.len());
        known.cloned().unwrap_or_else(|| incident.hosts.iter().map(|name| host(name).into()).collect())
    }

    pub fn save_by(&mut self, time: RefInstant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    pub(super) fn follow(&mut self, ledger: &Ledger, now: RefInstant, is_warming_up: bool) {
        if ledger.phase() != Some(Phase::Training) || ledger.state(now) == JobState::Gone {
            self.due = self.due.map(|_| now);
        } else if !is_warming_up {
            let map = self.map.take().filter(|map| map.ranks == ledger.size());
            let map = self.map.insert(map.unwrap_or_else(|| RankMap::new(now, ledger.size())));
            map.add(now, &ledger.ranks(now));
            // A job costs the state store under 1 kB a second.
            let cells: usize = map.columns.iter().map(Vec::len).sum();
            self.save_by(now + Duration::from_secs(20) + Duration::from_millis(10) * cells as u32);
        }

        let incidents = ledger.incidents();
        let is_kept = |time: &RefInstant| incidents.binary_search_by_key(time, |one| one.time).is_ok();
        self.nodes.retain(|time, _| is_kept(time));
        self.aborted.retain(is_kept);
    }

    pub(super) fn find_nodes(
        &mut self,
        ledger: &Ledger,
        now: RefInstant,
        node_of: impl Fn(&str) -> Option<String>,
    ) {
        for incident in ledger.incidents() {
            if self.nodes.get(&incident.time).map_or(0, Vec::len) != incident.hosts.len() {
                let node = |name: &String| node_of(host(name)).unwrap_or(host(name).into());
                self.nodes.insert(incident.time, incident.hosts.iter().map(node).collect());
                self.save_by(now + Duration::from_secs(10));
            }
        }
    }
}

fn host(process: &str) -> &str {
    host_of_process(process).unwrap_or(process)
}

/// Where the ledgers are locked too, they are locked first.
#[derive(Default)]
pub struct Notes(Mutex<HashMap<JobRef, JobNotes>>);

impl Notes {
    pub async fn load(store: &dyn Store) -> Result<Self, ApiError> {
        let read = |(key, bytes): (String, Vec<u8>)| Ok((key[KEYS.len()..].parse()?, decode(&key, &bytes)?));
        Ok(Self(Mutex::new(store.list(KEYS).await?.into_iter().map(read).collect::<Result<_, ApiError>>()?)))
    }

    pub fn of<T>(&self, job: &JobRef, work: impl FnOnce(&mut JobNotes) -> T) -> T {
        work(self.0.lock().entry(job.clone()).or_default())
    }

    /// Saves those that are due by `time`.
    pub async fn save(&self, store: &dyn Store, time: RefInstant) {
        let due = |(job, notes): (&JobRef, &mut JobNotes)| {
            notes.due.take_if(|due| *due <= time)?;
            put(format!("{KEYS}{job}"), notes).ok()
        };
        let changes = self.0.lock().iter_mut().filter_map(due).collect();
        commit(store, changes).await;
    }

    pub(super) async fn forget_all_but(&self, store: &dyn Store, known: HashSet<JobRef>) {
        let delete = |(job, _)| Change::Delete(format!("{KEYS}{job}"));
        let changes = self.0.lock().extract_if(|job, _| !known.contains(job)).map(delete).collect();
        commit(store, changes).await;
    }
}

async fn commit(store: &dyn Store, changes: Vec<Change>) {
    for batch in batches(changes) {
        if let Err(cause) = store.commit(batch).await {
            tracing::warn!("cannot save a job's notes: {cause}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stored_notes_open_whole() {
        let stored = include_str!("../../fixtures/job-notes-1.json");
        let notes: JobNotes = decode("notes/train", stored.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&notes).unwrap(), stored);
    }
}
