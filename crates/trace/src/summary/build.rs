//! Makes a summary in two passes: the steps first, then what lies within them.

use std::collections::BTreeMap;

use prost::Message;

use super::breakdown::Model;
use super::hlo::{self, Collectives};
use super::outline::Outline;
use super::planes::accelerator;
use super::sample::{period_ns, runs_of, sample};
use super::span_types::{Span, SpanKind};
use super::spans::SpanReader;
use super::totals::Totals;
use super::track::Track;
use super::{Detail, Device, MAX_ENCODING, MAX_RUNS, Op, Step, Summary, Total, chip, hook_costs, torch, xla};
use crate::Error;
use crate::events::{Contents, Times, Trace};
use crate::names::{self, shorten};

const MAX_STEPS: usize = 512;
const MAX_TOTALS: usize = 32;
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
    let Times { start_ns, stop_ns, first_line_ns, shifted_ns } = contents.times;
    let recorded_ns =
        stop_ns.zip(start_ns).map_or(0, |(stop, start)| stop.saturating_sub(start).max(0).unsigned_abs());

    let mut summary = Summary {
        device: reader.device.into(),
        start_time_ns: start_ns,
        first_line_ns,
        zero_ns: start_ns.filter(|start| first_line_ns > start / 2).unwrap_or(0).saturating_add(shifted_ns),
        hostname: contents.hostnames.first().map(|name| shorten(name)),
        warnings: contents.warnings.iter().take(3).map(|warning| shorten(warning)).collect(),
        ..Summary::default()
    };
    let mut main = match reader.is_torch {
        true => torch::outline(trace, contents, &reader, step_name)?,
        false => xla::outline(trace, contents, reader.device, step_name, summary.zero_ns, recorded_ns)?,
    };
    main.loop_stats.recorded_ns = recorded_ns;
    summary.source = main.source.map(Into::into);
    summary.numbered = main.numbered;
    summary.marker = main.marker.clone();
    summary.role = std::mem::take(&mut main.role);
    summary.calls = std::mem::take(&mut main.calls);
    if main.loop_stats.is_truncated {
        let warning = "too many runs or markers: later steps were not read; use a shorter window";
        summary.warnings.push(warning.into());
    }
    let has_run_ids = main.loop_stats.has_run_ids;
    let key = |step: &Step| if has_run_ids { step.run_id } else { step.number };
    let mut kept = main.steps.clone();
    main.loop_stats.long_steps = sample(&mut kept, MAX_STEPS, key);

    let (totals, categories) = measure(trace, contents, &mut reader, &main, &kept)?;
    if let Some(recorded) = totals.recorded_part() {
        main.steps.retain(|step| recorded.start <= step.begin_ns() && step.end_ns <= recorded.end);
        (main.loop_stats.from_ns, main.loop_stats.until_ns) = (recorded.start, recorded.end);
        main.loop_stats.partly_traced = true;
    }
    let (ops, mut facts) = (&reader.activities, std::mem::take(&mut reader.stated));
    let groups = hlo::read(trace, contents, reader.device, ops, &mut facts)?;
    let of_main = main.program.and_then(|program| groups.get(&program));
    let op_times = totals.write(of_main.unwrap_or(&Collectives::default()), &mut summary);
    let model = Model { ops, facts, groups, chip: chip::read(trace, contents)?, device: reader.device };
    let mut detail = model.divide(&op_times, main.device_ns, &mut summary);
    (detail.programs, detail.categories) = (largest(main.programs), largest(categories));

    let mut numbers: Vec<_> = main.steps.iter().map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    summary.runs = runs_of(&numbers).take(MAX_RUNS).flatten().collect();
    summary.step_count = main.steps.len() as u64;
    summary.period_ns = period_ns(&main.steps);
    summary.loop_stats = Some(main.loop_stats);
    if may_miss_the_step(&summary) {
        summary.period_ns = 0;
    }
    summary.events = reader.events;
    summary.cpu_delays = reader.hook.cpu_delays();
    summary.memory = reader.memory;
    if let Some(process) = &contents.torch {
        torch::describe(process, &mut summary, &mut detail);
    }
    while summary.encoded_len() >= MAX_ENCODING {
        if !summary.calls.is_empty() {
            summary.calls.truncate(summary.calls.len() * 7 / 8);
            summary.loop_stats.iter_mut().for_each(|stats| stats.has_all_calls = false);
            continue;
        }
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

/// The second pass: where the time of each of these steps went, and the first device's ops by category.
fn measure(
    trace: &mut Trace,
    contents: &Contents,
    reader: &mut SpanReader,
    main: &Outline,
    steps: &[Step],
) -> Result<(Totals, Vec<Total>), Error> {
    let (mut totals, mut categories) = (Totals::new(steps, main.program), None);
    let accelerators = contents.planes.iter().filter(|plane| accelerator(plane).is_some());
    for (index, plane) in accelerators.enumerate() {
        let mut track = Track::new(steps, reader.device == Device::Gpu);
        let mut id = None;
        if let Some(runs) = main.runs.get(index) {
            track.add_runs(runs);
            id = hlo::tpu_device_id(trace, plane)?;
        }
        reader.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
        totals.add_device(&track, id, 1, reader);
        totals.add_costs(&track, reader, &[]);
        categories.get_or_insert_with(|| by_category(&reader.activities));
    }

    let (marker, running, is_cpu) =
        (main.marker.as_ref(), main.running.as_ref(), reader.device == Device::Cpu);
    // Gloo works on threads of its own, while PyTorch goes on with its ops.
    let mut track = Track::of_host(steps, marker, running, is_cpu && reader.is_torch);
    if let Some(running) = running.filter(|_| is_cpu && main.program.is_some()) {
        track.add_runs(running);
        reader.steps = steps.first().map_or(0, Step::begin_ns)..steps.last().map_or(0, |last| last.end_ns);
    }
    let mut sampled = Track::of_host(steps, marker, running, false);
    for plane in contents.planes.iter().filter(|plane| accelerator(plane).is_none()) {
        reader.plane(trace, plane, &mut |line, span| match span.kind {
            SpanKind::Sample => sampled.add(line.id, Span { kind: SpanKind::Host, ..span }),
            _ => track.add(line.id, span),
        })?;
    }
    totals.samples = hook_costs::costs(&sampled, reader, steps, main.marker.is_some());
    if is_cpu {
        // The ops of several CPU devices are taken together, and so belong to no one replica group.
        let id = main.cpu_devices.first().copied().filter(|_| main.cpu_devices.len() == 1);
        totals.add_device(&track, id, main.cpu_devices.len(), reader);
    }
    totals.add_barriers(&track);
    totals.add_costs(&track, reader, &Vec::from_iter(main.markers.iter().map(String::as_str)));
    Ok((totals, categories.unwrap_or_default()))
}

fn by_category(ops: &[Op]) -> Vec<Total> {
    let mut sums = BTreeMap::<&str, (u64, f64)>::new();
    for op in ops.iter().filter(|op| op.occurrences > 0 && !op.category.is_empty()) {
        let (count, ps) = sums.entry(&op.category).or_default();
        (*count, *ps) = (*count + op.occurrences, *ps + op.self_ps as f64);
    }
    let total = |(name, (count, ps)): (&str, (u64, f64))| Total {
        name: name.into(),
        count,
        time_us: (ps / 1e3).round() / 1e3,
    };
    sums.into_iter().map(total).collect()
}

fn largest(mut totals: Vec<Total>) -> Vec<Total> {
    totals.sort_by(|a, b| b.time_us.total_cmp(&a.time_us));
    totals.truncate(MAX_TOTALS);
    totals
}
