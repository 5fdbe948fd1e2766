//! Reads the program runs and the `Steps` line of an accelerator.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::cycles::RunsByOp;
use super::runs::MAX_KEPT;
use super::{DeviceRuns, Mark, Prepass, Program, Run};
use crate::events::{Line, Plane, Trace, Value};
use crate::summary::Device;
use crate::summary::planes::accelerator;
use crate::{Error, names};

pub(super) fn read(trace: &mut Trace, plane: &Plane, prepass: &mut Prepass) -> Result<(), Error> {
    let Some(device) = accelerator(plane) else { return Ok(()) };
    let line = |name| plane.lines.iter().find(|line| line.name == name);
    let mut runs = match line("Steps") {
        Some(line) => steps_line(trace, plane, line)?,
        None => DeviceRuns::default(),
    };
    runs.programs = match (device, line("XLA Modules")) {
        (Device::Tpu, Some(line)) => modules(trace, plane, line, prepass)?,
        (Device::Gpu, _) => kernels(trace, plane, prepass)?,
        _ => Vec::new(),
    };
    prepass.devices.push(runs);
    Ok(())
}

fn steps_line(trace: &mut Trace, plane: &Plane, line: &Line) -> Result<DeviceRuns, Error> {
    let stats = trace.stat_names(plane)?;
    let ids = ["step_num", "group_id"].map(|name| stats.id_of(name));
    let numbers = trace.event_metadata(plane, |kind| kind.name.rsplit(' ').next()?.parse::<i64>().ok())?;
    let mut runs = DeviceRuns::default();
    let mut events = trace.events(line);
    while runs.steps.len() < MAX_KEPT
        && let Some(event) = events.read()?
    {
        let [stated, group] = event.stats.pick(ids);
        let number = stated.and_then(Value::integer).or_else(|| *numbers.get(event.metadata_id)?);
        runs.is_grouped |= group.is_some();
        runs.steps.push(Mark { number, start_ns: event.start_ns, end_ns: event.end_ns });
    }
    Ok(runs)
}

/// A TPU has an event for every run.
fn modules(
    trace: &mut Trace,
    plane: &Plane,
    line: &Line,
    prepass: &mut Prepass,
) -> Result<Vec<Program>, Error> {
    let flow = trace.stat_names(plane)?.id_of("_c");
    // An op's name is its whole instruction, which starts with a percent sign.
    let titles = trace.event_metadata(plane, |kind| {
        let (name, id) = names::module(&kind.name).unwrap_or((&kind.name, 0));
        (!name.starts_with('%')).then(|| (names::shorten(name), id))
    })?;
    let is_ignored = |title: &Option<(String, u64)>| {
        title.as_ref().is_some_and(|(name, _)| prepass.ignored.contains(&names::function(name)))
    };
    let ignored: HashSet<_> =
        titles.iter().filter(|(_, title)| is_ignored(title)).map(|(kind, _)| kind).collect();
    let mut runs = BTreeMap::<i64, Vec<Run>>::new();
    let (mut events, mut kept) = (trace.events(line), 0);
    while let Some(event) = events.read()? {
        let (start_ns, end_ns) = (event.start_ns, event.end_ns);
        prepass.ops.add(start_ns, end_ns);
        if ignored.contains(&event.metadata_id) {
            continue;
        }
        kept += 1;
        if kept > MAX_KEPT {
            prepass.overflow(start_ns);
            continue;
        }
        let [id] = event.stats.pick([flow]).map(|value| value?.integer());
        let run = Run { start_ns, end_ns, id, compute_ns: end_ns.abs_diff(start_ns), ..Run::default() };
        runs.entry(event.metadata_id).or_default().push(run);
    }
    let program = |(kind, runs)| {
        let (name, id) = titles.get(kind).cloned().flatten().unwrap_or_default();
        let mut program = Program { id, name, runs };
        program.mark_cuts();
        program
    };
    Ok(runs.into_iter().map(program).collect())
}

/// A GPU has only kernels, which name their op and program.
fn kernels(trace: &mut Trace, plane: &Plane, prepass: &mut Prepass) -> Result<Vec<Program>, Error> {
    let stats = trace.stat_names(plane)?;
    let ids = ["hlo_op", "hlo_module", "program_id"].map(|name| stats.id_of(name));
    let collectives = trace.event_metadata(plane, |kind| names::is_collective_kernel(&kind.name))?;
    let (mut cycles, mut modules) = (RunsByOp::default(), HashMap::new());
    let mut last_program = None;
    for line in plane.lines.iter().filter(|line| line.name.starts_with("Stream")) {
        let mut events = trace.events(line);
        while let Some(event) = events.read()? {
            prepass.ops.add(event.start_ns, event.end_ns);
            let [Some(op), Some(module), program] = event.stats.pick(ids) else { continue };
            let program =
                program.and_then(Value::integer).map_or_else(|| identity(module), i64::cast_unsigned);
            if last_program.replace(program) != Some(program) {
                modules.entry(program).or_insert_with(|| names::shorten(module.text(&stats).unwrap_or("")));
            }
            let computes = collectives.get(event.metadata_id) != Some(&true);
            cycles.add((program, event.metadata_id, identity(op)), event.start_ns, event.end_ns, computes);
        }
    }
    Ok(cycles.programs(&modules))
}

/// A number that stands for a name within one plane.
pub(super) fn identity(name: Value) -> u64 {
    match name {
        Value::Ref(id) => id.cast_unsigned(),
        Value::Text(text) => names::hash(text),
        _ => 0,
    }
}
