//! Makes a summary in two passes: the steps first, then what lies within them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{Read, Seek};

use prost::Message;
use sliceprof_logdir::events::{Error, Layout, Plane, Trace};

use super::names::shorten;
use super::scan::{Scanner, accelerator};
use super::track::{Totals, Track};
use super::{Device, Facts, LARGEST_ENCODING, Step, StepSource, Summary, steps};
use crate::statistics::median;

const MOST_STEPS: usize = 512;
const MOST_OPS: usize = 64;

/// Reads one XSpace file. Memory grows with the number of distinct names in it, not of events.
pub fn summarize(trace: impl Read + Seek) -> Result<Summary, Error> {
    let (mut trace, layout) = open(trace)?;
    read(&mut trace, layout)
}

/// Protobuf takes an empty file, and some text, for a message with no fields.
pub(crate) fn open<'a>(file: impl Read + Seek + 'a) -> Result<(Trace<'a>, Layout), Error> {
    let mut trace = Trace::open(file)?;
    match trace.layout()? {
        layout if layout.planes.is_empty() => Err(Error::Corrupt { offset: 0, cause: "no planes" }),
        layout => Ok((trace, layout)),
    }
}

fn read(trace: &mut Trace, layout: Layout) -> Result<Summary, Error> {
    let mut scanner = Scanner::new(&layout);
    let mut facts = Facts {
        device: scanner.device.into(),
        start_time_ns: start_time(trace, &layout)?,
        first_line_ns: first_line(&layout),
        hostname: layout.hostnames.first().map(|name| shorten(name)),
        warnings: layout.warnings.iter().take(3).map(|warning| shorten(warning)).collect(),
        ..Facts::default()
    };
    let devices: Vec<_> = layout.planes.iter().filter(|plane| accelerator(plane).is_some()).collect();
    let (host_steps, device_steps) = find_steps(trace, &layout, &devices, &mut facts)?;

    let mut totals = Totals::default();
    for (plane, steps) in devices.into_iter().zip(device_steps) {
        let mut track = Track::new(steps, scanner.device, None);
        scanner.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
        totals.add_device(track, &scanner.activities);
    }
    let mut track = Track::new(host_steps, Device::Cpu, facts.marker.as_ref());
    for plane in layout.planes.iter().filter(|plane| accelerator(plane).is_none()) {
        scanner.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
    }
    totals.add_host(track, &scanner.activities);
    totals.write(&mut facts);

    facts.events = scanner.events;
    facts.ops = scanner.activities.into_iter().filter(|op| op.occurrences > 0).collect();
    facts.ops.sort_by_key(|op| Reverse(op.self_ps));
    facts.ops.truncate(MOST_OPS);
    while facts.encoded_len() >= LARGEST_ENCODING {
        let kept = facts.steps.len() * 3 / 4;
        steps::sample(&mut facts.steps, kept, facts.numbered);
        facts.ops.truncate(facts.ops.len() * 3 / 4);
        facts.costs.truncate(facts.costs.len() * 3 / 4);
    }
    Ok(Summary::new(facts))
}

/// The earliest timestamp of a line. Zero stands for none, which is what an empty line has.
pub(crate) fn first_line(layout: &Layout) -> i64 {
    let timestamps = layout.planes.iter().flat_map(|plane| &plane.lines).map(|line| line.timestamp_ns);
    timestamps.filter(|timestamp| *timestamp != 0).min().unwrap_or(0)
}

/// When the trace began, in Unix nanoseconds on the host's own clock.
pub(crate) fn start_time(trace: &mut Trace, layout: &Layout) -> Result<Option<i64>, Error> {
    let Some(plane) = layout.planes.iter().find(|plane| plane.name == "Task Environment") else {
        return Ok(None);
    };
    let id = trace.stat_names(plane)?.id_of("profile_start_time");
    Ok(plane.stats().find(|stat| Some(stat.id) == id).and_then(|stat| stat.value.integer()))
}

/// The steps to measure on the host, and on each device. A device runs behind the thread that feeds
/// it, so its own steps are preferred to the host's markers.
fn find_steps(
    trace: &mut Trace,
    layout: &Layout,
    devices: &[&Plane],
    facts: &mut Facts,
) -> Result<(Vec<Step>, Vec<Vec<Step>>), Error> {
    let (marker, marked) = steps::on_host(trace, &layout.planes)?.unzip();
    let marked = marked.unwrap_or_default();
    facts.marker = marker;

    let mut source = StepSource::DeviceSteps;
    let mut own =
        devices.iter().map(|plane| steps::on_device(trace, plane)).collect::<Result<Vec<_>, _>>()?;
    if own.iter().all(Vec::is_empty) && marked.is_empty() {
        source = StepSource::ProgramRuns;
        own = devices.iter().map(|plane| steps::program_runs(trace, plane)).collect::<Result<_, _>>()?;
    }
    let mut leading = match own.iter().max_by_key(|steps| steps.len()) {
        Some(steps) if !steps.is_empty() => steps.clone(),
        _ => {
            source = StepSource::HostMarkers;
            marked.clone()
        }
    };
    let Some(first) = leading.first() else { return Ok((Vec::new(), own)) };

    // A device that counts from 0 or 1 counts from the start of the trace, not of the job.
    let rising = leading.is_sorted_by(|a, b| a.number < b.number);
    facts.numbered = rising && (source == StepSource::HostMarkers || first.number > 2);
    facts.source = Some(source.into());
    facts.step_count = leading.len() as u64;
    if leading.len() >= steps::MOST_MARKERS {
        facts.warnings.push(format!("only the first {} steps were read", steps::MOST_MARKERS));
    }
    let whole = if marked.is_empty() && facts.numbered { &leading } else { &marked };
    facts.runs = steps::runs(whole);
    facts.period_ns = median(whole.iter().map(|step| step.period_ns as f64)).unwrap_or(0.0) as u64;

    let by_number = rising && source != StepSource::ProgramRuns;
    if !rising {
        leading.iter_mut().zip(0..).for_each(|(step, number)| step.number = number);
    }
    for steps in &mut own {
        if source == StepSource::HostMarkers {
            steps.clone_from(&leading);
        } else if !by_number {
            number_like(&leading, steps);
        }
    }
    steps::sample(&mut leading, MOST_STEPS, facts.numbered);
    let kept: BTreeSet<_> = leading.iter().map(|step| step.number).collect();
    for steps in &mut own {
        steps.retain(|step| kept.contains(&step.number));
        steps.truncate(MOST_STEPS);
        steps.shrink_to_fit();
    }
    Ok((leading, own))
}

/// Gives each step the number of the leading step that its middle falls in.
fn number_like(leading: &[Step], steps: &mut [Step]) {
    for step in steps {
        let middle = step.end_ns.saturating_sub_unsigned(step.length_ns / 2);
        step.number =
            leading.get(leading.partition_point(|lead| lead.end_ns < middle)).map_or(-1, |lead| lead.number);
    }
}
