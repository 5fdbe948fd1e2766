//! The outline of a trace of PyTorch's.

use super::busy::Busy;
use super::kinds::synchronizes;
use super::steps;
use crate::events::{Contents, TorchProcess, Trace};
use crate::summary::outline::Outline;
use crate::summary::planes::{accelerator, is_host};
use crate::summary::span_reader::SpanReader;
use crate::summary::span_types::SpanKind;
use crate::summary::{Call, Detail, Device, DeviceMemory, MIN_STEPS, Summary};
use crate::{Error, names};

/// About as many as a summary has room for.
const MAX_CALLS: usize = 640;

pub(in crate::summary) fn outline(
    trace: &mut Trace,
    contents: &Contents,
    &SpanReader { device, has_point_to_point, .. }: &SpanReader,
    step_name: Option<&str>,
) -> Result<Outline, Error> {
    let mut outline = steps::read(trace, contents, step_name)?;
    if !has_point_to_point {
        outline.role.point_to_point = 0;
    }
    let devices: Vec<_> = contents
        .planes
        .iter()
        .filter(|plane| accelerator(plane).is_some() || device == Device::Cpu && is_host(plane))
        .collect();
    // Its totals are thrown away: the second pass counts every op.
    let mut reader = SpanReader { device, has_point_to_point, ..SpanReader::default() };
    let (mut working, mut computing, mut calls) = (Busy::default(), Busy::default(), Vec::new());
    let (keeps_calls, mut active) = (outline.steps.len() < MIN_STEPS, None);
    for plane in &devices {
        reader.torch_plane(trace, plane, &mut |line, span, call| {
            let (start_ns, end_ns) = (span.start_ns, span.end_ns);
            if matches!(span.kind, SpanKind::Compute | SpanKind::Program | SpanKind::Collective) {
                working.add(start_ns, end_ns);
                let (from, until) = active.get_or_insert((start_ns, end_ns));
                (*from, *until) = (start_ns.min(*from), end_ns.max(*until));
            }
            if keeps_calls && matches!(span.kind, SpanKind::Compute | SpanKind::Program) {
                computing.add(start_ns, end_ns);
            }
            let Some(call) = call.filter(|_| keeps_calls) else { return };
            // Gloo gives a group's calls to any of its threads, and NCCL to one stream.
            let stream = if device == Device::Cpu { 0 } else { line.id.cast_unsigned() };
            calls.push(Call {
                channel: call.group_key.unwrap_or(stream) as u32,
                has_group: call.group_key.is_some(),
                number: call.number,
                kind: if synchronizes(call.kind) {
                    names::hash(call.kind.as_bytes()) as u32 % 16_000 + 1
                } else {
                    0
                },
                start_ns,
                duration_ns: end_ns.abs_diff(start_ns),
                ..Call::default()
            });
            if calls.len() >= 2 * MAX_CALLS {
                keep_first(&mut calls);
            }
        })?;
    }
    let (working, computing) = (working.running(), computing.running());
    outline.loop_stats.has_all_calls = calls.len() < MAX_CALLS;
    keep_first(&mut calls);
    let mut before_ns = calls.first().map_or(0, |first| first.start_ns);
    for call in &mut calls {
        call.exposed_ns = computing.idle_ns(call.start_ns, call.end_ns());
        call.idle_before_ns =
            working.idle_ns(std::mem::replace(&mut before_ns, call.start_ns), call.start_ns);
    }

    // A process that drives several GPUs has each collective several times.
    outline.calls = if devices.len() == 1 { calls } else { Vec::new() };
    outline.running = Some(working);
    outline.role.local_devices = 1;
    let (stats, (from, until)) = (&mut outline.loop_stats, active.unwrap_or_default());
    (stats.active_from_ns, stats.active_until_ns) = (from, until.max(stats.until_ns));
    Ok(outline)
}

fn keep_first(calls: &mut Vec<Call>) {
    calls.sort_by_key(|call| call.start_ns);
    calls.truncate(MAX_CALLS);
}

/// Adds what the trace states outside its events.
pub(in crate::summary) fn describe(process: &TorchProcess, summary: &mut Summary, detail: &mut Detail) {
    (summary.is_torch, summary.rank) = (true, process.rank);
    summary.role.job_devices = process.world_size.unwrap_or(0);
    let capacity_bytes = process.capacity_bytes;
    summary.memory = process.peak_bytes.map(|peak_bytes| DeviceMemory { peak_bytes, capacity_bytes });
    detail.chip.name.clone_from(&process.gpu);
}
