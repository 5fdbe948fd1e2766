//! Makes a summary in two passes: the steps first, then what lies within them.

use std::cmp::Reverse;

use prost::Message;

use super::breakdown::Model;
use super::hlo::{self, Collectives};
use super::planes::accelerator;
use super::prepass::{Prepass, Program};
use super::sample::{runs_of, sample};
use super::span_types::{Span, SpanKind};
use super::spans::SpanReader;
use super::steps::Loop;
use super::totals::Totals;
use super::track::{Running, Track};
use super::{Detail, Device, MAX_ENCODING, MAX_RUNS, RoleHints, Step, Summary, chip, hook_costs};
use crate::Error;
use crate::events::{Contents, Times, Trace};
use crate::names::{self, shorten};

const MAX_STEPS: usize = 512;
const MAX_PROGRAMS: usize = 8;
/// A marker is recorded only whole. So a short trace may show the runs within a step and nothing of the step.
/// These are how long it must be without a marker, and with a loop whose name sounds like a part or an aside.
const UNMARKED_TRACE_NS: u64 = 1_500_000_000;
const DOUBTFUL_TRACE_NS: u64 = sliceprof_core::steps::CONCLUSIVE_TRACE.as_nanos() as u64;

/// `step_name` is as for [`crate::summarize`].
pub fn build(
    trace: &mut Trace,
    contents: &Contents,
    step_name: Option<&str>,
) -> Result<(Summary, Detail), Error> {
    let mut reader = SpanReader::new(trace, contents)?;
    let Times { start_ns, stop_ns, first_line_ns } = contents.times;
    let recorded_ns =
        stop_ns.zip(start_ns).map_or(0, |(stop, start)| stop.saturating_sub(start).max(0).unsigned_abs());
    let prepass = Prepass::of(trace, contents, reader.device, step_name)?;

    let mut summary = Summary {
        device: reader.device.into(),
        start_time_ns: start_ns,
        first_line_ns,
        hostname: contents.hostnames.first().map(|name| shorten(name)),
        warnings: contents.warnings.iter().take(3).map(|warning| shorten(warning)).collect(),
        ..Summary::default()
    };
    let mut main = Loop::of(&prepass, step_name, summary.zero_ns(), recorded_ns);
    summary.source = main.source.map(Into::into);
    summary.numbered = main.numbered;
    summary.marker = main.marker.clone();
    summary.role = role(&prepass, &main);
    main.loop_stats.is_truncated = prepass.overflow_ns.is_some();
    if main.loop_stats.is_truncated {
        let warning = "too many runs or markers: later steps were not read; use a shorter window";
        summary.warnings.push(warning.into());
    }
    let has_run_ids = main.loop_stats.has_run_ids;
    let key = |step: &Step| if has_run_ids { step.run_id } else { step.number };
    let mut kept = main.steps.clone();
    main.loop_stats.long_steps = sample(&mut kept, MAX_STEPS, key);

    let totals = measure(trace, contents, &mut reader, &prepass, &main, &kept)?;
    if let Some(recorded) = totals.recorded_part() {
        main.steps.retain(|step| recorded.start <= step.begin_ns() && step.end_ns <= recorded.end);
        (main.loop_stats.from_ns, main.loop_stats.until_ns) = (recorded.start, recorded.end);
        main.loop_stats.partly_traced = true;
    }
    let (ops, mut facts) = (&reader.activities, std::mem::take(&mut reader.stated));
    let groups = hlo::read(trace, contents, reader.device, ops, &mut facts)?;
    let of_main = main.main.and_then(|(_, program)| groups.get(&program.id));
    let op_times = totals.write(of_main.unwrap_or(&Collectives::default()), &mut summary);
    let model = Model { ops, facts, groups, chip: chip::read(trace, contents)?, device: reader.device };
    let detail = model.divide(&op_times, prepass.device_ns(), &mut summary);

    let mut numbers: Vec<_> = main.steps.iter().map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    summary.runs = runs_of(&numbers).take(MAX_RUNS).flatten().collect();
    summary.step_count = main.steps.len() as u64;
    summary.period_ns = main.period_ns();
    summary.loop_stats = Some(main.loop_stats);
    if may_miss_the_step(&summary) {
        summary.period_ns = 0;
    }
    summary.events = reader.events;
    summary.cpu_delays = reader.hook.cpu_delays();
    summary.memory = reader.memory;
    while summary.encoded_len() >= MAX_ENCODING {
        let kept = summary.steps.len() * 3 / 4;
        sample(&mut summary.steps, kept, key);
        summary.costs.truncate(summary.costs.len() * 3 / 4);
        summary.samples.truncate(summary.samples.len() * 3 / 4);
    }
    Ok((summary, detail))
}

fn may_miss_the_step(summary: &Summary) -> bool {
    let (name, is_marked) = (summary.loop_name().unwrap_or(""), summary.marker_name().is_some());
    let is_part = names::is_microstep(name) || !is_marked && names::has_word(name, &["grad"]);
    let least_ns = match is_marked {
        _ if names::is_evaluation(name) || is_part && summary.loop_stats().runs_per_step < 2 => {
            DOUBTFUL_TRACE_NS
        }
        false => UNMARKED_TRACE_NS,
        true => 0,
    };
    (1..least_ns).contains(&summary.loop_stats().recorded_ns)
}

/// The second pass: where the time of each of these steps went.
fn measure(
    trace: &mut Trace,
    contents: &Contents,
    reader: &mut SpanReader,
    prepass: &Prepass,
    main: &Loop,
    steps: &[Step],
) -> Result<Totals, Error> {
    let mut totals = Totals::new(steps, main.main.map(|(_, program)| program.id));
    let accelerators = contents.planes.iter().filter(|plane| accelerator(plane).is_some());
    for (plane, runs) in accelerators.zip(&prepass.devices) {
        let mut track = Track::new(steps, reader.device);
        let mut id = None;
        if reader.device == Device::Tpu {
            track.add_runs(&Running::of(&runs.programs));
            id = hlo::tpu_device_id(trace, plane)?;
        }
        reader.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
        totals.add_device(&track, id, 1, reader);
        totals.add_costs(&track, reader, &[]);
    }

    let running = main.main.map(|(device, _)| Running::of(&prepass.devices[device].programs));
    let mut track = Track::of_host(steps, main.marker.as_ref(), running.as_ref());
    let is_cpu = reader.device == Device::Cpu;
    if let Some(running) = running.as_ref().filter(|_| is_cpu) {
        track.add_runs(running);
        reader.steps = steps.first().map_or(0, Step::begin_ns)..steps.last().map_or(0, |last| last.end_ns);
    }
    let mut sampled = Track::of_host(steps, main.marker.as_ref(), running.as_ref());
    for plane in contents.planes.iter().filter(|plane| accelerator(plane).is_none()) {
        reader.plane(trace, plane, &mut |line, span| match span.kind {
            SpanKind::Sample => sampled.add(line.id, Span { kind: SpanKind::Host, ..span }),
            _ => track.add(line.id, span),
        })?;
    }
    totals.samples = hook_costs::costs(&sampled, reader, steps, main.marker.is_some());
    if is_cpu {
        // The ops of several CPU devices are taken together, and so belong to no one replica group.
        let id = prepass.cpu_devices.first().copied().filter(|_| prepass.cpu_devices.len() == 1);
        totals.add_device(&track, id, prepass.cpu_devices.len(), reader);
    }
    totals.add_barriers(&track);
    // A marker of every step, or of its parts, says nothing of what is done in it.
    let frequent = prepass.markers.iter().filter(|(_, of)| of.marks.len() * 2 >= main.steps.len());
    let markers = frequent.map(|(name, _)| name).chain(main.marker.iter().map(|marker| &marker.name));
    totals.add_costs(&track, reader, &markers.map(String::as_str).take(64).collect::<Vec<_>>());
    Ok(totals)
}

fn role(prepass: &Prepass, main: &Loop) -> RoleHints {
    let Some((device, main)) = main.main else { return RoleHints::default() };
    let mut programs: Vec<&Program> = prepass.devices[device].programs.iter().collect();
    programs.sort_by_cached_key(|program| (program.name != main.name, Reverse(program.compute_ns() as u64)));
    let runs_it = |programs: &[Program]| programs.iter().any(|program| program.name == main.name);
    let accelerators = prepass.devices.iter().filter(|device| runs_it(&device.programs)).count();
    RoleHints {
        programs: programs.iter().take(MAX_PROGRAMS).map(|program| program.name.clone()).collect(),
        local_devices: accelerators.max(prepass.cpu_devices.len()) as u32,
        ..RoleHints::default()
    }
}
