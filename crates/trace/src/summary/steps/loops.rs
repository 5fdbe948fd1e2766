//! Chooses the main program, and the marker that names its steps.

use super::launches;
use crate::names;
use crate::summary::prepass::{Marks, Prepass, Program, are_minor, holding};
use sliceprof_core::statistics::median;

/// A marker that holds more markers than this is an epoch, whatever it is called.
const MAX_MICROSTEPS: usize = 64;

/// The device that sets the pace, and its main program.
pub(super) fn main_program<'s>(prepass: &'s Prepass, name: Option<&str>) -> Option<(usize, &'s Program)> {
    let compute = |programs: &[Program]| programs.iter().map(Program::compute_ns).sum::<f64>();
    let busiest =
        prepass.devices.iter().max_by(|a, b| compute(&a.programs).total_cmp(&compute(&b.programs)))?;
    let main = match name {
        Some(name) => named(prepass, &busiest.programs, name),
        None => likeliest(prepass, &busiest.programs),
    }?;
    // A tracer that started late on one device cuts the first steps on all.
    twins(prepass, main).max_by_key(|(_, twin)| twin.runs[0].start_ns)
}

/// The same program on each device that runs it again and again.
pub(super) fn twins<'s>(prepass: &'s Prepass, main: &Program) -> impl Iterator<Item = (usize, &'s Program)> {
    prepass.devices.iter().enumerate().filter_map(|(index, device)| {
        let alike =
            device.programs.iter().filter(|program| program.name == main.name && repeats(prepass, program));
        Some((index, alike.max_by_key(|program| program.id == main.id)?))
    })
}

/// Whether the trace holds a whole step of it.
fn repeats(prepass: &Prepass, program: &Program) -> bool {
    program.runs.iter().skip(usize::from(prepass.drained_ns.is_none())).any(|run| !run.is_cut)
}

/// Small programs run as often as the main one, and an evaluation may be as large. So the main program is
/// the largest of those that keep running for most of the time.
fn likeliest<'s>(prepass: &Prepass, programs: &'s [Program]) -> Option<&'s Program> {
    let is_sync = |program: &Program| names::is_sync(&names::function(&program.name));
    let major = programs.iter().zip(are_minor(programs)).filter(|(_, is_minor)| !is_minor);
    let mut candidates: Vec<_> = major.map(|(program, _)| program).collect();
    let sizes = candidates.iter().filter(|program| !is_sync(program)).map(|program| program.compute_ns());
    let largest = sizes.fold(0.0, f64::max);
    candidates.retain(|program| repeats(prepass, program) && program.compute_ns() >= largest / 10.0);
    prefer(&mut candidates, |program| !is_sync(program));
    // Training beside a long evaluation may be small, and is still what the job is for.
    let is_training =
        |program: &&Program| repeats(prepass, program) && names::has_word(&program.name, &["train"]);
    if candidates.iter().all(|program| names::is_evaluation(&program.name)) {
        candidates.extend(programs.iter().filter(is_training));
    }
    prefer(&mut candidates, |program| !names::is_evaluation(&program.name));
    let longest = candidates.iter().map(|program| time_in_loop(program)).fold(0.0, f64::max);
    prefer(&mut candidates, |program| time_in_loop(program) >= 0.6 * longest);
    // Of two that are about as large, as in a GAN, every host must take the same.
    let largest = candidates.iter().map(|program| program.compute_ns()).fold(0.0, f64::max);
    prefer(&mut candidates, |program| program.compute_ns() >= 0.7 * largest);
    candidates.into_iter().min_by_key(|program| (&program.name, program.id))
}

/// The time for which a program comes round at its usual pace.
fn time_in_loop(program: &Program) -> f64 {
    let periods = || program.runs.windows(2).map(|pair| pair[1].end_ns.abs_diff(pair[0].end_ns) as f64);
    let usual = median(periods()).unwrap_or(0.0);
    usual + periods().map(|period| period.min(3.0 * usual)).sum::<f64>()
}

/// Narrows the choice, unless that leaves none.
pub(super) fn prefer<T>(candidates: &mut Vec<T>, is_better: impl Fn(&T) -> bool) {
    if candidates.iter().any(&is_better) {
        candidates.retain(is_better);
    }
}

/// The largest program that markers of this name launch, or that has this name.
fn named<'s>(prepass: &Prepass, programs: &'s [Program], name: &str) -> Option<&'s Program> {
    let share = |program: &Program| match prepass.markers.get(name) {
        Some(marks) => {
            let times = launches::of(prepass, programs, program).map_or_else(
                || program.runs.iter().map(|run| run.start_ns).collect(),
                |launches| launches.all,
            );
            launched_in(marks, &times) as f64 / times.len().max(1) as f64
        }
        None => f64::from(names::function(&program.name) == names::function(name)),
    };
    let weighed =
        programs.iter().filter(|program| repeats(prepass, program)).map(|program| (share(program), program));
    let weight = |(share, program): &(f64, &Program)| share * program.compute_ns();
    weighed
        .filter(|(share, _)| *share > 0.0)
        .max_by(|a, b| weight(a).total_cmp(&weight(b)))
        .map(|(_, main)| main)
}

fn launched_in(marks: &Marks, times: &[i64]) -> usize {
    times.iter().filter(|at| holding(&marks.marks, **at).is_some()).count()
}

/// The markers of the loop that makes these launches; with none, of the loop that takes most of the time.
pub(super) fn marker<'s>(
    prepass: &'s Prepass,
    name: Option<&str>,
    launches: &[i64],
) -> Option<(&'s str, &'s Marks)> {
    let all = || {
        let marked = prepass.markers.iter().filter(|(_, marks)| !marks.marks.is_empty());
        marked.map(|(name, marks)| (name.as_str(), marks))
    };
    if let Some(named) = all().find(|(known, _)| Some(*known) == name) {
        return Some(named);
    }
    let mut candidates: Vec<_> = all().collect();
    prefer(&mut candidates, |(name, _)| !names::is_epoch(name));
    prefer(&mut candidates, |(_, marks)| launched_in(marks, launches) > 0);
    prefer(&mut candidates, |(name, _)| !names::is_evaluation(name));
    let is_epoch = |marks: &Marks| all().any(|(_, inner)| held(marks, inner) > MAX_MICROSTEPS);
    prefer(&mut candidates, |(_, marks)| !is_epoch(marks));
    let outers = candidates.clone();
    prefer(&mut candidates, |(name, marks)| {
        outers.iter().all(|outer| outer.0 == *name || held(outer.1, marks) == 0)
    });
    let span = |marks: &Marks| marks.marks.iter().fold(0_u64, |sum, mark| sum.saturating_add(mark.length()));
    candidates.into_iter().max_by_key(|(_, marks)| (launched_in(marks, launches), span(marks)))
}

/// How many of `inner` lie within the first of `outer`.
pub(super) fn held(outer: &Marks, inner: &Marks) -> usize {
    let Some(outer) = outer.marks.first() else { return 0 };
    let from = inner.marks.partition_point(|mark| mark.start_ns < outer.start_ns);
    inner.marks[from..].partition_point(|mark| mark.end_ns <= outer.end_ns)
}
