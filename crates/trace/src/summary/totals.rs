//! Takes the tracks of one host together. The host is as slow as its slowest device.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::hlo::Collectives;
use super::op_times::OpTimes;
use super::spans::SpanReader;
use super::track::Track;
use super::{Cost, CostCategory, Step, Summary, Transfer};
use crate::names;
use sliceprof_core::statistics::median;

pub const MAX_TRANSFERS: usize = 32;
/// How many names are kept, in the order of [`CostCategory`].
const MAX_COSTS: [(CostCategory, usize); 4] = [
    (CostCategory::Device, 40),
    (CostCategory::Collective, 8),
    (CostCategory::StepThread, 20),
    (CostCategory::OtherThread, 12),
];

/// The least time that a list of costs still holds in each category. A name that it lacks may be just below.
#[derive(Clone, Copy)]
pub struct Cutoffs([f64; MAX_COSTS.len()]);

impl Cutoffs {
    pub fn of(costs: impl Iterator<Item = (CostCategory, f64)> + Clone) -> Self {
        Self(MAX_COSTS.map(|(category, most)| {
            let mut times: Vec<_> =
                costs.clone().filter(|cost| cost.0 == category).map(|cost| cost.1).collect();
            times.sort_by(|a, b| b.total_cmp(a));
            times.get(most - 1).copied().unwrap_or(0.0)
        }))
    }

    /// In nanoseconds, for a typical one of these hosts.
    pub fn typical<'a>(hosts: impl Iterator<Item = &'a [Cost]>) -> Self {
        let of =
            |costs: &[Cost]| Self::of(costs.iter().map(|cost| (cost.category(), cost.ns_per_step as f64)));
        let all: Vec<_> = hosts.map(of).collect();
        Self(std::array::from_fn(|category| median(all.iter().map(|one| one.0[category])).unwrap_or(0.0)))
    }

    pub fn get(&self, category: CostCategory) -> f64 {
        self.0[category as usize]
    }

    /// Whether a name that takes this long elsewhere could take nearly as long here, and not be listed.
    pub fn may_hide(&self, category: CostCategory, time: f64) -> bool {
        time < 4.0 * self.get(category)
    }
}

#[derive(Default)]
pub(super) struct Totals {
    /// Each step as its slowest device has it, and whether that device joins collectives.
    steps: Vec<(Step, Option<bool>)>,
    /// The steps that every device recorded.
    recorded: Range<usize>,
    /// The three times of a [`Cost`], and its depth.
    costs: BTreeMap<(CostCategory, String), ([u64; 3], u32)>,
    pub samples: Vec<Cost>,
    /// Of the busiest device.
    pub op_times: OpTimes,
    /// The main program's collectives on each device: its id, the op, and the time of transfer per step.
    transfers: Vec<(i64, String, u64)>,
    main_program: Option<u64>,
    collective_ns: Option<u64>,
    ops_until_ns: Option<i64>,
}

impl Totals {
    pub fn new(steps: &[Step], main_program: Option<u64>) -> Self {
        let steps: Vec<_> = steps.iter().map(|step| (*step, None)).collect();
        Self { recorded: 0..steps.len(), steps, main_program, ..Self::default() }
    }

    /// Adds a track that has ops. `id` is the device's in the whole job. A CPU's track holds several `devices`.
    pub fn add_device(&mut self, track: &Track, id: Option<i64>, devices: usize, reader: &SpanReader) {
        // A device that joins no collective never waits, and says nothing of who is waited for.
        let rank = |step: &Step, joins: Option<bool>| (joins, step.busy_ns(), step.compute_ns);
        for (step, kept) in track.steps().zip(&mut self.steps) {
            if rank(&step, Some(track.has_collectives)) > rank(&kept.0, kept.1) {
                *kept = (step, Some(track.has_collectives));
            }
        }
        // A stream whose events begin late or stop early would only seem to have had nothing to do.
        for sort in 0..2 {
            let has = |step: &[bool; 2]| step[sort];
            if let Some((first, last)) =
                track.recorded.iter().position(has).zip(track.recorded.iter().rposition(has))
                && last - first >= 2
                && track.recorded[first..=last].iter().all(has)
            {
                self.recorded = self.recorded.start.max(first)..self.recorded.end.min(last + 1);
            }
        }
        let steps = self.counted_steps();
        for (time, op) in track.costs.iter().zip(&reader.activities) {
            if let Some((id, quick_ns)) =
                id.zip(time.quick_ns()).filter(|_| Some(op.program) == self.main_program)
            {
                self.transfers.push((id, op.name.clone(), (quick_ns * time.calls as f64) as u64 / steps));
            }
        }
        let op_times = OpTimes::of(track, &reader.activities, devices, &reader.stretches);
        if op_times.is_busier_than(&self.op_times) {
            self.op_times = op_times;
        }
        self.ops_until_ns = self.ops_until_ns.max(track.ops_until_ns);
    }

    /// A wait at a barrier counts only as far as the devices were idle.
    pub fn add_barriers(&mut self, host: &Track) {
        for (index, (step, _)) in self.steps.iter_mut().enumerate() {
            step.wait_ns += host.barrier_ns(index).min(step.rest_ns());
        }
    }

    pub fn add_costs(&mut self, track: &Track, reader: &SpanReader, markers: &[&str]) {
        self.collective_ns = self.collective_ns.max(track.has_collectives.then(|| track.collective_ns()));
        let steps = self.counted_steps();
        let mut by_name = BTreeMap::<_, ([u64; 3], u32)>::new();
        for (index, (time, activity)) in track.costs.iter().zip(&reader.activities).enumerate() {
            let is_marker = markers.contains(&names::step_name(&activity.name));
            for (category, _) in MAX_COSTS {
                let ns = time.ns[category as usize];
                if ns[0] >= steps && !is_marker {
                    let (total, depth) = by_name.entry((category, activity.name.as_str())).or_default();
                    let [all, idle] = [0, 1].map(|part| total[part].saturating_add(ns[part] / steps));
                    *total = [all, idle, total[2].max(time.longest_idle_ns.min(ns[1]))];
                    *depth = reader.depths.of(index);
                }
            }
        }
        for ((category, name), cost) in by_name {
            let kept = self.costs.entry((category, name.into())).or_default();
            *kept = cost.max(*kept);
        }
    }

    fn counted_steps(&self) -> u64 {
        self.steps.iter().filter(|(step, _)| !step.holds_another_loop()).count().max(1) as u64
    }

    /// The time of the steps that every device recorded, if that is not all of them.
    pub fn recorded_part(&self) -> Option<Range<i64>> {
        let steps = self.steps.get(self.recorded.clone()).unwrap_or_default();
        let span = steps.first().zip(steps.last()).map(|(first, last)| first.0.begin_ns()..last.0.end_ns);
        (steps.len() < self.steps.len()).then(|| span.unwrap_or_default())
    }

    pub fn write(self, hlo: &Collectives, summary: &mut Summary) -> OpTimes {
        let steps = self.steps.get(self.recorded.clone()).unwrap_or_default();
        summary.steps = steps.iter().map(|(step, _)| *step).collect();
        summary.collective_ns = self.collective_ns;
        summary.ops_until_ns = self.ops_until_ns.unwrap_or(0);
        summary.transfers = self.transfers(hlo);
        summary.samples.clone_from(&self.samples);

        let collectives =
            || self.costs.iter().filter(|((category, _), _)| *category == CostCategory::Collective);
        let point_to_point =
            collectives().map(|((_, name), _)| name).filter(|name| names::is_point_to_point(name));
        let permutes = collectives().filter(|((_, name), _)| names::is_permute(name));
        let role = &mut summary.role;
        role.point_to_point = point_to_point
            .fold(role.point_to_point, |hash, name| hash.rotate_left(5) ^ names::hash(name.as_bytes()));
        role.permute_ns_per_step = permutes.fold(0, |sum: u64, (_, ([ns, ..], _))| sum.saturating_add(*ns));
        role.stage = self.stage(hlo);
        role.job_devices = hlo.devices() as u32;

        // What leaves the devices idle is kept before what only takes long.
        let mut costs: Vec<_> = self.costs.into_iter().collect();
        costs.sort_by_key(|(_, ([all, idle, _], _))| Reverse(idle.saturating_mul(8).saturating_add(*all)));
        let mut room = MAX_COSTS.map(|(_, most)| most);
        for ((category, name), ([ns_per_step, idle_ns_per_step, longest_idle_ns], depth)) in costs {
            if let Some(left) = room[category as usize].checked_sub(1) {
                room[category as usize] = left;
                let category = category.into();
                summary.costs.push(Cost {
                    name,
                    category,
                    ns_per_step,
                    idle_ns_per_step,
                    longest_idle_ns,
                    depth,
                    ..Cost::default()
                });
            }
        }
        summary.costs.sort_by_key(|cost| Reverse(cost.ns_per_step));
        self.op_times
    }

    fn transfers(&self, hlo: &Collectives) -> Vec<Transfer> {
        let mut quickest = BTreeMap::new();
        for (device, op, ns) in &self.transfers {
            // A group of the whole job has no other to be compared with.
            if let Some(group) = hlo.group(op, *device).filter(|group| (group.size as usize) < hlo.devices())
            {
                let kept = quickest.entry((op, group.key)).or_insert(*ns);
                *kept = *ns.min(kept);
            }
        }
        let transfer = |((op, group), ns_per_step)| Transfer { op: String::from(op), group, ns_per_step };
        let mut transfers: Vec<_> = quickest.into_iter().map(transfer).collect();
        transfers.sort_by_key(|transfer| Reverse(transfer.ns_per_step));
        transfers.truncate(MAX_TRANSFERS);
        transfers
    }

    /// A host has a stage only if all its devices have the same. Every host takes the same permute for it.
    fn stage(&self, hlo: &Collectives) -> Option<u32> {
        let permute = self.transfers.iter().map(|(_, op, _)| op).filter(|op| names::is_permute(op)).min()?;
        let stages: BTreeSet<_> =
            self.transfers.iter().map(|(device, ..)| hlo.stage(permute, *device)).collect();
        stages.first().copied().flatten().filter(|_| stages.len() == 1)
    }
}
