//! Makes steps of PyTorch's markers.
//!
//! A host runs ahead of its GPU. So a step ends when its marker has ended, and the kernels that were launched in it.

use std::collections::BTreeMap;

use super::kinds::{self, Class};
use crate::Error;
use crate::events::{Contents, Trace};
use crate::json::kineto::{CORRELATION, step_number};
use crate::names;
use crate::summary::outline::Outline;
use crate::summary::planes::{accelerator, is_host};
use crate::summary::{LoopStats, Marker, Step, StepSource};

const MAX_MARKS: usize = 1 << 14;
const PROFILER_STEP: &str = "ProfilerStep";
const OPTIMIZER_STEP: &str = "Optimizer.step#";

/// The time from the end of one marker to the end of the next.
#[derive(Clone, Copy, Default)]
struct Turn {
    /// Unset before the first marker, and where steps went unmarked.
    number: Option<i64>,
    end_ns: i64,
    /// The highest correlation id of its launches.
    last_launch: Option<i64>,
    host_events: u64,
    kernels: u64,
    kernels_until_ns: Option<i64>,
}

/// `step_name` may be any annotation. By default it is `ProfilerStep`, or else an optimizer's step.
pub(super) fn read(
    trace: &mut Trace,
    contents: &Contents,
    step_name: Option<&str>,
) -> Result<Outline, Error> {
    let mut all = markers(trace, contents, step_name)?;
    let is_wanted = |name: &&String| step_name.is_none_or(|wanted| marker_name(wanted) == *name);
    // Where one optimizer wraps another, the outer one takes longer.
    let time = |name: &String| all[name].1.iter().fold(0_u64, |sum, mark| sum.saturating_add(mark.period_ns));
    let name = all.keys().filter(is_wanted).max_by_key(|name| (*name == PROFILER_STEP, time(name))).cloned();
    let Some((name, (line_id, marks))) = name.and_then(|name| all.remove_entry(&name)) else {
        let loop_stats = LoopStats { other_loops: all.into_keys().take(8).collect(), ..LoopStats::default() };
        return Ok(Outline { loop_stats, ..Outline::default() });
    };

    let (numbered, is_truncated) = (name == PROFILER_STEP, marks.len() >= MAX_MARKS);
    let mut turns = turns(marks, numbered);
    let first_launch_ns = add_launches(trace, contents, &mut turns)?;
    let has_kernels = add_kernels(trace, contents, &mut turns)?;
    // CUPTI may start late, and miss a launch whose kernel it sees. That is no queue left from an earlier step.
    if let Some((before, launch_ns)) = turns.first_mut().zip(first_launch_ns) {
        let (end_ns, missed_ns) = (before.end_ns, launch_ns.saturating_sub(before.end_ns));
        before
            .kernels_until_ns
            .take_if(|until| end_ns < launch_ns && until.saturating_sub(launch_ns) < missed_ns);
    }
    // A loop that ends just after `step()` leaves a last marker with next to nothing in it.
    if let [earlier @ .., last] = &mut turns[..]
        && let Some(least) =
            earlier.iter().filter(|turn| turn.number.is_some()).map(|turn| turn.host_events).min()
        && last.host_events * 2 < least
    {
        last.number = None;
    }

    let (mut steps, mut begin_ns) = (Vec::new(), i64::MIN);
    for turn in &turns {
        let end_ns = turn.end_ns.max(turn.kernels_until_ns.unwrap_or(i64::MIN)).max(begin_ns);
        steps.extend(
            turn.number.filter(|_| end_ns > begin_ns).map(|number| Step::between(number, begin_ns, end_ns)),
        );
        begin_ns = end_ns;
    }
    let source = if has_kernels { StepSource::DeviceSteps } else { StepSource::HostMarkers };
    let work = turns.iter().filter(|turn| turn.number.is_some());
    let mut outline = Outline {
        source: (!steps.is_empty()).then_some(source),
        numbered: numbered && steps.is_sorted_by(|a, b| a.number < b.number),
        loop_stats: LoopStats { is_truncated, ..LoopStats::spanning(&steps, numbered) },
        markers: Vec::from_iter(step_name.map(|_| name.clone())),
        marker: Some(Marker { name, line_id }),
        steps,
        ..Outline::default()
    };
    // The stages of a pipeline run the same kernels and sends, and differ only in how many.
    let count = |turn: &Turn| if has_kernels { turn.kernels } else { turn.host_events };
    outline.role.point_to_point = work.map(count).min().unwrap_or(0);
    Ok(outline)
}

fn marker_name(event: &str) -> &str {
    names::step_name(event).trim_end_matches('#')
}

/// By name: a thread, and the markers of all threads.
type Markers = BTreeMap<String, (i64, Vec<Step>)>;

fn markers(trace: &mut Trace, contents: &Contents, step_name: Option<&str>) -> Result<Markers, Error> {
    let (mut all, mut room) = (Markers::new(), 4 * MAX_MARKS);
    for plane in contents.planes.iter().filter(|plane| is_host(plane)) {
        let kinds = trace.event_metadata(plane, |kind| {
            let name = marker_name(&kind.name);
            let is_marker = name == PROFILER_STEP
                || name.starts_with(OPTIMIZER_STEP)
                || Some(name) == step_name.map(marker_name);
            is_marker.then(|| (names::shorten(name), step_number(&kind.name).unwrap_or(0)))
        })?;
        for line in &plane.lines {
            let mut events = trace.events(line);
            while let Some(event) = events.read_where(|id| matches!(kinds.get(id), Some(Some(_))))? {
                let Some(Some((name, number))) = kinds.get(event.metadata_id).filter(|_| room > 0) else {
                    continue;
                };
                let (_, marks) = all.entry(name.clone()).or_insert((line.id, Vec::new()));
                if marks.len() < MAX_MARKS {
                    marks.push(Step::between(*number, event.start_ns, event.end_ns));
                    room -= 1;
                }
            }
        }
    }
    Ok(all)
}

/// A `ProfilerStep` covers its step. Any other marker only ends one.
fn turns(mut marks: Vec<Step>, numbered: bool) -> Vec<Turn> {
    marks.sort_by_key(|mark| (mark.begin_ns(), std::cmp::Reverse(mark.end_ns)));
    marks.dedup_by(|next, kept| next.end_ns <= kept.end_ns);
    let mut turns = Vec::<Turn>::new();
    for (index, mark) in (-1..).zip(&marks) {
        let follows = turns.last().and_then(|last| last.number?.checked_add(1)) == Some(mark.number);
        if numbered && !follows {
            let end_ns = mark.begin_ns().max(turns.last().map_or(i64::MIN, |last| last.end_ns));
            turns.push(Turn { end_ns, ..Turn::default() });
        }
        let number = if numbered { Some(mark.number) } else { Some(index).filter(|index| *index >= 0) };
        turns.push(Turn { number, end_ns: mark.end_ns, ..Turn::default() });
    }
    turns
}

/// Adds each turn's host events and launches. Gives the time of the first launch.
fn add_launches(trace: &mut Trace, contents: &Contents, turns: &mut [Turn]) -> Result<Option<i64>, Error> {
    let mut first_launch = None::<(i64, i64)>;
    for plane in contents.planes.iter().filter(|plane| is_host(plane)) {
        let (kinds, stats) = kinds::read(trace, plane)?;
        let correlation = stats.id_of(CORRELATION);
        let is_work = |id| kinds.get(id).is_some_and(|kind| matches!(kind.class, Class::Op | Class::Launch));
        for line in &plane.lines {
            let (mut events, mut index) = (trace.events(line), 0);
            while let Some(event) = events.read_where(is_work)? {
                if turns.get(index).is_some_and(|turn| turn.end_ns <= event.start_ns) {
                    index = turns.partition_point(|turn| turn.end_ns <= event.start_ns);
                }
                let Some(turn) = turns.get_mut(index) else { break };
                turn.host_events += 1;
                if let Some(launch) = event.stats.pick([correlation])[0].and_then(|id| id.integer()) {
                    turn.last_launch = turn.last_launch.max(Some(launch));
                    first_launch = first_launch.into_iter().chain([(launch, event.start_ns)]).min();
                }
            }
        }
    }
    // What was queued before the trace began goes to the first turn, and the ids rise from there on.
    let mut latest = first_launch.map(|(first, _)| first.saturating_sub(1));
    for turn in turns {
        latest = latest.max(turn.last_launch);
        turn.last_launch = latest;
    }
    Ok(first_launch.map(|(_, at_ns)| at_ns))
}

/// Adds each kernel to the turn that launched it. Gives whether the trace has kernels.
fn add_kernels(trace: &mut Trace, contents: &Contents, turns: &mut [Turn]) -> Result<bool, Error> {
    let mut has_kernels = false;
    for plane in contents.planes.iter().filter(|plane| accelerator(plane).is_some()) {
        let (kinds, stats) = kinds::read(trace, plane)?;
        let correlation = stats.id_of(CORRELATION);
        for line in &plane.lines {
            let mut events = trace.events(line);
            while let Some(event) =
                events.read_where(|id| kinds.get(id).is_some_and(|kind| kind.class != Class::Nothing))?
            {
                has_kernels = true;
                let Some(launch) = event.stats.pick([correlation])[0].and_then(|id| id.integer()) else {
                    continue;
                };
                let index = turns.partition_point(|turn| turn.last_launch < Some(launch));
                if let Some(turn) = turns.get_mut(index) {
                    turn.kernels += 1;
                    turn.kernels_until_ns = turn.kernels_until_ns.max(Some(event.end_ns));
                }
            }
        }
    }
    Ok(has_kernels)
}
