//! Steps from the runs of the main program.

use super::groups::{self, Group};
use super::launches::{self, Launches};
use super::{Loop, host_need, loops};
use crate::names;
use crate::summary::prepass::{Mark, Marks, Prepass, Program, Run, TimeRange, holding};
use crate::summary::{LateStart, LoopStats, MIN_PAUSE_NS, Marker, Step, StepSource};
use sliceprof_core::statistics::median;

const MAX_LATE_STARTS: usize = 32;

pub(super) fn steps<'s>(
    prepass: &'s Prepass,
    (device, main): (usize, &'s Program),
    name: Option<&str>,
    zero_ns: i64,
) -> Loop<'s> {
    let programs = &prepass.devices[device].programs;
    let launched = launches::of(prepass, programs, main);
    let line_id = launched.as_ref().and_then(|launches| launches.line_id);
    let starts: Vec<_> = main.runs.iter().map(|run| run.start_ns).collect();
    let times = launched.as_ref().map_or(&starts, |launches| &launches.all);
    let marker = loops::marker(prepass, name, times).filter(|(marker, marks)| {
        // The window may hold an evaluation's markers, and none of the main loop's.
        let launches_it = times.iter().any(|at| holding(&marks.marks, *at).is_some());
        launches_it || Some(*marker) == name || marks.marks.len() > 1 && !names::is_evaluation(marker)
    });
    let is_traced = launched.is_some();
    let mut launched = launched.or_else(|| launched_by(marker?.1, &main.runs, starts));

    let mut runs = main.runs.clone();
    let borrowed =
        marker.zip(launched.as_mut()).map(|(own, launches)| set_aside(prepass, own, &mut runs, launches));
    let (mut groups, size) = match marker.zip(launched.as_ref()) {
        Some(((_, marks), launches)) => groups::by_markers(&marks.marks, launches),
        None => groups::without_markers(&runs, programs),
    };
    groups.pop_if(|last| last.runs.len() < size || runs[last.runs.end - 1].is_cut);
    // Where a marker holds its wait, a step is not over until its marker is.
    if let [.., Group { runs: before, mark: Some(mark) }, Group { mark: None, .. }] = &groups[..]
        && mark.end_ns >= runs[before.end - 1].end_ns
    {
        groups.pop();
    }
    let mut steps = between(&groups, &runs, size, zero_ns, prepass.drained_ns);
    if let Some(cut) = launched.as_ref().and_then(|launches| end_of_cut_step(&groups, &runs, launches)) {
        steps.retain(|step| step.end_ns > cut);
    }
    let period = median(steps.iter().map(|step| step.period_ns as f64)).unwrap_or(0.0) as i64;

    // A buffer that filled on one device cuts the last steps on all.
    let ends = loops::twins(prepass, main).filter_map(|(_, twin)| twin.runs.iter().rfind(|run| !run.is_cut));
    let until = ends.map(|run| run.end_ns.saturating_add(period / 2)).min().unwrap_or(i64::MAX);
    steps.retain(|step| step.end_ns <= until);

    let mut range = TimeRange::default();
    steps.iter().for_each(|step| range.add(step.begin_ns(), step.end_ns));
    let mut other_loops = Vec::new();
    for other in programs.iter().filter(|other| !std::ptr::eq(*other, main)) {
        if add_other_loop(&mut steps, &other.runs, names::is_evaluation(&other.name), period, &mut range) {
            other_loops.push(other.name.clone());
        }
    }
    add_other_loop(&mut steps, &borrowed.unwrap_or_default(), true, period, &mut range);

    let (from_ns, until_ns) = range.0.unwrap_or_default();
    let has_numbers = groups.iter().any(|group| group.mark.is_some_and(|mark| mark.number.is_some()));
    let unfinished = programs.iter().filter_map(|program| program.runs.last()).max_by_key(|run| run.end_ns);
    let unfinished = unfinished.filter(|run| run.is_cut);
    let last_op_ns = prepass.ops.0.map_or(i64::MAX, |(_, until)| until);
    let unanswered =
        prepass.launches.values().any(|of| of.marks.last().is_some_and(|last| last.start_ns > last_op_ns));
    let pending = launched.as_ref().map_or(0, |launches| launches.pending)
        + usize::from(unfinished.is_some() || unanswered);
    let mut loop_stats = LoopStats {
        program: main.name.clone(),
        runs_per_step: size as u32,
        other_loops,
        has_run_ids: runs.iter().all(|run| run.id.is_some() && run.ops > 0),
        has_numbers,
        from_ns,
        until_ns,
        unfinished_runs: pending as u32,
        unfinished_ops: unfinished.map_or(0, |run| run.ops),
        late_starts: late_starts(&groups, &runs),
        partly_traced: is_partly_traced(prepass, period),
        ..LoopStats::default()
    };
    if let Some(launches) = launched.as_ref().filter(|_| is_traced) {
        host_need::estimate(prepass, programs, launches, period, &mut loop_stats);
    }
    let thread = |line_id| Marker { name: String::new(), line_id };
    Loop {
        source: Some(StepSource::ProgramRuns),
        numbered: has_numbers && launched.is_some_and(|launches| launches.is_exact),
        marker: marker
            .map(|(name, marks)| Marker { name: name.into(), line_id: marks.line_id })
            .or(line_id.map(thread)),
        main: Some((device, main)),
        steps,
        loop_stats,
    }
}

/// Where the trace shows no launches, the markers stand in for them.
fn launched_by(marks: &Marks, runs: &[Run], starts: Vec<i64>) -> Option<Launches> {
    let marks = &marks.marks;
    let before = |at_ns: i64| starts.partition_point(|start| *start < at_ns);
    let covered = |pair: &&[Mark]| before(pair[0].start_ns) < starts.len() && before(pair[1].start_ns) > 0;
    let counts = marks
        .windows(2)
        .filter(covered)
        .map(|pair| before(pair[1].start_ns).abs_diff(before(pair[0].start_ns)));
    let counts: Vec<_> = counts.collect();
    let usual = median(counts.iter().map(|count| *count as f64)).unwrap_or(1.0) as usize;
    let keeps_step =
        usual > 0 && counts.iter().filter(|count| **count == usual).count() * 10 >= counts.len() * 6;
    if !keeps_step {
        return launches::in_order(runs, marks.iter().map(|mark| mark.start_ns).collect());
    }
    let holds =
        |run: &&Run| holding(marks, run.start_ns).is_some_and(|mark| run.end_ns <= marks[mark].end_ns);
    let is_exact = runs.iter().filter(holds).count() * 2 > runs.len();
    let of_runs = starts.iter().copied().map(Some).collect();
    Some(Launches { of_runs, all: starts, pending: 0, is_exact, line_id: None })
}

/// Takes out the runs that another loop launched, as an evaluation does that uses the same program.
fn set_aside(
    prepass: &Prepass,
    (name, own): (&str, &Marks),
    runs: &mut Vec<Run>,
    launches: &mut Launches,
) -> Vec<Run> {
    let is_apart = |other: &Marks| loops::held(own, other) == 0 && loops::held(other, own) == 0;
    let others = prepass.markers.iter().filter(|(other, marks)| *other != name && is_apart(marks));
    let others: Vec<_> = others.map(|(_, marks)| &marks.marks).take(16).collect();
    let is_foreign = |at: i64| {
        holding(&own.marks, at).is_none() && others.iter().any(|other| holding(other, at).is_some())
    };
    if launches.all.iter().all(|at| holding(&own.marks, *at).is_none()) {
        return Vec::new();
    }
    let pairs = runs.iter().copied().zip(launches.of_runs.iter().copied());
    let (foreign, kept): (Vec<_>, Vec<_>) = pairs.partition(|(_, at)| at.is_some_and(is_foreign));
    (*runs, launches.of_runs) = kept.into_iter().unzip();
    launches.all.retain(|at| !is_foreign(*at));
    foreign.into_iter().map(|(run, _)| run).collect()
}

/// A step from the end of each group to the end of the next.
fn between(groups: &[Group], runs: &[Run], size: usize, zero_ns: i64, drained_ns: Option<i64>) -> Vec<Step> {
    let numbers = groups::numbers(&groups.iter().map(|group| group.mark?.number).collect::<Vec<_>>());
    let last = |group: &Group| runs[group.runs.end - 1];
    let step = |index: usize, begin_ns| {
        let run = last(&groups[index]);
        Step { run_id: run.id.unwrap_or(0), ..Step::between(numbers[index], begin_ns, run.end_ns) }
    };
    let mut steps: Vec<_> =
        (1..groups.len()).map(|index| step(index, last(&groups[index - 1]).end_ns)).collect();

    // Nothing ends before the first group. It is a whole step only if the trace shows where the loop began it.
    let Some(first) =
        groups.first().filter(|first| first.runs.len() >= size && !runs[first.runs.start].is_cut)
    else {
        return steps;
    };
    let by_marker = || {
        let (mark, period) = first.mark.zip(median(steps.iter().map(|step| step.period_ns as f64)))?;
        let gap = |pair: &[Group]| Some(pair[1].mark?.start_ns.saturating_sub(last(&pair[0]).end_ns) as f64);
        let gap = median(groups.windows(2).filter_map(gap))?;
        if gap > -period / 50.0 {
            // What a step does before its marker is taken to be as usual, unless the edge cut much of that.
            return Some(mark.start_ns.saturating_sub(gap as i64))
                .filter(|begin| *begin >= zero_ns || gap < period / 4.0);
        }
        // The loop runs ahead, but nothing was queued if this run began before its marker ended, or nearly.
        let is_prompt = runs[first.runs.start].start_ns.saturating_sub(mark.end_ns) as f64 <= period / 50.0;
        is_prompt.then_some(mark.start_ns)
    };
    if let Some(begin_ns) = drained_ns.or_else(by_marker) {
        steps.insert(0, step(0, begin_ns));
    }
    steps
}

/// A profiler records no event that began before the window. So if the window opens within a marker, and the
/// devices then wait for that marker's launch, the trace lacks what the host did in that step.
fn end_of_cut_step(groups: &[Group], runs: &[Run], launches: &Launches) -> Option<i64> {
    let unmarked = &groups[..groups.iter().position(|group| group.mark.is_some())?];
    let [before, cut] = unmarked.last_chunk()?.each_ref().map(|group| group.runs.end - 1);
    let was_waited_for = launches.of_runs[cut]? > runs[before].end_ns;
    (was_waited_for && launches.of_runs[before].is_none()).then_some(runs[cut].end_ns)
}

fn late_starts(groups: &[Group], runs: &[Run]) -> Vec<LateStart> {
    let late = |pair: &[Group]| {
        let begin_ns = runs[pair[0].runs.end - 1].end_ns;
        let delay_ns = u64::try_from(pair[1].mark?.start_ns.saturating_sub(begin_ns)).ok()?;
        (delay_ns as f64 >= MIN_PAUSE_NS).then_some(LateStart { begin_ns, delay_ns })
    };
    let mut starts: Vec<_> = groups.windows(2).filter_map(late).collect();
    starts.sort_by_key(|start| std::cmp::Reverse(start.delay_ns));
    starts.truncate(MAX_LATE_STARTS);
    starts
}

/// Books these runs to the steps that hold them, if they are a loop of their own and no part of every step.
fn add_other_loop(
    steps: &mut [Step],
    runs: &[Run],
    is_evaluation: bool,
    period_ns: i64,
    range: &mut TimeRange,
) -> bool {
    let place = |run: &Run| steps.partition_point(|step| step.end_ns < run.end_ns);
    // Runs before the first step belong to one that the window cut, and so to no burst within the first.
    let is_early = |run: &Run| steps.first().is_some_and(|first| run.end_ns <= first.begin_ns());
    let bursts = runs.chunk_by(|a, b| (place(a), is_early(a)) == (place(b), is_early(b)));
    let bursts: Vec<_> = bursts.map(|burst| (place(&burst[0]), burst)).collect();
    let is_inside = |(index, burst): &&(usize, &[Run])| {
        steps.get(*index).is_some_and(|step| step.begin_ns() < burst[0].end_ns)
    };
    let present = bursts.iter().filter(is_inside).count();
    if present * 10 > steps.len() * if is_evaluation { 9 } else { 5 } {
        return false;
    }
    let mut is_loop = false;
    for (index, burst) in bursts {
        let (first, last) = (burst[0], burst[burst.len() - 1]);
        // Each of its runs has some time on the host before it, the first one too.
        let lead = last.end_ns.abs_diff(first.end_ns) / (burst.len() as u64 - 1).max(1);
        let from_ns = first.start_ns.min(first.end_ns.saturating_sub_unsigned(lead));
        let is_long = last.end_ns.saturating_sub(from_ns) > period_ns / 4;
        if is_evaluation || is_long && (burst.len() > 2 || first.compute_ns > period_ns.unsigned_abs() / 4) {
            is_loop = true;
            range.add(from_ns, last.end_ns);
            if let Some(step) = steps.get_mut(index) {
                let taken = last.end_ns.saturating_sub(from_ns.max(step.begin_ns())).max(0).unsigned_abs();
                step.other_loop_ns = step.other_loop_ns.max(taken.min(step.period_ns));
            }
        }
    }
    is_loop
}

/// Whether the host's loop ran for several steps before the first op, or after the last.
fn is_partly_traced(prepass: &Prepass, period_ns: i64) -> bool {
    let slack = period_ns.saturating_mul(2);
    let Some((from, until)) = prepass.ops.0 else { return false };
    // A marker that only waits long for its batch, or writes a checkpoint, has missed no op.
    prepass.markers.values().chain(prepass.launches.values()).any(|of| {
        of.marks.first().is_some_and(|first| from.saturating_sub(first.end_ns) > slack)
            || of.marks.last().is_some_and(|last| last.start_ns.saturating_sub(until) > slack)
    })
}
