//! What the user can tell the analysis: which loop, which hosts are peers, and what a healthy run looks like.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::analysis::align::MIN_STEPS;
use crate::analysis::{Healthy, Verdict};
use crate::compare::likeness;
use crate::report::HostReport;
use crate::words::{clip, natural_order};
use crate::{Error, Recording, Report};

/// Groups of ranks, as in `0-3,4-7`. A plus sign joins ranks that are not neighbours: `0+2,1+3`.
#[derive(Debug, Clone)]
pub struct Peers(Vec<(RangeInclusive<u32>, usize)>);

impl FromStr for Peers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        let mut ranges = Vec::new();
        for (group, parts) in text.split(',').enumerate() {
            for part in parts.split('+') {
                let unknown = || {
                    format!("{:?} is no rank or range of ranks; give groups such as 0-3,4-7", clip(part, 40))
                };
                ranges.push((range(part).ok_or_else(unknown)?, group));
            }
        }
        ranges.sort_by_key(|(range, _): &(RangeInclusive<u32>, _)| *range.start());
        match ranges.windows(2).find(|pair| pair[1].0.start() <= pair[0].0.end()) {
            Some(pair) => Err(format!("rank {} is named twice; give each rank one group", pair[1].0.start())),
            None => Ok(Self(ranges)),
        }
    }
}

impl Recording {
    /// Hosts that no group names are one more group. Without a manifest, a host's rank is its place by name.
    pub fn set_peers(&mut self, peers: &Peers) -> Result<(), Error> {
        let mut names: Vec<_> = self
            .hosts
            .iter()
            .map(|host| &host.name)
            .chain(self.unreadable.iter().map(|file| &file.host))
            .collect();
        names.sort_by_cached_key(|name| natural_order(name));
        let places: HashMap<_, u32> = names.into_iter().zip(0..).collect();
        let ranks: Vec<_> = self.hosts.iter().map(|host| host.rank.unwrap_or(places[&host.name])).collect();

        let listed = self
            .session
            .manifest()
            .ok()
            .flatten()
            .map(|manifest| manifest.targets.iter().map(|target| target.rank).collect());
        let all: BTreeSet<u32> = listed.unwrap_or_else(|| places.values().copied().collect());
        let (first, last) = (all.first().copied().unwrap_or(0), all.last().copied().unwrap_or(0));
        let mut ends = peers.0.iter().flat_map(|(range, _)| [*range.start(), *range.end()]);
        if let Some(rank) = ends.find(|rank| !(first..=last).contains(rank)) {
            return Err(Error::NoSuchRank { session: self.session.path().into(), rank, first, last });
        }
        let group = |rank: &u32| {
            let begun = &peers.0[..peers.0.partition_point(|(range, _)| range.start() <= rank)];
            begun.last().filter(|(range, _)| range.contains(rank)).map_or(usize::MAX, |(_, group)| *group)
        };
        self.known.roles = ranks.iter().map(group).collect();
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
            let [compute_ns, wait_ns, rest_ns] =
                [twin.compute_ms?, twin.collective_wait_ms?, twin.other_ms?].map(|ms| ms * 1e6);
            Some(Healthy { compute_ns, wait_ns, rest_ns })
        };
        let healthy = |(twin, host): (Option<&HostReport>, &HostReport)| {
            let lacking = || {
                format!(
                    "{} has no steps of {}; give a run with every host",
                    baseline.session,
                    clip(&host.host, 64)
                )
            };
            twin.and_then(parts).ok_or_else(|| Error::Baseline(lacking()))
        };
        let twins = likeness::twins(baseline, &report);
        self.known.baseline = twins.into_iter().zip(&report.hosts).map(healthy).collect::<Result<_, _>>()?;
        self.notes.push(format!("Each host is held against itself in {}.", clip(&baseline.session, 300)));
        Ok(())
    }

    pub(crate) fn check_loop(&self, name: &str) -> Result<(), Error> {
        let summary = || self.hosts.iter().map(|host| &host.summary);
        if summary().any(|summary| summary.source.is_some()) {
            return Ok(());
        }
        let known: BTreeSet<_> = summary()
            .flat_map(|summary| &summary.loop_stats().other_loops)
            .map(|known| clip(known, 64))
            .collect();
        let others = match known.into_iter().take(12).collect::<Vec<_>>().join(", ") {
            known if known.is_empty() => "It has no step marker and no repeating program".into(),
            known => format!("Its markers and programs are: {known}"),
        };
        Err(Error::NoSuchLoop { session: self.session.path().into(), name: name.into(), others })
    }
}
