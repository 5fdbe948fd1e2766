//! Finds the event in which time is lost.

use std::collections::HashMap;

use sliceprof_core::statistics::{mean, median};
use sliceprof_trace::names;
use sliceprof_trace::summary::{Cost, CostCategory, Cutoffs, Device, Summary};

use super::cpu_delay::{CpuDelay, UsualDelays};
use super::finding::{OpOrigin, Side};
use super::samples;
use super::suspect::{Suspect, innermost};
use super::table::StepTable;
use crate::words::clip;

/// So many hosts say what is usual as well as thousands do.
const MAX_SAMPLED: usize = 63;
/// In characters: of a cause, which may hold two functions with their files, and of it within a sentence.
const MAX_CAUSE: usize = 272;
pub(super) const MAX_QUOTED: usize = 120;
pub(super) const DEVICE_COMPUTE: &str = "device compute";
pub(crate) const UNANNOTATED: &str = "unannotated host time";

pub(super) struct Cause {
    pub side: Side,
    pub event: Option<Suspect>,
    pub cpu_delay: Option<CpuDelay>,
}

impl Cause {
    /// `usual`, after what a CPU delay calls for.
    pub fn advice(&self, usual: &str) -> String {
        self.cpu_delay.map_or(usual.into(), |delay| format!("{} {usual}", delay.advice()))
    }

    pub fn origin(&self) -> OpOrigin {
        self.event.as_ref().map(|event| event.origin.clone()).unwrap_or_default()
    }

    /// With an op's scope and line, and short enough for a sentence.
    pub fn quoted(&self) -> String {
        clip(&self.origin().of_op(&self.name()), MAX_QUOTED)
    }

    pub fn name(&self) -> String {
        match (&self.event, self.side) {
            (Some(event), _) => clip(&event.name, MAX_CAUSE),
            (None, Side::Device) => DEVICE_COMPUTE.into(),
            (None, Side::Host) => UNANNOTATED.into(),
        }
    }
}

/// What a step costs a typical one of some hosts.
pub(super) struct TypicalHost<'a> {
    /// By step. Empty without hosts.
    compute_ns: Vec<f64>,
    costs: TypicalCosts<'a>,
    cutoffs: Cutoffs,
    /// Of those hosts that were sampled.
    samples: TypicalCosts<'a>,
    delays: UsualDelays,
}

/// All the time of each name, the part with the devices idle, and its depth.
struct TypicalCosts<'a>(HashMap<(CostCategory, &'a str), [f64; 3]>);

impl<'a> TypicalCosts<'a> {
    fn of(hosts: &[&'a [Cost]]) -> Self {
        let mut costs: HashMap<_, Vec<[f64; 3]>> = HashMap::new();
        for (index, host) in hosts.iter().enumerate() {
            for cost in *host {
                let all = costs
                    .entry((cost.category(), cost.name.as_str()))
                    .or_insert_with(|| vec![[0.0; 3]; hosts.len()]);
                all[index] = [cost.ns_per_step as f64, cost.idle_ns_per_step as f64, cost.depth.into()];
            }
        }
        let typical =
            |all: Vec<[f64; 3]>| [0, 1, 2].map(|part| median(all.iter().map(|ns| ns[part])).unwrap_or(0.0));
        Self(costs.into_iter().map(|(key, all)| (key, typical(all))).collect())
    }

    /// A host event costs the job time only while the devices are idle.
    fn suspect(&self, cost: &Cost, side: Side) -> Suspect {
        let [usual_ns, usual_idle_ns, _] =
            self.0.get(&(cost.category(), cost.name.as_str())).copied().unwrap_or_default();
        let own_ns = cost.ns_per_step as f64;
        let explains_ns = match side {
            Side::Device => own_ns - usual_ns,
            Side::Host => (own_ns - usual_ns).min(cost.idle_ns_per_step as f64 - usual_idle_ns),
        };
        Suspect { usual_ns, ..Suspect::alone(cost, own_ns, explains_ns) }
    }
}

pub(super) fn sample(rows: &[usize]) -> Vec<usize> {
    rows.iter().copied().step_by(rows.len().div_ceil(MAX_SAMPLED).max(1)).collect()
}

impl<'a> TypicalHost<'a> {
    pub fn of(table: &StepTable<'a>, rows: &[usize]) -> Self {
        let rows = sample(rows);
        let compute = |step: usize| median(rows.iter().map(|row| table.cell(*row, step).compute_ns as f64));
        let summaries: Vec<_> = rows.iter().map(|row| table.summary(*row)).collect();
        Self { compute_ns: table.steps().filter_map(compute).collect(), ..Self::without_steps(&summaries) }
    }

    /// Of these hosts, where there is no table of steps.
    pub fn without_steps(hosts: &[&'a Summary]) -> Self {
        let samples = hosts.iter().map(|summary| &summary.samples[..]).filter(|samples| !samples.is_empty());
        Self {
            compute_ns: Vec::new(),
            costs: TypicalCosts::of(&Vec::from_iter(hosts.iter().map(|summary| &summary.costs[..]))),
            cutoffs: Cutoffs::typical(hosts.iter().map(|summary| &summary.costs[..])),
            samples: TypicalCosts::of(&Vec::from_iter(samples)),
            delays: UsualDelays::of(hosts.iter().copied()),
        }
    }

    /// Decides between device and host first: a thread that waits for a slow op is not the cause.
    pub fn explain(&self, table: &StepTable, row: usize, steps: &[usize], lost_ns: f64) -> Cause {
        let computing = |step: &usize| {
            let usual = table.baseline.get(row).map(|healthy| healthy.compute_ns);
            let more =
                table.cell(row, *step).compute_ns as f64 - usual.or(self.compute_ns.get(*step).copied())?;
            Some((more / table.excess_ns[row][*step].max(1.0)).clamp(0.0, 1.0))
        };
        let side =
            if mean(steps.iter().filter_map(computing)) > Some(0.5) { Side::Device } else { Side::Host };
        let mut cause = self.cause(table, row, side, lost_ns);
        // An event's time is a mean, which a few long steps can lift above the typical step.
        if let Some(event) = cause.event.as_mut().filter(|_| steps.len() == table.steps().len()) {
            event.own_ns = event.own_ns.min(table.step_ns);
        }
        cause
    }

    /// The event, the line of Python and the CPU delay that set a host apart.
    pub fn cause(&self, table: &StepTable, row: usize, side: Side, lost_ns: f64) -> Cause {
        self.cause_on(table.summary(row), side, lost_ns, (table.steps().len(), table.step_ns))
    }

    /// The same, for a host with so many steps of this length.
    pub fn cause_on(
        &self,
        summary: &Summary,
        side: Side,
        lost_ns: f64,
        (steps, step_ns): (usize, f64),
    ) -> Cause {
        let sampled = |side| summary.samples.iter().map(move |cost| self.samples.suspect(cost, side));
        // Ops on a CPU share its cores with the compiler, and those that call Python wait out a collection. They
        // are then slow because of the host, whose time counts whether or not they run.
        let stalls_ops = summary.device() == Device::Cpu
            && sampled(Side::Device)
                .any(|sample| samples::is_interruption(&sample) && sample.explains_ns >= 0.7 * lost_ns);
        let (side, measure) = if stalls_ops { (Side::Host, Side::Device) } else { (side, side) };
        let mut event = likeliest(summary.costs.iter().map(|cost| self.suspect(cost, side)), side, lost_ns);
        if side == Side::Host {
            event = samples::refine(event, sampled(measure), lost_ns, steps);
        }
        Cause { side, event, cpu_delay: self.delays.exceeded_by(summary, step_ns, lost_ns) }
    }

    pub fn suspect(&self, cost: &Cost, side: Side) -> Suspect {
        let suspect = self.costs.suspect(cost, side);
        let is_effect = names::is_wait(&cost.name) && cost.idle_ns_per_step < cost.ns_per_step / 2;
        let is_unknown = suspect.usual_ns < self.cutoffs.get(suspect.category)
            && self.cutoffs.may_hide(suspect.category, suspect.own_ns);
        if is_unknown || side == Side::Host && is_effect {
            Suspect { explains_ns: 0.0, ..suspect }
        } else {
            suspect
        }
    }

    /// The host event in which the devices of a typical host are idle.
    pub fn idle_in(&self, lost_ns: f64) -> Option<Suspect> {
        let suspect =
            |((category, name), [own_ns, idle_ns, depth]): (&(CostCategory, &str), &[f64; 3])| Suspect {
                name: (*name).into(),
                origin: OpOrigin::default(),
                category: *category,
                depth: *depth as u32,
                own_ns: *own_ns,
                usual_ns: 0.0,
                explains_ns: *idle_ns,
            };
        likeliest(self.costs.0.iter().map(suspect), Side::Host, lost_ns)
    }
}

/// Of the events that explain about as much as any, the innermost: its parents only hold it.
/// A name that the job chose is preferred to a Python frame, which starts with `$`.
pub(super) fn likeliest(
    suspects: impl Iterator<Item = Suspect>,
    side: Side,
    lost_ns: f64,
) -> Option<Suspect> {
    // A slow chip slows every op a little, and the one that loses most is still worth naming.
    let (categories, enough): (&[_], _) = match side {
        Side::Device => (&[CostCategory::Device], 0.02),
        // An op is idle time only where it waits for a host callback.
        Side::Host => (&[CostCategory::StepThread, CostCategory::Device, CostCategory::OtherThread], 0.3),
    };
    let suspects: Vec<_> = suspects.filter(|suspect| suspect.explains_ns >= enough * lost_ns).collect();
    let category =
        categories.iter().find(|category| suspects.iter().any(|suspect| suspect.category == **category))?;
    let there = || suspects.iter().filter(|suspect| suspect.category == *category);
    let most = there().map(|suspect| suspect.explains_ns).fold(0.0, f64::max);
    let likely = there().filter(|suspect| suspect.explains_ns >= 0.7 * most.min(1.2 * lost_ns)).cloned();
    let vagueness = |name: &str| (name.starts_with('$'), names::is_control_flow(name));
    match side {
        Side::Host => innermost(likely.collect(), vagueness),
        Side::Device => {
            likely.min_by_key(|op| (vagueness(&op.name), -op.explains_ns as i64, op.name.clone()))
        }
    }
}
