//! Adds spans up, step by step and name by name.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cover::{Cover, Watermark, Windows};
use super::names::step_name;
use super::scan::{Role, Span};
use super::{Cost, Device, Facts, Marker, Op, Place, Step};

/// How many names are kept, in the order of [`Place`].
const MOST_COSTS: [(Place, usize); 4] =
    [(Place::Device, 40), (Place::Collective, 8), (Place::StepThread, 16), (Place::OtherThread, 16)];

/// The time of one device, or of the host's threads, step by step.
pub(super) struct Track<'a> {
    windows: Windows,
    wait: Cover,
    /// A GPU computes during collectives, on other streams. Elsewhere this covers collectives too,
    /// as an op may hold them in its body, and the wait is taken off afterwards.
    work: Cover,
    overlaps: bool,
    marker: Option<&'a Marker>,
    /// By activity, then by [`Place`].
    costs: Vec<(Watermark, [u64; 4])>,
    has_collectives: bool,
    ops_until_ns: Option<i64>,
}

impl<'a> Track<'a> {
    pub fn new(steps: Vec<Step>, device: Device, marker: Option<&'a Marker>) -> Self {
        Self {
            wait: Cover::new(steps.len()),
            work: Cover::new(steps.len()),
            windows: Windows::new(steps),
            overlaps: device == Device::Gpu,
            marker,
            costs: Vec::new(),
            has_collectives: false,
            ops_until_ns: None,
        }
    }

    #[inline]
    pub fn add(&mut self, line_id: i64, Span { activity, role, start_ns, end_ns }: Span) {
        if role == Role::Collective {
            self.has_collectives = true;
            self.wait.add(&mut self.windows, start_ns, end_ns);
        }
        if role != Role::Host {
            self.ops_until_ns = self.ops_until_ns.max(Some(end_ns));
            if role != Role::Collective || !self.overlaps {
                self.work.add(&mut self.windows, start_ns, end_ns);
            }
        }
        let place = match role {
            Role::Program => return,
            Role::Compute => Place::Device,
            Role::Collective => Place::Collective,
            Role::Host if self.marker.is_some_and(|marker| marker.line_id == line_id) => Place::StepThread,
            Role::Host => Place::OtherThread,
        };
        if self.costs.len() <= activity {
            self.costs.resize(activity + 1, (Watermark::NONE, [0; 4]));
        }
        let (watermark, costs) = &mut self.costs[activity];
        if let Some(start_ns) = watermark.advance(start_ns, end_ns) {
            let cost = &mut costs[place as usize];
            self.windows.split(start_ns, end_ns, |_, _, from, to| *cost = cost.saturating_add(to - from));
        }
    }

    fn steps(&self) -> impl Iterator<Item = Step> {
        self.windows.steps.iter().enumerate().map(|(index, step)| {
            let (wait_ns, work) = (self.wait.of(index).min(step.period_ns), self.work.of(index));
            let compute_ns = if self.overlaps { work } else { work.saturating_sub(wait_ns) };
            Step { wait_ns, compute_ns, ..*step }
        })
    }

    fn costs<'n>(&self, activities: &'n [Op]) -> BTreeMap<(Place, &'n str), u64> {
        let mut by_name = BTreeMap::new();
        let steps = self.windows.steps.len().max(1) as u64;
        for ((_, costs), activity) in self.costs.iter().zip(activities) {
            let is_marker = self.marker.is_some_and(|marker| marker.name == step_name(&activity.name));
            for (place, _) in
                MOST_COSTS.into_iter().filter(|(place, _)| costs[*place as usize] >= steps && !is_marker)
            {
                let total: &mut u64 = by_name.entry((place, activity.name.as_str())).or_default();
                *total = total.saturating_add(costs[place as usize] / steps);
            }
        }
        by_name
    }
}

/// The tracks of one host taken together. The host is as slow as its slowest device.
#[derive(Default)]
pub(super) struct Totals {
    steps: BTreeMap<i64, (Step, bool)>,
    costs: BTreeMap<(Place, String), u64>,
    collective_ns: Option<u64>,
    /// When the ops end: on the first to stop of the devices that join collectives, and anywhere.
    first_to_stop_ns: Option<i64>,
    last_to_stop_ns: Option<i64>,
}

impl Totals {
    pub fn add_device(&mut self, track: Track, activities: &[Op]) {
        // A device that joins no collective never waits, and says nothing of who is waited for.
        let rank = |step: &Step, joins: bool| (joins, step.busy_ns(), step.compute_ns);
        for step in track.steps() {
            let (kept, joins) = self.steps.entry(step.number).or_insert((step, track.has_collectives));
            let length_ns = kept.length_ns.max(step.length_ns);
            if rank(&step, track.has_collectives) > rank(kept, *joins) {
                (*kept, *joins) = (step, track.has_collectives);
            }
            kept.length_ns = length_ns;
        }
        if track.has_collectives {
            self.first_to_stop_ns = self.first_to_stop_ns.into_iter().chain(track.ops_until_ns).min();
        }
        self.add_costs(&track, activities);
    }

    pub fn add_host(&mut self, track: Track, activities: &[Op]) {
        for step in track.steps() {
            let (kept, _) = self.steps.entry(step.number).or_insert((step, false));
            kept.wait_ns = kept.wait_ns.max(step.wait_ns).min(kept.period_ns);
        }
        self.add_costs(&track, activities);
    }

    fn add_costs(&mut self, track: &Track, activities: &[Op]) {
        self.last_to_stop_ns = self.last_to_stop_ns.max(track.ops_until_ns);
        self.collective_ns = self.collective_ns.max(track.has_collectives.then_some(track.wait.total_ns));
        for ((place, name), cost) in track.costs(activities) {
            let kept = self.costs.entry((place, name.into())).or_default();
            *kept = cost.max(*kept);
        }
    }

    pub fn write(self, facts: &mut Facts) {
        facts.steps = self.steps.into_values().map(|(step, _)| step).collect();
        facts.collective_ns = self.collective_ns;
        facts.ops_until_ns = self.first_to_stop_ns.or(self.last_to_stop_ns).unwrap_or(0);
        let mut costs: Vec<_> = self.costs.into_iter().collect();
        costs.sort_by_key(|(_, cost)| Reverse(*cost));
        let mut room = MOST_COSTS.map(|(_, most)| most);
        for ((place, name), ns_per_step) in costs {
            if let Some(left) = room[place as usize].checked_sub(1) {
                room[place as usize] = left;
                facts.costs.push(Cost { name, place: place.into(), ns_per_step });
            }
        }
    }
}
