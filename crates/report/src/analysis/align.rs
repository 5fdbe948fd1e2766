//! Lines the hosts' steps up, so that like is compared with like.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sliceprof_core::statistics::median;
pub(crate) use sliceprof_trace::summary::MIN_STEPS;
use sliceprof_trace::summary::{Step, Summary};

use super::job::Host;
use crate::step_times::StepTimes;

/// The steps that a set of hosts all hold whole, in order of time.
#[derive(Default)]
pub(crate) struct Grid<'a> {
    /// In the order of the hosts.
    pub rows: Vec<Row<'a>>,
    /// The number of each column's step.
    pub numbers: Vec<i64>,
    /// Whether steps were matched by when they ended, for want of shared run ids or numbers.
    pub by_time: bool,
    pub times: StepTimes,
}

pub(crate) struct Row<'a> {
    /// An index into the hosts.
    pub host: usize,
    pub steps: Vec<&'a Step>,
}

/// A host's steps, each with a key that is the same for the same step on every host.
type Keys<'k, 'a> = &'k dyn Fn(usize) -> BTreeMap<i64, &'a Step>;

pub(crate) fn align(hosts: &[Host]) -> Grid<'_> {
    let summary = |host: usize| &hosts[host].summary;
    // Without its collectives a host would seem never to wait, and so to be the slow one.
    let stepping = (0..hosts.len()).filter(|host| !summary(*host).steps.is_empty());
    let joins = stepping.clone().filter(|host| summary(*host).collective_ns.is_some());
    let usable: Vec<_> = if joins.clone().next().is_some() { joins.collect() } else { stepping.collect() };
    let Some(leader) = usable.iter().copied().max_by_key(|host| summary(*host).steps.len()) else {
        return Grid::default();
    };

    let by = |applies: fn(&Summary) -> bool, key: &dyn Fn(&Step) -> i64| {
        let keyed = |host: usize| summary(host).steps.iter().map(|step| (key(step), step)).collect();
        usable.iter().all(|host| applies(summary(*host))).then(|| shared(&usable, &keyed))
    };
    // Hosts that run ahead may disagree on which of a step's runs is its last.
    let (runs, first) =
        (i64::from(summary(leader).loop_stats().runs_per_step.max(1)), summary(leader).steps[0].run_id);
    let run = |step: &Step| step.run_id.wrapping_sub(first).wrapping_add(runs / 2).div_euclid(runs);
    let by_run = by(|summary| summary.loop_stats().has_run_ids, &run).unwrap_or_default();
    let by_number = by(|summary| summary.numbered, &|step| step.number).unwrap_or_default();
    let size = |grid: &Grid| grid.rows.len() * grid.numbers.len();
    // Where the two keys disagree, the right one is that by which steps end together.
    let merit =
        |grid: &Grid| (grid.rows.len(), grid.numbers.len() >= MIN_STEPS, Reverse(grid.misfit_ns(hosts)));
    let by_key = if merit(&by_run) > merit(&by_number) { by_run } else { by_number };
    // Numbers that do not meet show different stretches of the job, whatever the clocks say.
    if size(&by_key) * 2 >= usable.len() * summary(leader).steps.len() && by_key.rows.len() == usable.len()
        || usable.iter().all(|host| summary(*host).numbered)
    {
        return by_key.finish(hosts);
    }
    let by_time = shared(&usable, &|host| match_ends(&hosts[leader], &hosts[host]));
    if size(&by_key) >= size(&by_time) { by_key } else { Grid { by_time: true, ..by_time } }.finish(hosts)
}

/// Keys are made anew for each use, since those of thousands of hosts would outweigh their steps.
fn shared<'a>(hosts: &[usize], keyed: Keys<'_, 'a>) -> Grid<'a> {
    let mut hosts = hosts.to_vec();
    let mut keys = held_by(&hosts, keyed, hosts.len());
    if keys.len() < MIN_STEPS {
        // A few hosts that recorded some other stretch of the job must not cost the rest their answer.
        let usual = held_by(&hosts, keyed, hosts.len() / 2 + 1);
        let mut most = hosts.clone();
        most.retain(|host| {
            2 * keyed(*host).keys().filter(|key| usual.binary_search(key).is_ok()).count() > usual.len()
        });
        let shared = held_by(&most, keyed, most.len());
        if shared.len() >= MIN_STEPS {
            (hosts, keys) = (most, shared);
        }
    }
    let first = hosts.first().map(|host| keyed(*host)).unwrap_or_default();
    keys.sort_by_key(|key| first.get(key).map(|step| step.end_ns));
    let row = |host: usize| {
        let (own, mut steps) = (keyed(host), Vec::with_capacity(keys.len()));
        steps.extend(keys.iter().filter_map(|key| own.get(key).copied()));
        Row { host, steps }
    };
    Grid { rows: hosts.into_iter().map(row).collect(), numbers: keys, ..Grid::default() }
}

/// The keys that at least so many of these hosts have, in order.
fn held_by(hosts: &[usize], keyed: Keys, least: usize) -> Vec<i64> {
    let mut holders = BTreeMap::<i64, usize>::new();
    for key in hosts.iter().flat_map(|host| keyed(*host).into_keys()) {
        *holders.entry(key).or_default() += 1;
    }
    holders.into_iter().filter(|(_, count)| *count >= least).map(|(key, _)| key).collect()
}

/// A step's last collective ends at the same moment on every host, so steps end together. In a pipeline, or
/// with wrong clocks, they end a steady offset apart.
fn match_ends<'a>(leader: &Host, host: &'a Host) -> BTreeMap<i64, &'a Step> {
    let end = |host: &Host, step: &Step| host.on_common_clock(step.end_ns);
    let (leads, steps) = (&leader.summary.steps, &host.summary.steps);
    let nearest = |lead: &Step, offset_ns: i64| {
        let at = end(leader, lead).saturating_add(offset_ns);
        let after = steps.partition_point(|step| end(host, step) < at);
        let around = steps.iter().skip(after.saturating_sub(1)).take(2);
        let step = around.min_by_key(|step| end(host, step).abs_diff(at))?;
        (end(host, step).abs_diff(at) <= lead.period_ns.min(step.period_ns) / 2).then_some(step)
    };
    let offset = |lead: &Step| Some(end(host, nearest(lead, 0)?).saturating_sub(end(leader, lead)));
    let offset_ns = median(leads.iter().filter_map(offset).map(|ns| ns as f64)).unwrap_or(0.0) as i64;
    (0..).zip(leads).filter_map(|(place, lead)| Some((place, nearest(lead, offset_ns)?))).collect()
}

impl Grid<'_> {
    pub fn row_of(&self, host: usize) -> Option<usize> {
        self.rows.binary_search_by_key(&host, |row| row.host).ok()
    }

    /// How far apart the hosts end the first step.
    fn misfit_ns(&self, hosts: &[Host]) -> u64 {
        let end = |row: &Row| Some(hosts[row.host].on_common_clock(row.steps.first()?.end_ns));
        let ends = || self.rows.iter().filter_map(end);
        ends().max().zip(ends().min()).map_or(u64::MAX, |(last, first)| last.abs_diff(first))
    }

    /// Adds the step times, and the numbers of the host that knows them best. An estimate is never too low.
    fn finish(mut self, hosts: &[Host]) -> Self {
        let doubt = |row: &&Row| {
            let summary = &hosts[row.host].summary;
            (!summary.loop_stats().has_numbers, !summary.numbered, row.steps.first().map(|step| step.number))
        };
        if let Some(best) = self.rows.iter().min_by_key(doubt) {
            self.numbers = best.steps.iter().map(|step| step.number).collect();
        }
        Self { times: self.step_times(hosts), ..self }
    }

    /// Where the hosts share no steps, the pace of the one with most.
    fn step_times(&self, hosts: &[Host]) -> StepTimes {
        if self.numbers.is_empty() {
            let steps = hosts.iter().map(|host| &host.summary.steps).max_by_key(|steps| steps.len());
            return steps.map(|steps| StepTimes::of(steps)).unwrap_or_default();
        }
        let column = |column: usize| {
            let steps = || self.rows.iter().map(move |row| row.steps[column]);
            // What only one host does between two steps is a pause, not a loop of the job's.
            let interrupted = steps().filter(|step| step.holds_another_loop()).count() * 2 > self.rows.len();
            (median(steps().map(|step| step.period_ns as f64)).unwrap_or(0.0), interrupted)
        };
        let (periods, interrupted) = (0..self.numbers.len()).map(column).unzip();
        StepTimes::new(periods, interrupted)
    }
}
