//! The first pass over a trace: what ran on the devices, and what the host's loop did to make it run.

mod cycles;
mod devices;
mod read;
mod runs;
mod threads;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

pub(super) use self::runs::{Program, Run, are_minor};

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
    pub device: super::Device,
    /// The functions whose runs and launches are not kept, so as to leave room for those of the step.
    ignored: HashSet<String>,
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

impl Prepass {
    /// From the first op to the last, for each device that runs programs.
    pub fn device_ns(&self) -> f64 {
        let accelerators = self.devices.iter().filter(|device| !device.programs.is_empty()).count();
        let (from, until) = self.ops.0.unwrap_or_default();
        until.abs_diff(from) as f64 * accelerators.max(self.cpu_devices.len()) as f64
    }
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
