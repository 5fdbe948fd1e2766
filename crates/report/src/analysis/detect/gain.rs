//! What mending a slow host would gain. That is its excess, less what the job would wait for all the same.

use sliceprof_core::statistics::{mean, median};
use sliceprof_trace::summary::Step;

use super::LateHost;
use super::late::Late;
use crate::analysis::Side;
use crate::analysis::cause::sample;
use crate::analysis::table::StepTable;

/// For each of `late.slow`, in a mean step of the job.
pub(super) fn of_slow_hosts(table: &StepTable, late: &Late) -> Vec<f64> {
    // By step: the two longest pauses, so that a host's own can be passed over.
    let mut pauses = vec![[(0.0, usize::MAX); 2]; table.steps().len()];
    for host in &late.paused {
        for step in &host.steps {
            let [longest, next] = &mut pauses[*step];
            let pause = (table.excess_ns[host.row][*step], host.row);
            if pause.0 > longest.0 {
                *next = std::mem::replace(longest, pause);
            } else if pause.0 > next.0 {
                *next = pause;
            }
        }
    }
    let gain = |host: &LateHost| {
        let level_ns = host.lost_ns * table.steps().len() as f64 / host.steps.len().max(1) as f64;
        let hidden_ns = table.per_step(|step| {
            let pause = pauses[step].iter().find(|(_, row)| *row != host.row).map_or(0.0, |(ns, _)| *ns);
            if host.steps.binary_search(&step).is_ok() { pause.min(level_ns) } else { 0.0 }
        });
        let lost_ns = match host.cause.side {
            Side::Host if !late.at_barrier => {
                host.lost_ns.min(over_cycles(table, host.row).unwrap_or(f64::MAX))
                    - bubble_ns(table, host.row)
            }
            _ => host.lost_ns,
        };
        (lost_ns - hidden_ns).clamp(0.0, table.step_ns)
    };
    late.slow.iter().map(gain).collect()
}

/// A slow reader refills its queue while another loop runs, and holds nobody up until that is used. So this is the
/// mean excess over a cycle from one such interruption to the next, if there is any.
fn over_cycles(table: &StepTable, row: usize) -> Option<f64> {
    let (grid, peers) = (table.grid, sample(&table.peers[table.roles[row]]));
    let columns = grid.numbers.len();
    let mut interruptions = (0..columns).filter(|column| grid.times.interrupted[*column]);
    let first = interruptions.next()?;
    let cycle =
        interruptions.find(|next| !grid.times.interrupted[next - 1]).map_or(columns, |next| next - first);
    let excess = |column: usize| {
        let busy = |row: &usize| Step::busy_ns(grid.rows[*row].steps[column]) as f64;
        Some((busy(&row) - median(peers.iter().filter(|peer| **peer != row).map(busy))?).max(0.0))
    };
    mean((0..cycle).filter_map(|phase| mean((phase..columns).step_by(cycle).filter_map(excess))))
}

/// A stage waits for the one before it. A host that comes late has only done some of that waiting elsewhere.
fn bubble_ns(table: &StepTable, row: usize) -> f64 {
    let permuting = |row: usize| table.summary(row).role.permute_ns_per_step;
    let peers = table.peers[table.roles[row]].iter().filter(|peer| **peer != row && table.members.len() > 1);
    peers.map(|peer| permuting(*peer)).min().map_or(0.0, |usual| usual.saturating_sub(permuting(row)) as f64)
}
