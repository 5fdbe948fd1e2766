//! The processes of a job's current attempt, as each last reported.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use super::report::{End, Report, Stage, report_interval};
use super::tuning::SILENCE;
use crate::RefInstant;

const MAX_UNRANKED: usize = 1 << 18;

pub(super) struct Member {
    pub agent: String,
    pub host: String,
    pub began: RefInstant,
    /// When it reached its stage.
    pub arrived: RefInstant,
    pub heard: RefInstant,
    pub report: Report,
}

impl Member {
    /// How it ended, and when.
    pub fn end(&self) -> Option<(&End, RefInstant)> {
        self.report.end.as_ref().map(|end| (end, self.heard - end.age))
    }
}

#[derive(Default)]
pub(super) struct Members {
    pub size: u32,
    pub ranks: BTreeMap<u32, Member>,
    /// Those whose devices are not up yet, by agent and process.
    unranked: BTreeMap<(String, u64), Member>,
    /// The processes of the attempt before. Their agents may linger, and go on reporting them.
    retired: HashSet<u64>,
}

impl Members {
    pub fn insert(&mut self, mut member: Member) {
        let (agent, process) = (member.agent.clone(), member.report.process);
        self.size = member.report.stage.size().unwrap_or(self.size);
        let earlier = self.unranked.remove(&(agent.clone(), process));
        if member.report.stage != Stage::Command {
            let own = self.unranked.range((agent.clone(), 0)..=(agent.clone(), u64::MAX));
            let command =
                own.filter(|(_, other)| other.report.stage == Stage::Command).map(|(key, _)| key.clone());
            Vec::from_iter(command).iter().for_each(|key| drop(self.unranked.remove(key)));
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier.report.stage == member.report.stage) {
            member.arrived = earlier.arrived;
        }
        if let Stage::Rank { rank, .. } = member.report.stage {
            self.ranks.insert(rank, member);
        } else if self.unranked.len() < MAX_UNRANKED {
            self.unranked.insert((agent, process), member);
        }
    }

    /// Clears the ranks for the next attempt. Live processes that have no rank yet stay, since they may be part of it.
    pub fn retire(&mut self, now: RefInstant) {
        let silence = self.silence();
        let is_over =
            |_: &_, member: &mut Member| member.report.end.is_some() || now.since(member.heard) > silence;
        let over = self.unranked.extract_if(.., is_over).map(|(_, member)| member);
        self.retired =
            std::mem::take(&mut self.ranks).into_values().chain(over).map(|it| it.report.process).collect();
    }

    pub fn forget_unranked(&mut self, agent: &str) {
        self.unranked.extract_if((agent.into(), 0)..=(agent.into(), u64::MAX), |_, _| true).for_each(drop);
    }

    pub fn is_retired(&self, process: u64) -> bool {
        self.retired.contains(&process)
    }

    pub fn knows(&self, agent: &str, report: &Report) -> bool {
        let holder = report.stage.rank().and_then(|rank| self.ranks.get(&rank));
        holder.is_some_and(|holder| holder.report.process == report.process)
            || self.unranked.contains_key(&(agent.into(), report.process))
    }

    pub fn all(&self) -> impl Iterator<Item = &Member> {
        self.ranks.values().chain(self.unranked.values())
    }

    pub fn is_live(&self, now: RefInstant, member: &Member) -> bool {
        member.report.end.is_none() && now.since(member.heard) <= self.silence()
    }

    pub fn live(&self, now: RefInstant) -> impl Iterator<Item = &Member> {
        self.all().filter(move |member| self.is_live(now, member))
    }

    pub fn live_ranks(&self, now: RefInstant) -> impl Iterator<Item = (u32, &Member)> {
        self.ranks
            .iter()
            .map(|(rank, member)| (*rank, member))
            .filter(move |(_, member)| self.is_live(now, member))
    }

    /// In a synchronous job every rank takes the same steps, so the lowest speaks for all.
    pub fn lead(&self, now: RefInstant) -> Option<&Member> {
        self.live_ranks(now).next().map(|(_, member)| member)
    }

    pub fn have_all_reported_within(&self, now: RefInstant, span: Duration) -> bool {
        self.live_ranks(now).all(|(_, member)| now.since(member.heard) <= span)
    }

    pub fn hosts(&self, ranks: &[u32]) -> Vec<String> {
        ranks.iter().filter_map(|rank| Some(self.ranks.get(rank)?.host.clone())).collect()
    }

    pub fn silence(&self) -> Duration {
        SILENCE.max(report_interval(self.size) * 3)
    }
}
