//! Steps of a trace that shows no repeating program: from a device's `Steps` line, or from markers alone.

use super::{Loop, groups, loops};
use crate::names;
use crate::summary::prepass::{Mark, Prepass};
use crate::summary::{LoopStats, Marker, Step, StepSource};
use sliceprof_core::statistics::{mean, median};

pub(super) fn grouping_knows_better(prepass: &Prepass) -> bool {
    let is_linked = !prepass.launches.is_empty() || !prepass.enqueued.is_empty();
    !is_linked && !prepass.markers.is_empty() && prepass.devices.iter().any(|device| device.is_grouped)
}

pub(super) fn on_devices<'s>(prepass: &'s Prepass, name: Option<&str>) -> Option<Loop<'s>> {
    // A raw line has an event for each run of any program, and none of them repeats.
    let devices = prepass.devices.iter().filter(|device| device.is_grouped || device.programs.is_empty());
    let time = |marks: &[Mark]| marks.iter().fold(0_u64, |sum, mark| sum.saturating_add(mark.length()));
    let longest = devices.map(|device| &device.steps).max_by_key(|marks| (marks.len(), time(marks)))?;
    let marker = loops::marker(prepass, name, &[]);
    if longest.is_empty() || name.is_some() && marker.map(|(known, _)| known) != name {
        return None;
    }
    let steps = steps(&without_cut_ends(longest));
    // A device that counts from 0 or 1 counts from the start of the trace, not of the job.
    let numbered = steps.first()?.number > 2;
    let marker = marker.map(|(name, marks)| Marker { name: name.into(), line_id: marks.line_id });
    Some(finish(StepSource::DeviceSteps, steps, numbered, marker))
}

pub(super) fn on_host<'s>(prepass: &'s Prepass, name: Option<&str>, recorded_ns: u64) -> Option<Loop<'s>> {
    let (own, marks) =
        loops::marker(prepass, name, &[]).filter(|(own, _)| name.is_none_or(|name| name == *own))?;
    let dispatches = !prepass.launches.is_empty();
    // Programs were launched and seen to run, but not twice: the markers are far ahead of them.
    if dispatches && prepass.ops.0.is_some() && name.is_none() && !hold_their_runs(prepass, &marks.marks) {
        return None;
    }
    let mut steps = steps(&marks.marks);
    let evaluations =
        prepass.markers.iter().filter(|(other, _)| *other != own && names::is_evaluation(other));
    for mark in evaluations.flat_map(|(_, marks)| &marks.marks) {
        let index = steps.partition_point(|step| step.end_ns < mark.end_ns);
        if let Some(step) = steps.get_mut(index).filter(|step| step.begin_ns() <= mark.start_ns) {
            step.other_loop_ns = step.other_loop_ns.saturating_add(mark.length()).min(step.period_ns);
        }
    }
    // A burst of dispatches between two waits fills little of the window.
    let longest = steps.iter().map(|step| step.period_ns).max()?;
    let covered =
        steps.last()?.end_ns.abs_diff(steps[0].begin_ns()).saturating_add(longest.saturating_mul(2));
    if name.is_none() && covered < recorded_ns / if dispatches { 2 } else { 20 } {
        return None;
    }
    let averaged = name.is_none_or(|name| !names::is_microstep(name)) && average_cycles(&mut steps);
    let has_numbers = marks.marks.iter().all(|mark| mark.number.is_some());
    let marker = Marker { name: own.into(), line_id: marks.line_id };
    let mut found = finish(StepSource::HostMarkers, steps, has_numbers, Some(marker));
    found.loop_stats.averaged = averaged;
    Some(found)
}

/// Whether the first markers each hold a run, as those of a loop do that waits inside them.
fn hold_their_runs(prepass: &Prepass, marks: &[Mark]) -> bool {
    let runs = prepass.devices.iter().flat_map(|device| &device.programs).flat_map(|program| &program.runs);
    let is_held = |start_ns, end_ns| {
        marks.iter().take(4).any(|mark| mark.start_ns <= start_ns && end_ns <= mark.end_ns)
    };
    runs.filter(|run| is_held(run.start_ns, run.end_ns)).count() >= marks.len().min(4)
}

fn finish<'s>(source: StepSource, steps: Vec<Step>, numbered: bool, marker: Option<Marker>) -> Loop<'s> {
    let loop_stats = LoopStats::spanning(&steps, numbered);
    Loop { source: Some(source), steps, numbered, marker, main: None, loop_stats }
}

/// A host records a marker only whole, but a device also records the part of a step that the
/// window's edge leaves. Such a step is told by being shorter than those between the ends.
fn without_cut_ends(marks: &[Mark]) -> Vec<Mark> {
    let inner = marks.get(1..marks.len().saturating_sub(1)).unwrap_or_default();
    let shortest = inner.iter().map(Mark::length).min().unwrap_or(0);
    marks.iter().copied().filter(|mark| mark.length() >= shortest - shortest / 20).collect()
}

/// Gives each step the time since the one before: a job may well load its batch outside the marker.
fn steps(marks: &[Mark]) -> Vec<Step> {
    let known: Vec<_> = marks.iter().map(|mark| mark.number).collect();
    let (numbers, stride) = (groups::numbers(&known), groups::stride(known));
    let gaps = marks.windows(2).map(|pair| pair[1].start_ns.saturating_sub(pair[0].end_ns) as f64);
    let usual_gap = median(gaps).unwrap_or(0.0) as i64;
    let step = |(index, mark): (usize, &Mark)| {
        let assumed = mark.start_ns.saturating_sub(usual_gap);
        let begin = match index.checked_sub(1) {
            // Steps in between went unmarked.
            Some(before) if numbers[index].saturating_sub(numbers[before]) > stride => {
                assumed.max(marks[before].end_ns)
            }
            Some(before) => marks[before].end_ns,
            None => assumed,
        };
        Step::between(numbers[index], begin, mark.end_ns)
    };
    marks.iter().enumerate().map(step).collect()
}

/// A loop that waits every nth step has n - 1 short periods and a long one. Only whole cycles of that tell
/// the pace, so each of their steps gets the cycle's mean, and the steps outside them are dropped.
fn average_cycles(steps: &mut Vec<Step>) -> bool {
    let own = |step: &Step| step.period_ns.saturating_sub(step.other_loop_ns) as f64;
    let (usual, average) = (median(steps.iter().map(own)), mean(steps.iter().map(own)));
    let Some(average) = average.filter(|average| usual < Some(average * 0.7)) else { return false };
    let waits: Vec<_> = (0..steps.len()).filter(|index| own(&steps[*index]) > average).collect();
    let cycles = waits.windows(2).map(|pair| &steps[pair[0] + 1..=pair[1]]);
    let even = |cycle: &[Step]| {
        let (begin, count) = (cycle[0].begin_ns(), cycle.len() as u64);
        let period = cycle[cycle.len() - 1].end_ns.abs_diff(begin) / count;
        let edge = |index: u64| begin.saturating_add_unsigned(period * index);
        (0..)
            .zip(cycle)
            .map(|(index, step)| Step::between(step.number, edge(index), edge(index + 1)))
            .collect::<Vec<_>>()
    };
    *steps = cycles.flat_map(even).collect();
    true
}
