//! Tells which hosts do the same work, and so can be held against each other.

use std::collections::HashMap;

use sliceprof_trace::names;
use sliceprof_trace::summary::{CostCategory, Cutoffs, Summary};

use super::align::Grid;
use super::job::Host;

/// Hosts beyond so many roles join the last, which keeps the search linear.
const MAX_ROLES: usize = 64;

/// A number for each row, counted from 0 in order of appearance. `stated` has one for each host, or none.
pub(super) fn infer(hosts: &[Host], grid: &Grid, stated: &[usize]) -> Vec<usize> {
    if !stated.is_empty() {
        let mut numbers = HashMap::new();
        let number = |host: usize| {
            let next = numbers.len();
            *numbers.entry(stated[host]).or_insert(next)
        };
        return grid.rows.iter().map(|row| row.host).map(number).collect();
    }
    let summary: Vec<_> = grid.rows.iter().map(|row| &hosts[row.host].summary).collect();
    let staged = is_pipeline(&summary);
    let mut first_of_each: Vec<Work> = Vec::new();
    let role = |summary| {
        let work = Work::of(summary, staged);
        let known =
            first_of_each.iter().position(|other| other.is_like(&work, grid.times.step_ns.unwrap_or(0.0)));
        known.unwrap_or_else(|| {
            if first_of_each.len() < MAX_ROLES {
                first_of_each.push(work);
            }
            first_of_each.len() - 1
        })
    };
    summary.into_iter().map(role).collect()
}

/// XLA also permutes to reshard. In a pipeline the stages are of one size, and wait for each other in the permutes.
fn is_pipeline(hosts: &[&Summary]) -> bool {
    let collectives = hosts
        .iter()
        .flat_map(|summary| &summary.costs)
        .filter(|cost| cost.category() == CostCategory::Collective);
    let waiting: f64 = collectives.map(|cost| cost.ns_per_step as f64).sum();
    let permuting: f64 = hosts.iter().map(|summary| summary.role.permute_ns_per_step as f64).sum();
    let mut sizes = HashMap::<_, usize>::new();
    hosts.iter().for_each(|summary| *sizes.entry(summary.role.stage).or_default() += 1);
    // A host that is alone in its stage has no peer, so that takes more evidence.
    let least = if sizes.len() == hosts.len() { 0.5 } else { 0.15 };
    !sizes.contains_key(&None)
        && sizes.values().all(|size| size * sizes.len() == hosts.len())
        && permuting >= least * waiting
}

struct Work<'a> {
    programs: &'a [String],
    point_to_point: u64,
    stage: Option<u32>,
    ops: HashMap<&'a str, f64>,
    /// The most that an op can take which is not listed.
    unlisted_ns: f64,
}

impl<'a> Work<'a> {
    fn of(summary: &'a Summary, staged: bool) -> Self {
        let role = &summary.role;
        let costs = summary.costs.iter().filter(|cost| cost.category() == CostCategory::Device);
        let ops = costs.filter(|cost| !names::is_control_flow(&cost.name));
        Self {
            programs: &role.programs,
            point_to_point: role.point_to_point,
            stage: role.stage.filter(|_| staged),
            ops: ops.map(|cost| (cost.name.as_str(), cost.ns_per_step as f64)).collect(),
            unlisted_ns: Cutoffs::typical([&summary.costs[..]].into_iter()).get(CostCategory::Device),
        }
    }

    /// A slow host does what its peers do, and more. In another role each does something that the other does not.
    fn is_like(&self, other: &Self, step_ns: f64) -> bool {
        let lacks_main =
            |a: &Self, b: &Self| a.programs.first().is_some_and(|main| !b.programs.contains(main));
        let differs = |a: &Self, b: &Self| lacks_main(a, b) || a.does_more_than(b, step_ns);
        (self.point_to_point, self.stage) == (other.point_to_point, other.stage)
            && !(differs(self, other) && differs(other, self))
    }

    fn does_more_than(&self, other: &Self, step_ns: f64) -> bool {
        let is_own =
            |(op, ns): &(&&str, &f64)| other.ops.get(**op).unwrap_or(&other.unlisted_ns) * 4.0 < **ns;
        let own: f64 = self.ops.iter().filter(is_own).map(|(_, ns)| ns).sum();
        own >= 0.2 * self.ops.values().sum::<f64>() && own > 0.04 * step_ns
    }
}
