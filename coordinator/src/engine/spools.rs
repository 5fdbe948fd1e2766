//! What the agents' spools hold beyond their assignments, and what becomes of it.
//!
//! An agent deletes a trace only when the coordinator releases it: it is stored and listed, or nobody wants it.
//! Any other stays for `fetch`. If the coordinator does not know the capture, it rebuilds one from the spools' word.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use sliceprof_core::capture::{Capture, Event, Phase};
use sliceprof_core::retention::MAX_UNRECOVERED;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, Spec};
use sliceprof_proto::link::{SpoolEntries, to_agent};
use tokio::time::{sleep, timeout};

use super::spool_index::Spooled;
use super::{Engine, Input};
use crate::now;

/// A job's agents all report at once, and are answered together.
const BATCH: Duration = Duration::from_millis(50);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

impl Engine {
    /// Replaces what is known of `agent`'s spool.
    pub fn note_spool(&self, agent: &str, entries: Vec<Spooled>) {
        self.spools.replace(agent, entries);
    }

    pub(super) async fn answer_spools_forever(&self) {
        loop {
            for id in self.spools.next_to_review(BATCH).await {
                if let Err(error) = self.answer_spools(&id).await {
                    tracing::warn!(capture = id, "cannot answer for its spooled traces yet: {error}");
                    self.spools.review(id);
                    sleep(BATCH * 20).await;
                }
            }
        }
    }

    async fn answer_spools(&self, id: &str) -> Result<(), ApiError> {
        let mut spools = self.spools.of_capture(id);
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
                let message = Box::new(to_agent::Message::Released(released));
                tokio::spawn(async move { timeout(SEND_TIMEOUT, outbound.send(message)).await.is_ok() });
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
