//! A capture's targets, indexed so that no event costs more than the targets it is about.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use super::{Tally, Target};
use crate::link::Status;
use crate::{Address, RefInstant, TargetResult};

#[derive(Clone, Debug, Default)]
pub(super) struct TargetSet {
    targets: Vec<Target>,
    by_name: HashMap<String, usize>,
    by_agent: HashMap<String, Vec<usize>>,
    tally: Tally,
    away_since: HashMap<String, RefInstant>,
    longest_away: BTreeSet<(RefInstant, String)>,
}

impl TargetSet {
    pub fn new(targets: Vec<Target>) -> Self {
        let mut set = Self::default();
        for (index, target) in targets.iter().enumerate() {
            set.by_name.insert(target.expected.name.clone(), index);
            set.by_agent.entry(target.expected.agent.clone()).or_default().push(index);
            set.tally.expected += 1;
            set.tally.add(&target.status);
        }
        set.targets = targets;
        set
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// The index of `agent`'s target `name`. An agent speaks for its own targets only.
    pub fn find(&self, agent: &str, name: &str) -> Option<usize> {
        self.index_of(name).filter(|&index| self.targets[index].expected.agent == agent)
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn set(&mut self, index: usize, status: Status) {
        let target = &mut self.targets[index];
        self.tally.remove(&target.status);
        self.tally.add(&status);
        if let Status::Ready(readiness) = &status {
            target.readiness = Some(readiness.clone());
        }
        target.status = status;
    }

    /// The target's process has submitted a trace, through an agent that may have come since the capture began.
    pub fn join(&mut self, index: usize, agent: String, address: Address, duration: Duration) {
        let target = &mut self.targets[index];
        (target.submitted, target.expected.addresses) = (Some(duration), vec![address]);
        if target.expected.agent != agent {
            target.expected.agent = agent;
            *self = Self::new(std::mem::take(&mut self.targets));
        }
    }

    /// Gives an outcome to each unsettled target for which `judge` has one.
    pub fn settle_all(&mut self, judge: impl Fn(&Target) -> Option<TargetResult>) {
        self.settle(0..self.targets.len(), judge);
    }

    pub fn settle_agent(&mut self, agent: &str, judge: impl Fn(&Target) -> Option<TargetResult>) {
        self.settle(self.by_agent.get(agent).cloned().unwrap_or_default(), judge);
    }

    fn settle(
        &mut self,
        indexes: impl IntoIterator<Item = usize>,
        judge: impl Fn(&Target) -> Option<TargetResult>,
    ) {
        for index in indexes {
            let target = &self.targets[index];
            if target.status.result().is_none()
                && let Some(result) = judge(target)
            {
                // Its trace may yet be found in the logdir.
                let evidence = target.status.evidence().cloned().unwrap_or_default();
                self.set(index, Status::Settled { result: Box::new(result), evidence });
            }
        }
    }

    pub fn agent_left(&mut self, agent: &str, now: RefInstant) {
        if self.by_agent.contains_key(agent) && !self.away_since.contains_key(agent) {
            self.away_since.insert(agent.into(), now);
            self.longest_away.insert((now, agent.into()));
        }
    }

    pub fn everyone_left(&mut self, now: RefInstant) {
        for agent in self.by_agent.keys().cloned().collect::<Vec<_>>() {
            self.agent_left(&agent, now);
        }
    }

    /// The agent is back, or has been given up on.
    pub fn stop_waiting_for(&mut self, agent: &str) {
        if let Some((agent, since)) = self.away_since.remove_entry(agent) {
            self.longest_away.remove(&(since, agent));
        }
    }

    pub fn away(&self) -> HashSet<String> {
        self.away_since.keys().cloned().collect()
    }

    pub fn longest_away(&self) -> Option<&(RefInstant, String)> {
        self.longest_away.first()
    }
}

impl Tally {
    fn add(&mut self, status: &Status) {
        let (count, bytes) = self.counter(status);
        *count += 1;
        self.bytes = self.bytes.wrapping_add(bytes);
    }

    fn remove(&mut self, status: &Status) {
        let (count, bytes) = self.counter(status);
        *count -= 1;
        self.bytes = self.bytes.wrapping_sub(bytes);
    }

    fn counter(&mut self, status: &Status) -> (&mut u32, u64) {
        match status {
            Status::Preparing => (&mut self.preparing, 0),
            Status::Ready(_) => (&mut self.ready, 0),
            Status::Armed { bytes } => (&mut self.armed, *bytes),
            Status::Spooled { bytes, .. } => (&mut self.spooled, *bytes),
            Status::Settled { result, .. } if result.outcome.is_good() => {
                (&mut self.captured, result.artifacts.bytes().unwrap_or(0))
            }
            Status::Settled { .. } => (&mut self.failed, 0),
        }
    }

    /// Targets that may still hold, or come to hold, their profiler.
    pub fn recording(&self) -> u32 {
        self.preparing + self.ready + self.armed
    }

    pub fn unsettled(&self) -> u32 {
        self.recording() + self.spooled
    }
}
