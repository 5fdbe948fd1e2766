//! Finds where a slow host spends the time that its peers do not.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::align::{Grid, Row};
use crate::Host;
use crate::statistics::{mean, median};
use crate::summary::Place;

/// So many peers say what is usual as well as thousands do.
const MOST_PEERS: usize = 63;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Side {
    Host,
    Device,
}

pub(crate) struct Cause {
    pub side: Side,
    /// The event, its time per step on this host, and on a typical peer.
    pub event: Option<(String, f64, f64)>,
}

/// What a step costs a healthy host.
pub(crate) struct Usual<'a> {
    compute_ns: Vec<f64>,
    costs: HashMap<(Place, &'a str), f64>,
}

impl<'a> Usual<'a> {
    pub fn of(hosts: &'a [Host], grid: &Grid, peers: &[usize]) -> Self {
        let every = peers.len().div_ceil(MOST_PEERS).max(1);
        let peers: Vec<_> = peers.iter().step_by(every).map(|peer| &grid.rows[*peer]).collect();
        let mut costs: HashMap<_, Vec<f64>> = HashMap::new();
        for (index, peer) in peers.iter().enumerate() {
            for cost in &hosts[peer.host].summary.facts.costs {
                let all =
                    costs.entry((cost.place(), cost.name.as_str())).or_insert_with(|| vec![0.0; peers.len()]);
                all[index] = cost.ns_per_step as f64;
            }
        }
        let compute = |step: usize| median(peers.iter().map(|peer| peer.steps[step].compute_ns as f64));
        Self {
            compute_ns: (0..grid.numbers.len()).map(|step| compute(step).unwrap_or(0.0)).collect(),
            costs: costs.into_iter().map(|(key, all)| (key, median(all).unwrap_or(0.0))).collect(),
        }
    }

    /// Decides between device and host first: a thread that waits for a slow op is not the cause.
    pub fn explain(&self, host: &Host, row: &Row, excess_ns: &[f64], lost_ns: f64) -> Cause {
        let slow_steps = (0..excess_ns.len()).filter(|step| excess_ns[*step] > lost_ns / 2.0);
        let share =
            |step: usize| (row.steps[step].compute_ns as f64 - self.compute_ns[step]) / excess_ns[step];
        let computing = mean(slow_steps.map(|step| share(step).clamp(0.0, 1.0))).unwrap_or(0.0) > 0.5;
        let event = |place| self.event(host, place, lost_ns);
        if computing {
            Cause { side: Side::Device, event: event(Place::Device) }
        } else {
            Cause { side: Side::Host, event: event(Place::StepThread).or_else(|| event(Place::OtherThread)) }
        }
    }

    /// Of the events that explain about as much as any, the innermost: its parents only hold it.
    /// A name that the job chose is preferred to a Python frame, which starts with `$`.
    fn event(&self, host: &Host, place: Place, lost_ns: f64) -> Option<(String, f64, f64)> {
        let costs = host.summary.facts.costs.iter().filter(|cost| cost.place() == place);
        let usual = |name| self.costs.get(&(place, name)).copied().unwrap_or(0.0);
        let events: Vec<_> =
            costs.map(|cost| (&cost.name, cost.ns_per_step as f64, usual(cost.name.as_str()))).collect();
        let most = events.iter().map(|(_, own, usual)| own - usual).fold(0.0, f64::max);
        // A slow chip slows every op a little, and the one that loses most is still worth naming.
        let enough = lost_ns * if place == Place::Device { 0.02 } else { 0.3 };
        let close = events
            .into_iter()
            .filter(|(_, own, usual)| own - usual >= enough.max(0.7 * most.min(1.2 * lost_ns)));
        let rank = |(name, own, usual): &(&String, f64, f64)| {
            (
                name.starts_with('$'),
                is_control_flow(name),
                if place == Place::Device { usual - own } else { *own },
            )
        };
        let best = close.min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal))?;
        Some((best.0.clone(), best.1, best.2))
    }
}

fn is_control_flow(op: &str) -> bool {
    matches!(op.split('.').next(), Some("while" | "conditional" | "cond" | "call"))
}
