//! The first pass over a trace: what ran on the devices, and what the host's loop did to make it run.

mod cycles;
mod devices;
mod runs;
mod threads;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub(super) use runs::{Program, Run};

use super::Device;
use crate::Error;
use crate::events::{Contents, Trace};

/// Of each sort of event no more are kept: it is a step every 10 ms for over two minutes.
pub(super) const MAX_KEPT: usize = 1 << 14;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Mark {
    pub number: Option<i64>,
    pub start_ns: i64,
    pub end_ns: i64,
}

/// Host events of one name, in order. None lies inside another.
#[derive(Debug, Default)]
pub(super) struct Marks {
    /// The thread of the first.
    pub line_id: i64,
    pub marks: Vec<Mark>,
}

#[derive(Default)]
pub(super) struct DeviceRuns {
    pub programs: Vec<Program>,
    /// The events of its `Steps` line.
    pub steps: Vec<Mark>,
    /// Whether XProf has been over that line. Until then it has an event for every program run.
    pub is_grouped: bool,
}

#[derive(Default)]
pub(super) struct Prepass {
    /// One for each accelerator, in the order of their planes; on a CPU, one for all devices.
    pub devices: Vec<DeviceRuns>,
    /// Step markers, by name.
    pub markers: BTreeMap<String, Marks>,
    /// Dispatches, by the function that they launch.
    pub launches: BTreeMap<String, Marks>,
    /// When the host enqueued the TPU run with this flow id.
    pub enqueued: HashMap<i64, i64>,
    /// When Python got a result.
    pub fetches: Vec<i64>,
    /// When a batch was handed to the devices, and by which thread.
    pub puts: Vec<(i64, i64)>,
    /// The global ids of the CPU devices.
    pub cpu_devices: BTreeSet<i64>,
    /// When there were ops, and when there were ops, markers or launches.
    pub ops: TimeRange,
    pub activity: TimeRange,
    /// When the Python package began the trace. It lets the devices finish first, and again before it stops.
    pub drained_ns: Option<i64>,
    /// From this time on, some events were not kept.
    pub overflow_ns: Option<i64>,
}

/// From the start of the first of some events to the end of the last.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct TimeRange(pub Option<(i64, i64)>);

impl TimeRange {
    #[inline]
    pub fn add(&mut self, start_ns: i64, end_ns: i64) {
        let (from, until) = self.0.get_or_insert((start_ns, end_ns));
        (*from, *until) = (start_ns.min(*from), end_ns.max(*until));
    }
}

impl Prepass {
    pub fn of(trace: &mut Trace, contents: &Contents, device: Device) -> Result<Self, Error> {
        let mut prepass = Self::default();
        for plane in &contents.planes {
            devices::read(trace, plane, &mut prepass)?;
        }
        threads::read(trace, contents, device, &mut prepass)?;

        if let Some((from, until)) = prepass.ops.0 {
            prepass.activity.add(from, until);
        }
        let limit = prepass.overflow_ns.unwrap_or(i64::MAX);
        for marks in prepass.markers.values_mut().chain(prepass.launches.values_mut()) {
            marks.marks.retain(|mark| mark.end_ns <= limit);
            outermost(&mut marks.marks);
        }
        for device in &mut prepass.devices {
            outermost(&mut device.steps);
            device.programs.iter_mut().for_each(|program| program.runs.retain(|run| run.end_ns <= limit));
            device.programs = runs::tidy(std::mem::take(&mut device.programs));
            let runs = device.programs.iter_mut().flat_map(|program| &mut program.runs);
            // A TPU's runs are told to be cut by their length, which the first one's wait for its peers upsets.
            let was_idle =
                prepass.drained_ns.zip(prepass.ops.0).is_some_and(|(drained, (from, _))| drained < from);
            runs.filter(|run| was_idle && run.id.is_some() && run.ops == 0)
                .for_each(|run| run.is_cut = false);
        }
        prepass.fetches.sort_unstable();
        prepass.puts.sort_unstable();
        Ok(prepass)
    }

    fn overflow(&mut self, at_ns: i64) {
        self.overflow_ns = Some(self.overflow_ns.map_or(at_ns, |known| known.min(at_ns)));
    }
}

impl Mark {
    pub fn length(&self) -> u64 {
        self.end_ns.abs_diff(self.start_ns)
    }
}

/// The one of these ordered marks that holds an instant.
pub(super) fn holding(marks: &[Mark], at_ns: i64) -> Option<usize> {
    let index = marks.partition_point(|mark| mark.start_ns <= at_ns).checked_sub(1)?;
    (at_ns <= marks[index].end_ns).then_some(index)
}

/// JAX records a dispatch twice, one inside the other, and several threads may mark one step.
fn outermost(marks: &mut Vec<Mark>) {
    marks.sort_by_key(|mark| (mark.start_ns, std::cmp::Reverse(mark.end_ns)));
    marks.dedup_by(|next, kept| {
        let overlaps = next.number.is_some() && next.number == kept.number && next.start_ns < kept.end_ns;
        let is_same = next.end_ns <= kept.end_ns || overlaps;
        if is_same {
            kept.end_ns = kept.end_ns.max(next.end_ns);
        }
        is_same
    });
}
