//! What is kept while the spans of a trace are read, whichever profiler wrote it.

use std::collections::HashMap;
use std::ops::Range;

use super::hook::{self, Joiner, WindowFacts};
use super::nesting::{self, Depths, Open};
use super::span_types::Span;
use super::{Device, DeviceMemory, Op, OpFacts};
use crate::events::Event;

#[derive(Default)]
pub struct SpanReader {
    pub device: Device,
    /// Everything that has a name. Only ops have occurrences.
    pub activities: Vec<Op>,
    /// By activity: what the events themselves state of an op.
    pub(super) stated: Vec<OpFacts>,
    pub events: u64,
    pub(super) memory: Option<DeviceMemory>,
    /// When a CPU's whole steps are, and by how much its ops outlast their events in them.
    pub(super) steps: Range<i64>,
    pub(super) stretches: HashMap<String, f64>,
    pub(super) hook: WindowFacts,
    pub(super) depths: Depths,
    pub(super) index: HashMap<(Option<u64>, String), usize>,
    pub(super) is_multislice: bool,
    pub(super) is_torch: bool,
    /// Whether the job has sends and receives of its own. NCCL's kernel for them also does all-to-alls.
    pub(super) has_point_to_point: bool,
}

/// The hook's events on one line.
#[derive(Default)]
pub(super) struct HookLine(Joiner, Open);

impl HookLine {
    pub fn finish(self) -> impl Iterator<Item = Span> {
        self.0.finish()
    }
}

impl SpanReader {
    pub(super) fn intern(&mut self, program: Option<u64>, name: String) -> usize {
        *self.index.entry((program, name)).or_insert_with_key(|(_, name)| {
            self.activities.push(Op { name: name.clone(), program: program.unwrap_or(0), ..Op::default() });
            self.stated.push(OpFacts::default());
            self.activities.len() - 1
        })
    }

    /// Takes an event of the hook's, and gives a span that is now complete.
    pub(super) fn sample(
        &mut self,
        activity: usize,
        event: &Event,
        ids: &hook::StatIds,
        HookLine(samples, open): &mut HookLine,
    ) -> Option<Span> {
        let name = &self.activities[activity].name;
        if self.hook.take(name, event, ids) {
            return None;
        }
        self.depths.add(open, activity, event);
        samples.add(activity, name, event, ids)
    }

    /// Adds an op's time to its own total and takes it from that of the op it runs in. A TPU's
    /// events are stretched to fit the host's clock, so the device's own figures are preferred.
    pub(super) fn count_nested(
        &mut self,
        activity: usize,
        event: &Event,
        device_clock: [Option<i64>; 2],
        open: &mut Vec<(usize, i64, i64)>,
    ) {
        let [offset, duration] = event.stats.pick(device_clock).map(|value| value?.integer());
        let duration = duration.unwrap_or(event.duration_ps).max(0);
        let (start, end) =
            offset.map_or((event.start_ns, event.end_ns), |at| (at, at.saturating_add(duration)));
        while open.last().is_some_and(|&(_, from, to)| start < from || end > to) {
            open.pop();
        }
        if let Some(&(parent, ..)) = open.last() {
            let parent = &mut self.activities[parent];
            parent.self_ps = parent.self_ps.saturating_sub(duration.unsigned_abs());
        }
        if open.len() < nesting::DEEPEST {
            open.push((activity, start, end));
        }
        let op = &mut self.activities[activity];
        op.self_ps = op.self_ps.saturating_add(duration.unsigned_abs());
        op.occurrences += 1;
        op.executions += 1;
    }
}
