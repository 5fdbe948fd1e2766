//! What the user can tell the analysis: which hosts are peers, and what a healthy run looks like.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::analysis::align::MIN_STEPS;
use crate::analysis::{BaselineStep, Verdict};
use crate::compare::likeness;
use crate::error::Mismatch;
use crate::report::HostReport;
use crate::session::manifest;
use crate::words::{clip, natural_order, some_of};
use crate::{Error, Report, SessionSummary};

/// Groups of ranks, as in `0-3,4-7`. A plus sign joins ranks that are not neighbours: `0+2,1+3`.
#[derive(Debug, Clone)]
pub struct Peers(Vec<(RangeInclusive<u32>, usize)>);

#[derive(Debug, thiserror::Error)]
pub enum PeersError {
    #[error("{0:?} is no rank or range of ranks; give groups such as 0-3,4-7")]
    NotARange(String),
    #[error("rank {0} is named twice; give each rank one group")]
    Repeated(u32),
}

impl FromStr for Peers {
    type Err = PeersError;

    fn from_str(text: &str) -> Result<Self, PeersError> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        let mut ranges = Vec::new();
        for (group, parts) in text.split(',').enumerate() {
            for part in parts.split('+') {
                ranges.push((range(part).ok_or_else(|| PeersError::NotARange(clip(part, 40)))?, group));
            }
        }
        ranges.sort_by_key(|(range, _): &(RangeInclusive<u32>, _)| *range.start());
        match ranges.windows(2).find(|pair| pair[1].0.start() <= pair[0].0.end()) {
            Some(pair) => Err(PeersError::Repeated(*pair[1].0.start())),
            None => Ok(Self(ranges)),
        }
    }
}

impl SessionSummary {
    /// Hosts that no group names are one more group. Where nothing states a host's rank, it is its place by name.
    pub fn set_peers(&mut self, peers: &Peers) -> Result<(), Error> {
        let mut names: Vec<_> = self.hosts.iter().map(|host| &host.name).collect();
        names.extend(self.unreadable.iter().map(|file| &file.host));
        names.sort_by_cached_key(|name| natural_order(name));
        let places: HashMap<_, u32> = names.into_iter().zip(0..).collect();
        let ranks: Vec<_> = self.hosts.iter().map(|host| host.rank.unwrap_or(places[&host.name])).collect();

        let listed = manifest(&self.session)
            .map(|manifest| manifest.targets.iter().map(|target| target.rank).collect());
        let all: BTreeSet<u32> = listed.unwrap_or_else(|| places.values().chain(&ranks).copied().collect());
        let (first, last) = (all.first().copied().unwrap_or(0), all.last().copied().unwrap_or(0));
        let mut ends = peers.0.iter().flat_map(|(range, _)| [*range.start(), *range.end()]);
        if let Some(rank) = ends.find(|rank| !(first..=last).contains(rank)) {
            return Err(Error::NoSuchRank { session: self.session.path().into(), rank, first, last });
        }
        let group = |rank: &u32| {
            let begun = &peers.0[..peers.0.partition_point(|(range, _)| range.start() <= rank)];
            begun.last().filter(|(range, _)| range.contains(rank)).map_or(usize::MAX, |(_, group)| *group)
        };
        self.hints.roles = ranks.iter().map(group).collect();
        Ok(())
    }

    pub fn set_baseline(&mut self, baseline: &Report) -> Result<(), Error> {
        let report = self.report();
        // A job that hangs, or shows no steps, has its answer without one.
        if report.verdict == Verdict::Stalled || report.compared_steps.len() < MIN_STEPS {
            return Ok(());
        }
        self.notes.extend(likeness::check(baseline, &report).map_err(Error::Baseline)?);
        let parts = |twin: &HostReport| {
            let [compute_ns, wait_ns, rest_ns] = twin.parts_ms()?.map(|ms| ms * 1e6);
            Some(BaselineStep { compute_ns, wait_ns, rest_ns })
        };
        let healthy = |(twin, host): (Option<&HostReport>, &HostReport)| {
            let missing =
                || Mismatch::MissingHost { session: baseline.session.clone(), host: host.host.clone() };
            twin.and_then(parts).ok_or_else(|| Error::Baseline(missing()))
        };
        let twins = likeness::twins(baseline, &report);
        self.hints.baseline = twins.into_iter().zip(&report.hosts).map(healthy).collect::<Result<_, _>>()?;
        self.notes.push(format!("Each host is held against itself in {}.", clip(&baseline.session, 300)));
        if !baseline.stragglers.is_empty() {
            let late = some_of(&Vec::from_iter(baseline.stragglers.iter().map(|late| &late.host)));
            self.notes.push(format!("The baseline also waits for {late}, and that is taken to be normal."));
        }
        Ok(())
    }
}
