//! What the agents' spools hold beyond their assignments, and what becomes of it.
//!
//! An agent deletes a trace only when the coordinator releases it: it is stored and listed, or nobody wants it.
//! Any other stays for `fetch`. If the coordinator does not know the capture, it rebuilds one from the spools' word.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::capture::{Capture, Event, Phase};
use sliceprof_core::link::SpoolEntry;
use sliceprof_core::retention::MAX_UNRECOVERED;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, Spec};
use sliceprof_proto::link::{SpoolEntries, ToAgent, to_agent};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Engine, Input};
use crate::now;

/// A job's agents all report at once, and are answered together.
const BATCH: Duration = Duration::from_millis(50);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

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

impl Spools {
    pub fn hold(&self, id: &str) -> bool {
        self.inner.lock().entries.contains_key(id)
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

impl Engine {
    /// Replaces what is known of `agent`'s spool.
    pub fn note_spool(&self, agent: &str, entries: Vec<Spooled>) {
        let mut inner = self.spools.inner.lock();
        inner.clear(agent);
        for spooled in entries {
            let id = spooled.entry.capture.clone();
            inner.captures_of.entry(agent.into()).or_default().insert(id.clone());
            inner.to_review.insert(id.clone());
            inner.entries.entry(id).or_default().entry(agent.into()).or_default().push(spooled);
        }
        self.spools.changed.notify_one();
    }

    pub(super) async fn answer_spools_forever(&self) {
        loop {
            self.spools.changed.notified().await;
            sleep(BATCH).await;
            let captures = std::mem::take(&mut self.spools.inner.lock().to_review);
            for id in captures {
                if let Err(error) = self.answer_spools(&id).await {
                    tracing::warn!(capture = id, "cannot answer for its spooled traces yet: {error}");
                    self.spools.review(id);
                    sleep(BATCH * 20).await;
                }
            }
        }
    }

    async fn answer_spools(&self, id: &str) -> Result<(), ApiError> {
        let mut spools = self.spools.inner.lock().entries.get(id).cloned().unwrap_or_default();
        let record = match self.record(id).ok() {
            // It is reviewed again when it ends.
            Some(record) if record.phase != Phase::Done => {
                let of_agent = |(agent, entries): (String, Vec<Spooled>)| {
                    entries.into_iter().map(move |spooled| (agent.clone(), spooled.entry))
                };
                let entries = spools.into_iter().flat_map(of_agent).collect();
                let _ = timeout(SEND_TIMEOUT, self.tell(id, Input::Event(Event::InSpools(entries)))).await;
                return Ok(());
            }
            Some(record) if !record.rebuilt => record,
            _ => return self.rebuild(id, spools).await,
        };
        let targets = self.ended_targets(id).await?;
        let by_name: HashMap<_, _> = targets.iter().map(|target| (&target.expected.name, target)).collect();
        for (agent, entries) in &mut spools {
            let is_released = |Spooled { entry, .. }: &mut Spooled| {
                record.releases(entry.round, by_name.get(&entry.target).copied())
            };
            let released = entries.extract_if(.., is_released).map(|spooled| spooled.entry.into());
            let released = SpoolEntries { entries: released.collect() };
            // An agent that does not get this asks again on its next link.
            if let Some(outbound) = self.registry.outbound(agent).filter(|_| !released.entries.is_empty()) {
                let message = ToAgent { message: Some(to_agent::Message::Released(released)) };
                tokio::spawn(async move { timeout(SEND_TIMEOUT, outbound.send(Ok(message))).await.is_ok() });
            }
        }
        // An agent that is back with a trace may have stored it while it was away.
        if spools.values().any(|kept| !kept.is_empty()) {
            self.searches.consider(&record);
        }
        Ok(())
    }

    /// Makes or adds to the record of a capture that only spools remember, so that `fetch` reaches its traces.
    async fn rebuild(&self, id: &str, spools: BTreeMap<String, Vec<Spooled>>) -> Result<(), ApiError> {
        let known = self.record(id).ok();
        let mut offers = Vec::new();
        let mut serving = HashMap::new();
        for (agent, entries) in &spools {
            for Spooled { entry, job, has_rights } in entries {
                let (Some(job), Some(origin)) = (job, &entry.origin) else { continue };
                if !has_rights && !serving.contains_key(&origin.job) {
                    serving.insert(&origin.job, self.agents_of_pods(job).await);
                }
                let is_trusted =
                    *has_rights || serving.get(&origin.job).is_some_and(|agents| agents.contains(agent));
                let fits = (1..=self.policy.limits.max_targets).contains(&(origin.size as usize))
                    && known.as_ref().is_none_or(|record| record.request.spec.job == *job);
                offers.extend((is_trusted && fits).then_some((agent.as_str(), entry, job, origin)));
            }
        }
        let Some((_, latest, job, origin)) = offers.iter().max_by_key(|(_, entry, ..)| entry.round) else {
            return Ok(());
        };
        let mut capture = match known {
            Some(record) if record.round >= latest.round => self.ended_capture(id).await?,
            None if self.records(|record| record.rebuilt).len() >= MAX_UNRECOVERED => return Ok(()),
            _ => Capture::rebuild(id.into(), latest.round, (*job).clone(), origin, now()),
        };
        let round = capture.record().round;
        let of_round = offers.iter().filter(|(_, entry, ..)| entry.round == round);
        if capture.found_in_spool(
            of_round.map(|(agent, entry, _, origin)| (*agent, entry.target.as_str(), *origin)),
        ) {
            tracing::warn!(
                capture = id,
                "not in the state, but in spools; `sliceprof fetch {id}` recovers it"
            );
            self.save_ended(&capture).await?;
        }
        Ok(())
    }

    /// Kubernetes credentials name no job, so such an agent is believed for the workloads whose pods it serves.
    async fn agents_of_pods(&self, job: &JobRef) -> HashSet<String> {
        let (JobRef::Workload(workload), Some(workloads)) = (job, &self.workloads) else {
            return HashSet::new();
        };
        let targets = workloads.targets(workload, &Spec::new(job.clone()), &self.registry).await;
        targets.into_iter().flatten().map(|target| target.agent).collect()
    }
}
