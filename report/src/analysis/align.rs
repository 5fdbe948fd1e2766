//! Lines the hosts' steps up, so that like is compared with like.

use std::collections::BTreeMap;

use crate::Host;
use crate::summary::Step;

/// No verdict rests on fewer steps.
pub(crate) const FEWEST_STEPS: usize = 3;

/// The steps that a set of hosts all hold whole.
#[derive(Default)]
pub(crate) struct Grid<'a> {
    pub rows: Vec<Row<'a>>,
    /// The number of each column's step.
    pub numbers: Vec<i64>,
    /// Whether steps were matched by when they ended, for want of shared numbers.
    pub by_time: bool,
}

pub(crate) struct Row<'a> {
    /// An index into the hosts.
    pub host: usize,
    pub steps: Vec<&'a Step>,
}

/// `shifts_ns` moves each host onto a common clock; where it is short, hosts are taken to be on one.
pub(crate) fn align<'a>(hosts: &'a [Host], shifts_ns: &[i64]) -> Grid<'a> {
    // Without its collectives a host would seem never to wait, and so to be the slow one.
    let collectives = hosts.iter().any(|host| host.summary.facts.collective_ns.is_some());
    let usable = |host: &'a Host| {
        let facts = &host.summary.facts;
        let recorded = |step: &&Step| facts.collective_ns.is_some() && step.begin_ns() < facts.ops_until_ns;
        facts.steps.iter().filter(|step| !collectives || recorded(step)).collect()
    };
    let mut rows: Vec<_> =
        hosts.iter().map(usable).enumerate().map(|(host, steps)| Row { host, steps }).collect();
    rows.retain(|row| !row.steps.is_empty());

    let by_time = rows.iter().any(|row| !hosts[row.host].summary.facts.numbered);
    let mut keyed: Vec<(usize, BTreeMap<i64, &Step>)> = match rows.iter().max_by_key(|row| row.steps.len()) {
        Some(leader) if by_time => {
            rows.iter().map(|row| (row.host, match_ends(leader, row, shifts_ns))).collect()
        }
        _ => rows
            .iter()
            .map(|row| (row.host, row.steps.iter().map(|step| (step.number, *step)).collect()))
            .collect(),
    };

    let mut numbers = held_by(&keyed, keyed.len());
    if numbers.len() < FEWEST_STEPS {
        // A few hosts that recorded some other stretch of the job must not cost the rest their answer.
        let usual = held_by(&keyed, keyed.len() / 2 + 1);
        let mut most = keyed.clone();
        most.retain(|(_, steps)| {
            2 * usual.iter().filter(|key| steps.contains_key(key)).count() > usual.len()
        });
        let shared = held_by(&most, most.len());
        if shared.len() >= FEWEST_STEPS {
            (keyed, numbers) = (most, shared);
        }
    }
    let row = |(host, steps): (usize, BTreeMap<i64, &'a Step>)| Row {
        host,
        steps: numbers.iter().filter_map(|number| steps.get(number).copied()).collect(),
    };
    Grid { rows: keyed.into_iter().map(row).collect(), numbers, by_time }
}

fn held_by(keyed: &[(usize, BTreeMap<i64, &Step>)], hosts: usize) -> Vec<i64> {
    let mut holders = BTreeMap::<i64, usize>::new();
    for number in keyed.iter().flat_map(|(_, steps)| steps.keys()) {
        *holders.entry(*number).or_default() += 1;
    }
    holders.into_iter().filter(|(_, count)| *count >= hosts).map(|(number, _)| number).collect()
}

/// A step's last collective ends at the same moment on every host, so steps end together.
fn match_ends<'a>(leader: &Row, row: &Row<'a>, shifts_ns: &[i64]) -> BTreeMap<i64, &'a Step> {
    let end =
        |row: &Row, step: &Step| step.end_ns.saturating_add(shifts_ns.get(row.host).copied().unwrap_or(0));
    let nearest = |lead: &&Step| {
        let at = end(leader, lead);
        let after = row.steps.partition_point(|step| end(row, step) < at);
        let around = row.steps.iter().skip(after.saturating_sub(1)).take(2);
        let step = around.min_by_key(|step| end(row, step).abs_diff(at))?;
        (end(row, step).abs_diff(at) <= lead.period_ns / 2).then_some((lead.number, *step))
    };
    leader.steps.iter().filter_map(nearest).collect()
}
