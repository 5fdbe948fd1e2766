//! The capture's state as each agent's desired state.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Capture, Phase, Plan, Target};
use crate::link::{AssignedTarget, Assignment, Stage};
use crate::spec::Backend;

/// Clock exchanges that queue behind each other measure the queue, so a large job takes turns.
const SPREAD_PER_TARGET: Duration = Duration::from_micros(250);

impl Capture {
    /// Each agent's assignment, by the agent's name. An agent that has none should be doing nothing for this capture.
    pub fn assignments(&self) -> BTreeMap<&str, Assignment> {
        let (Plan::Probe(window) | Plan::Record(window)) = self.record.plan;
        let stage = match (self.record.phase, self.recording()) {
            (_, Some(recording)) => Stage::Record(recording),
            (Phase::Preparing, _) => Stage::Prepare { spread: self.prepare_spread(), window },
            (Phase::Cancelling, _) => Stage::Cancel,
            _ => return BTreeMap::new(),
        };
        let request = &self.record.request;
        let mut tracer = match self.record.plan {
            Plan::Probe(_) => request.spec.tracer.steps_only(),
            Plan::Record(_) => request.spec.tracer.clone(),
        };
        if request.spec.backend == Backend::Pathways {
            tracer.advanced.extend(request.spec.hosts.for_pathways());
        }
        let blank = Assignment {
            capture: request.id.clone(),
            round: self.record.round,
            stage,
            targets: Vec::new(),
            backend: request.spec.backend,
            tracer,
            logdir: request.logdir.clone(),
            session: request.session.clone(),
            dry_run: request.dry_run,
            job: request.spec.job.to_string(),
            size: self.targets.tally().expected,
        };
        // Captured targets stay, so that their agents repeat their summaries to a new coordinator.
        let is_assigned = |(_, target): &(u32, &Target)| {
            target.has_trace() || target.status.result().is_none() && !self.is_submitted()
        };
        let mut assignments = BTreeMap::new();
        for (index, Target { expected, .. }) in (0..).zip(self.targets()).filter(is_assigned) {
            let assignment = assignments.entry(expected.agent.as_str()).or_insert_with(|| blank.clone());
            assignment.targets.push(AssignedTarget {
                name: expected.name.clone(),
                addresses: expected.addresses.clone(),
                index,
                rank: expected.rank,
                slice: expected.slice,
            });
        }
        assignments
    }

    /// Whether the capture holds its targets' profilers or may still need them.
    pub fn needs_profilers(&self) -> bool {
        let tally = self.targets.tally();
        self.record.request.records()
            && self.record.phase < Phase::Finalizing
            && (self.record.hold || tally.recording() > 0 || tally.captured + tally.spooled == 0)
    }

    pub(super) fn prepare_spread(&self) -> Duration {
        SPREAD_PER_TARGET * self.targets.tally().expected
    }
}
