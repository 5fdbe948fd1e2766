//! What bounds a step: compute, memory traffic, copies, communication or the host.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sliceprof_trace::summary::{Resource, Summary};

use super::align::Grid;
use super::job::Host;
use crate::step_times::TypicalStep;
use crate::words::{clip, percent};

/// The step of the host that waits least, since the others wait for it too.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Bound {
    /// The largest of `shares`.
    pub resource: Resource,
    pub share: f64,
    /// The layer, the op or the collective that takes most of that.
    pub most_in: Option<String>,
    /// They add up to 1.
    pub shares: BTreeMap<Resource, f64>,
}

impl Bound {
    /// Unknown where no op was recorded, since idle devices cannot then be told from busy ones.
    pub(super) fn of(hosts: &[Host], grid: &Grid) -> Option<Self> {
        let steps = grid
            .rows
            .iter()
            .filter_map(|row| Some((TypicalStep::of(&row.steps, &grid.times)?, &hosts[row.host].summary)));
        let (step, summary) = steps.min_by(|a, b| a.0.wait_ns.total_cmp(&b.0.wait_ns))?;
        let [memory, copies] =
            [Resource::Memory, Resource::Copies].map(|part| step.compute_ns * part_of_ops(summary, part));
        let times = [
            (Resource::Compute, step.compute_ns - memory - copies),
            (Resource::Memory, memory),
            (Resource::Copies, copies),
            (Resource::Communication, step.wait_ns),
            (Resource::Host, step.rest_ns),
        ];
        let shares =
            times.map(|(resource, ns)| (resource, (1e4 * ns.max(0.0) / step.step_ns.max(1.0)).round() / 1e4));
        let (resource, share) = shares.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let most_in =
            summary.parts.iter().find(|part| part.resource() == resource).map(|part| part.most_in.clone());
        (!summary.parts.is_empty()).then(|| Self { resource, share, most_in, shares: shares.into() })
    }

    /// `bound by communication (53% of a step), most of all in all-gather among 4 devices`
    pub fn words(&self) -> String {
        let most_in = self.most_in.as_ref().map(|place| format!(", most of all in {}", clip(place, 72)));
        let (name, share) = (name(self.resource), percent(self.share));
        format!("bound by {name} ({share} of a step){}", most_in.unwrap_or_default())
    }

    /// `communication 53%, compute 44%, the host 3%`
    pub fn all_shares(&self) -> String {
        let mut shares: Vec<_> = self.shares.iter().filter(|(_, share)| **share >= 0.005).collect();
        shares.sort_by(|a, b| b.1.total_cmp(a.1));
        let shares =
            shares.into_iter().map(|(resource, share)| format!("{} {}", name(*resource), percent(*share)));
        shares.collect::<Vec<_>>().join(", ")
    }

    pub fn advice(&self) -> &'static str {
        match self.resource {
            Resource::Compute => {
                "Do less arithmetic in the largest layers: narrower types, less rematerialisation, better kernels."
            }
            Resource::Memory => {
                "Move fewer bytes for each FLOP: a larger batch on each device, narrower types, fused kernels."
            }
            Resource::Copies => {
                "Avoid moving that data: keep it on the device and in one layout, and donate the step's inputs."
            }
            Resource::Communication => {
                "Shard less, give each device a larger batch, or overlap collectives with compute. A slow link that all \
                 hosts use would look the same: hold the bandwidth against the link's, or give a healthy run as --baseline."
            }
            Resource::Host => {
                "Prefetch batches in a thread, fetch results a step late, and do more in each program."
            }
        }
    }
}

pub(crate) fn name(resource: Resource) -> &'static str {
    match resource {
        Resource::Compute => "compute",
        Resource::Memory => "memory traffic",
        Resource::Copies => "copies",
        Resource::Communication => "communication",
        Resource::Host => "the host",
    }
}

/// Of the time in ops that are not collectives.
pub(crate) fn part_of_ops(summary: &Summary, resource: Resource) -> f64 {
    let ops = || summary.parts.iter().filter(|part| part.resource() != Resource::Communication);
    let own = ops().find(|part| part.resource() == resource).map_or(0, |part| part.ns_per_step);
    own as f64 / ops().map(|part| part.ns_per_step as f64).sum::<f64>().max(1.0)
}
