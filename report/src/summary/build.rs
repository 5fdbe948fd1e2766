//! Makes a summary in two passes: the steps first, then what lies within them.

use std::cmp::Reverse;
use std::io::{Read, Seek};

use prost::Message;
use sliceprof_logdir::events::{Error, Layout, Trace};

use super::hlo::{self, Collectives};
use super::names::shorten;
use super::sample::{runs_of, sample};
use super::scan::{Scanner, accelerator};
use super::steps::Loop;
use super::survey::{Program, Survey};
use super::totals::Totals;
use super::track::{Running, Track};
use super::{Device, Facts, MAX_ENCODING, MAX_RUNS, RoleHints, Step, Summary};

const MAX_STEPS: usize = 512;
const MAX_OPS: usize = 64;
const MAX_PROGRAMS: usize = 8;

/// Reads one XSpace file. Memory grows with the number of distinct names in it, not of events.
pub fn summarize(trace: impl Read + Seek) -> Result<Summary, Error> {
    summarize_loop(trace, None)
}

/// As [`summarize`], for the loop whose step marker or main program has this name.
pub fn summarize_loop(trace: impl Read + Seek, step_name: Option<&str>) -> Result<Summary, Error> {
    let (mut trace, layout) = open(trace)?;
    let mut scanner = Scanner::new(&mut trace, &layout)?;
    let [start, stop] = session_times(&mut trace, &layout)?;
    let recorded_ns =
        stop.zip(start).map_or(0, |(stop, start)| stop.saturating_sub(start).max(0).unsigned_abs());
    let survey = Survey::of(&mut trace, &layout, scanner.device)?;
    let mut main = Loop::of(&survey, step_name, recorded_ns);

    let mut facts = Facts {
        device: scanner.device.into(),
        start_time_ns: start,
        first_line_ns: first_line(&layout),
        hostname: layout.hostnames.first().map(|name| shorten(name)),
        warnings: layout.warnings.iter().take(3).map(|warning| shorten(warning)).collect(),
        source: main.source.map(Into::into),
        numbered: main.numbered,
        marker: main.marker.clone(),
        role: Some(role(&survey, &main)),
        ..Facts::default()
    };
    main.pace.is_truncated = survey.overflow_ns.is_some();
    if main.pace.is_truncated {
        facts
            .warnings
            .push("too many runs or markers: later steps were not read; use a shorter window".into());
    }
    let has_run_ids = main.pace.has_run_ids;
    let key = |step: &Step| if has_run_ids { step.run_id } else { step.number };
    let mut kept = main.steps.clone();
    main.pace.long_steps = sample(&mut kept, MAX_STEPS, key);

    let totals = measure(&mut trace, &layout, &mut scanner, &survey, &main, &kept)?;
    if let Some(recorded) = totals.recorded_part() {
        main.steps.retain(|step| recorded.start <= step.begin_ns() && step.end_ns <= recorded.end);
        (main.pace.from_ns, main.pace.until_ns) = (recorded.start, recorded.end);
        main.pace.partly_traced = true;
    }
    let collectives = match main.main.filter(|_| totals.has_transfers()) {
        Some((_, program)) => Collectives::read(&mut trace, &layout, program.id)?,
        None => Collectives::default(),
    };
    totals.write(&collectives, &mut facts);

    let mut numbers: Vec<_> = main.steps.iter().map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    facts.runs = runs_of(&numbers).take(MAX_RUNS).flatten().collect();
    facts.step_count = main.steps.len() as u64;
    facts.period_ns = main.period_ns();
    facts.pace = Some(main.pace);
    facts.events = scanner.events;
    facts.ops = scanner.activities.into_iter().filter(|op| op.occurrences > 0).collect();
    facts.ops.sort_by_key(|op| Reverse(op.self_ps));
    facts.ops.truncate(MAX_OPS);
    facts.ops.shrink_to_fit();
    while facts.encoded_len() >= MAX_ENCODING {
        let kept = facts.steps.len() * 3 / 4;
        sample(&mut facts.steps, kept, key);
        facts.ops.truncate(facts.ops.len() * 3 / 4);
        facts.costs.truncate(facts.costs.len() * 3 / 4);
    }
    Ok(Summary::new(facts))
}

/// Protobuf takes an empty file, and some text, for a message with no fields.
pub(crate) fn open<'a>(file: impl Read + Seek + 'a) -> Result<(Trace<'a>, Layout), Error> {
    let mut trace = Trace::open(file)?;
    match trace.layout()? {
        layout if layout.planes.is_empty() => Err(Error::Corrupt { offset: 0, cause: "no planes" }),
        layout => Ok((trace, layout)),
    }
}

/// The second pass: where the time of each of these steps went.
fn measure(
    trace: &mut Trace,
    layout: &Layout,
    scanner: &mut Scanner,
    survey: &Survey,
    main: &Loop,
    steps: &[Step],
) -> Result<Totals, Error> {
    let mut totals = Totals::new(steps, main.main.map(|(_, program)| program.id));
    let accelerators = layout.planes.iter().filter(|plane| accelerator(plane).is_some());
    for (plane, runs) in accelerators.zip(&survey.devices) {
        let mut track = Track::new(steps, scanner.device, None, None);
        let mut id = None;
        if scanner.device == Device::Tpu {
            track.add_runs(&Running::of(&runs.programs));
            id = hlo::tpu_device_id(trace, plane)?;
        }
        scanner.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
        totals.add_device(&track, id, &scanner.activities);
        totals.add_costs(&track, &scanner.activities, &[]);
    }

    let running = main.main.map(|(device, _)| Running::of(&survey.devices[device].programs));
    let mut track = Track::new(steps, Device::Cpu, main.marker.as_ref(), running.as_ref());
    let is_cpu = scanner.device == Device::Cpu;
    if let Some(running) = running.as_ref().filter(|_| is_cpu) {
        track.add_runs(running);
    }
    for plane in layout.planes.iter().filter(|plane| accelerator(plane).is_none()) {
        scanner.plane(trace, plane, &mut |line, span| track.add(line.id, span))?;
    }
    if is_cpu {
        // The ops of several CPU devices are taken together, and so belong to no one replica group.
        let id = survey.cpu_devices.first().copied().filter(|_| survey.cpu_devices.len() == 1);
        totals.add_device(&track, id, &scanner.activities);
    }
    totals.add_barriers(&track);
    // A marker of every step, or of its parts, says nothing of what is done in it.
    let frequent = survey.markers.iter().filter(|(_, of)| of.marks.len() * 2 >= main.steps.len());
    let markers = frequent.map(|(name, _)| name).chain(main.marker.iter().map(|marker| &marker.name));
    totals.add_costs(&track, &scanner.activities, &markers.map(String::as_str).take(64).collect::<Vec<_>>());
    Ok(totals)
}

fn role(survey: &Survey, main: &Loop) -> RoleHints {
    let Some((device, main)) = main.main else { return RoleHints::default() };
    let mut programs: Vec<&Program> = survey.devices[device].programs.iter().collect();
    programs.sort_by_key(|program| (program.name != main.name, Reverse(program.compute_ns() as u64)));
    let runs_it = |programs: &[Program]| programs.iter().any(|program| program.name == main.name);
    let accelerators = survey.devices.iter().filter(|device| runs_it(&device.programs)).count();
    RoleHints {
        programs: programs.iter().take(MAX_PROGRAMS).map(|program| program.name.clone()).collect(),
        local_devices: accelerators.max(survey.cpu_devices.len()) as u32,
        ..RoleHints::default()
    }
}

/// The earliest timestamp of a line. Zero stands for none, which is what an empty line has.
pub(crate) fn first_line(layout: &Layout) -> i64 {
    let timestamps = layout.planes.iter().flat_map(|plane| &plane.lines).map(|line| line.timestamp_ns);
    timestamps.filter(|timestamp| *timestamp != 0).min().unwrap_or(0)
}

/// When the trace began, in Unix nanoseconds on the host's own clock.
pub(crate) fn start_time(trace: &mut Trace, layout: &Layout) -> Result<Option<i64>, Error> {
    Ok(session_times(trace, layout)?[0])
}

fn session_times(trace: &mut Trace, layout: &Layout) -> Result<[Option<i64>; 2], Error> {
    let Some(plane) = layout.planes.iter().find(|plane| plane.name == "Task Environment") else {
        return Ok([None; 2]);
    };
    let names = trace.stat_names(plane)?;
    Ok(["profile_start_time", "profile_stop_time"].map(|name| {
        let id = names.id_of(name);
        plane.stats().find(|stat| Some(stat.id) == id).and_then(|stat| stat.value.integer())
    }))
}
