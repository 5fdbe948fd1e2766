//! Tells, for each event of XLA's on a CPU, GPU or TPU plane, what kind of time it stands for.

use std::collections::HashMap;

use super::chip::Allocations;
use super::event_type::EventType;
use super::planes::{accelerator, is_host};
use super::span_reader::{HookLine, SpanReader};
use super::span_types::{Span, SpanKind};
use super::{Device, handoffs, hook, stated};
use crate::Error;
use crate::events::{Event, IdMap, Line, Plane, Trace, Value};
use crate::names::{self, shorten};

/// Of stats that are remembered for each kind of event.
pub(super) const MAX_PREFIX: usize = 256;

#[derive(Clone, Copy)]
enum Reading {
    Threads,
    /// Of the hook's own threads, only what it says about the job counts.
    HookThread,
    Kernels,
    TpuOps,
    /// Of the other lines of a TPU, only waits count.
    TpuWaits,
    /// Each event lasts from an asynchronous op's start until it is done.
    TpuTransfers,
    /// A view that was derived from other lines.
    Nothing,
}

impl SpanReader {
    pub(super) fn xla_plane(
        &mut self,
        trace: &mut Trace,
        plane: &Plane,
        visit: &mut impl FnMut(&Line, Span),
    ) -> Result<(), Error> {
        let device = accelerator(plane);
        let stats = trace.stat_names(plane)?;
        let op_stats = ["hlo_op", "hlo_module", "program_id"].map(|name| stats.id_of(name));
        let device_clock = ["device_offset_ps", "device_duration_ps"].map(|name| stats.id_of(name));
        let shared = ["hlo_category", "program_id"].map(|name| stats.id_of(name));
        let hook_stats = hook::StatIds::new(&stats);
        let (stated, allocations) = (stated::StatIds::new(&stats), Allocations::new(&stats));
        let kernel_stats = ["hlo_op", "name"].map(|name| stats.id_of(name));
        let event_types = trace.event_metadata(plane, |metadata| match device {
            Some(Device::Tpu) => EventType {
                stated: Some(Box::new(stated.facts(metadata, &stats))).into(),
                ..EventType::on_tpu(metadata, shared, &stats, self.is_multislice)
            },
            _ => EventType::elsewhere(metadata, device),
        })?;
        let unnamed = EventType::named("(unnamed)".into());

        for line in &plane.lines {
            let reading = match (device, line.name.as_str()) {
                (Some(Device::Tpu), "XLA Ops") => Reading::TpuOps,
                (Some(Device::Tpu), "Async XLA Ops") => Reading::TpuTransfers,
                (Some(Device::Tpu), "Steps" | "XLA Modules") => Reading::Nothing,
                (Some(Device::Tpu), _) => Reading::TpuWaits,
                (Some(_), name) if name.starts_with("Stream") => Reading::Kernels,
                (None, name) if is_host(plane) && names::is_hook_thread(name) => Reading::HookThread,
                (None, _) if is_host(plane) => Reading::Threads,
                _ => Reading::Nothing,
            };
            let tallies = !self.steps.is_empty();
            let wanted = |id| match reading {
                Reading::Nothing => false,
                Reading::HookThread => event_types.get(id).is_some_and(|event_type| event_type.from_hook),
                Reading::TpuWaits => {
                    event_types.get(id).is_some_and(|event_type| names::is_collective_event(&event_type.name))
                }
                Reading::TpuTransfers => event_types.get(id).is_some_and(|event_type| event_type.collective),
                _ => event_types
                    .get(id)
                    .is_none_or(|event_type| !event_type.noise || tallies && event_type.ends_op),
            };
            let (mut open, mut samples, mut open_on_host) =
                (Vec::new(), HookLine::default(), Default::default());
            // The op that a GPU's stream is executing, and its first kernel.
            let mut executing = None;
            let mut events = trace.events(line);
            while let Some(event) = events.read_where(wanted)? {
                let event_type = event_types.get(event.metadata_id).unwrap_or(&unnamed);
                if tallies {
                    event_type.tally.set(event_type.tally.get().with(&event, &self.steps));
                }
                if event_type.ends_op {
                    continue;
                }
                if event_type.allocator && self.device != Device::Cpu {
                    let states = self.memory.into_iter().chain(allocations.state(&event, &stats));
                    self.memory = states.max_by_key(|state| state.peak_bytes);
                }
                if matches!(reading, Reading::TpuTransfers) {
                    let (activity, _) = self.tpu_op(event_type);
                    let (count, ns) = &mut self.activities[activity].in_flight;
                    (*count, *ns) = (*count + 1, ns.saturating_add(event.end_ns.abs_diff(event.start_ns)));
                    continue;
                }
                if event_type.from_hook {
                    let activity = self.plain(event_type);
                    self.sample(activity, &event, &hook_stats, &mut samples)
                        .into_iter()
                        .for_each(|span| visit(line, span));
                    continue;
                }
                let op = match reading {
                    Reading::TpuOps => Some(self.tpu_op(event_type)),
                    Reading::Kernels => self.stated_op(event_type, &event, op_stats, &stats),
                    Reading::Threads if self.device == Device::Cpu && event_type.may_be_op.get() => {
                        let op = self.stated_op(event_type, &event, op_stats, &stats);
                        event_type.may_be_op.set(op.is_some() || event.stats.is_empty());
                        op
                    }
                    _ => None,
                };
                let (activity, collective) =
                    op.unwrap_or_else(|| (self.plain(event_type), event_type.collective));
                if op.is_some() && matches!(reading, Reading::Kernels) {
                    let op = &mut self.activities[activity];
                    op.self_ps = op.self_ps.saturating_add(event.duration_ps.unsigned_abs());
                    op.occurrences += 1;
                    if executing.is_none_or(|(op, first)| op != activity || first == event.metadata_id) {
                        executing = Some((activity, event.metadata_id));
                        op.executions += 1;
                    }
                    if op.occurrences == 1 {
                        self.stated[activity].origin = stated::kernel_origin(&event, &stats, kernel_stats);
                    }
                } else if op.is_some() {
                    self.count_nested(activity, &event, device_clock, &mut open);
                }
                let kind = match reading {
                    _ if event_type.callback => SpanKind::Callback,
                    // Beside an accelerator, the host waits in a collective only while the device is idle.
                    Reading::Threads if collective && self.device != Device::Cpu => SpanKind::Barrier,
                    _ if collective => SpanKind::Collective,
                    Reading::Threads if op.is_none() && event_type.barrier => SpanKind::Barrier,
                    Reading::Threads if event_type.program_run && self.device == Device::Cpu => {
                        SpanKind::Program
                    }
                    Reading::Threads if op.is_none() => SpanKind::Host,
                    _ => SpanKind::Compute,
                };
                self.activities[activity].is_collective |= collective;
                if kind == SpanKind::Host {
                    self.depths.add(&mut open_on_host, activity, &event);
                }
                visit(line, Span { activity, kind, start_ns: event.start_ns, end_ns: event.end_ns });
            }
            samples.finish().for_each(|span| visit(line, span));
            self.events += events.seen();
        }
        if device == Some(Device::Tpu) {
            self.name_modules(&event_types);
        }
        let tallies = event_types.iter().map(|(_, kind)| (kind.name.as_str(), kind.tally.get()));
        self.stretches.extend(handoffs::stretches(tallies));
        Ok(())
    }

    fn plain(&mut self, event_type: &EventType) -> usize {
        let activity = event_type.plain.get().unwrap_or_else(|| self.intern(None, event_type.name.clone()));
        event_type.plain.set(Some(activity));
        activity
    }

    fn tpu_op(&mut self, event_type: &EventType) -> (usize, bool) {
        let known = event_type.last_op.get();
        let op = known.unwrap_or_else(|| {
            (self.intern(Some(event_type.program), event_type.name.clone()), event_type.collective)
        });
        event_type.last_op.set(Some(op));
        if let Some(stated) = event_type.stated.take() {
            self.stated[op.0] = *stated;
            self.activities[op.0].category.clone_from(&event_type.category);
        }
        op
    }

    /// On a CPU or a GPU each event names its op in its stats, and names repeat between programs.
    fn stated_op(
        &mut self,
        event_type: &EventType,
        event: &Event,
        op_stats: [Option<i64>; 3],
        stats: &IdMap<String>,
    ) -> Option<(usize, bool)> {
        let mut last_stats = event_type.last_stats.borrow_mut();
        if !last_stats.is_empty() && event.stats.after(&last_stats).is_some() {
            return event_type.last_op.get();
        }
        let ([name, module, program], prefix) = event.stats.pick_prefix(op_stats);
        let name = name?.text(stats)?;
        last_stats.clear();
        last_stats.extend(prefix.filter(|prefix| prefix.len() <= MAX_PREFIX).unwrap_or_default());
        // An op that runs inside others comes last in a list of them.
        let name = name.rfind(':').map_or(name, |colon| &name[colon + 1..]);
        let name = if names::is_graph(name) { event_type.name.as_str() } else { name };
        let program = program.and_then(Value::integer).unwrap_or(0).cast_unsigned();
        if let Some(last) = event_type.last_op.get()
            && self.activities[last.0].program == program
            && self.activities[last.0].name == name
        {
            return Some(last);
        }
        let activity = self.intern(Some(program), shorten(name));
        if self.activities[activity].module.is_empty() {
            self.activities[activity].module =
                shorten(module.and_then(|name| name.text(stats)).unwrap_or(""));
        }
        event_type.last_op.set(Some((activity, event_type.collective || names::is_collective_op(name))));
        event_type.last_op.get()
    }

    fn name_modules(&mut self, event_types: &IdMap<EventType>) {
        let modules = event_types.iter().filter_map(|(_, event_type)| names::module(&event_type.name));
        let modules: HashMap<_, _> = modules.map(|(name, program)| (program, name)).collect();
        for op in self.activities.iter_mut().filter(|op| op.module.is_empty()) {
            op.module = modules.get(&op.program).copied().unwrap_or("").into();
        }
    }
}
