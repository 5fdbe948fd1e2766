//! Finds when the host launched each run of a program.

use std::collections::HashSet;

use crate::names;
use crate::summary::prepass::{Prepass, Program, Run};

/// A device that was idle for this long before a run had nothing queued.
const DRAINED_NS: i64 = 1_000_000;
/// JAX blocks a dispatch once 32 runs are queued.
const DEEPEST_QUEUE: isize = 32;

pub(super) struct Launches {
    /// For each run of the program. Unknown for one that was launched before the window.
    pub of_runs: Vec<Option<i64>>,
    /// Every launch in the trace, in order, whether or not its run is there.
    pub all: Vec<i64>,
    /// How many have no run in the trace, because it ended first.
    pub pending: usize,
    /// Otherwise each run may have been launched a few launches earlier.
    pub is_exact: bool,
    pub line_id: Option<i64>,
}

pub(super) fn of(prepass: &Prepass, programs: &[Program], program: &Program) -> Option<Launches> {
    by_dispatch(prepass, programs, program).or_else(|| by_flow(prepass, program))
}

/// A dispatch event names only the function, so it is matched by order with the runs of all its programs.
fn by_dispatch(prepass: &Prepass, programs: &[Program], program: &Program) -> Option<Launches> {
    let function = names::function(&program.name);
    let dispatches = prepass.launches.get(&function)?;
    let namesakes = programs.iter().filter(|other| other.name == program.name);
    let mut runs: Vec<_> = namesakes
        .flat_map(|other| other.runs.iter().map(move |run| (*run, std::ptr::eq(other, program))))
        .collect();
    runs.sort_by_key(|(run, _)| run.end_ns);
    let (runs, is_own): (Vec<_>, Vec<_>) = runs.into_iter().unzip();

    let all: Vec<_> = dispatches.marks.iter().map(|mark| mark.start_ns).collect();
    let latest = latest_lead(&runs, &all)?;
    // A program that runs now and then has the same place among the launches as among the runs.
    let rare =
        programs.iter().filter(|other| other.runs.len() * 3 < runs.len() * 2 && other.name != program.name);
    let landmark =
        rare.filter_map(|other| Some((other, prepass.launches.get(&names::function(&other.name))?)));
    let lead = landmark.max_by_key(|(other, _)| other.runs.len()).and_then(|(other, its_launches)| {
        let among_launches: HashSet<_> =
            its_launches.marks.iter().map(|mark| all.partition_point(|at| *at < mark.start_ns)).collect();
        let among_runs =
            other.runs.iter().take(64).map(|its| runs.partition_point(|run| run.end_ns <= its.end_ns));
        let fits = |lead: &isize| {
            let places = among_runs.clone().filter_map(|place| place.checked_add_signed(*lead));
            places.filter(|place| (1..all.len()).contains(place)).all(|place| among_launches.contains(&place))
        };
        (latest - DEEPEST_QUEUE..=latest).rev().find(fits)
    });
    let mut launches = paired(&runs, all, lead.unwrap_or(latest));
    launches.line_id = Some(dispatches.line_id);
    if is_own.contains(&false) {
        let own = launches.of_runs.iter().zip(&is_own).filter(|(_, is_own)| **is_own);
        launches.of_runs = own.map(|(at, _)| *at).collect();
        launches.all = launches.of_runs.iter().flatten().copied().collect();
    }
    Some(launches)
}

fn by_flow(prepass: &Prepass, program: &Program) -> Option<Launches> {
    let of_runs: Vec<_> = program.runs.iter().map(|run| prepass.enqueued.get(&run.id?).copied()).collect();
    let mut all: Vec<_> = of_runs.iter().flatten().copied().collect();
    all.sort_unstable();
    (!all.is_empty()).then_some(Launches { of_runs, all, pending: 0, is_exact: true, line_id: None })
}

/// A device runs what it is given in order. How much was queued when the window opened is unknown, so each
/// run gets the latest launch that leaves no run starting before its own. Once the queue drains, that is exact.
pub(super) fn in_order(runs: &[Run], all: Vec<i64>) -> Option<Launches> {
    latest_lead(runs, &all).map(|lead| paired(runs, all, lead))
}

/// What to add to a run's index to get that of its launch, at most.
fn latest_lead(runs: &[Run], all: &[i64]) -> Option<isize> {
    // The host's tracer stops first, so runs after its last launch may have launches that it missed.
    let last = *all.last()?;
    let telling = runs.partition_point(|run| run.start_ns < last) + 1;
    let lead = |(index, run): (usize, &Run)| {
        all.partition_point(|at| *at <= run.start_ns).cast_signed() - 1 - index.cast_signed()
    };
    runs.iter().enumerate().take(telling).map(lead).min()
}

fn paired(runs: &[Run], all: Vec<i64>, lead: isize) -> Launches {
    let launch = |index: usize| all.get(index.checked_add_signed(lead)?).copied();
    let of_runs: Vec<_> = (0..runs.len()).map(launch).collect();
    let follows_idle = |(pair, launch): (&[Run], &Option<i64>)| {
        launch.is_some_and(|at| at.saturating_sub(pair[0].end_ns) > DRAINED_NS)
    };
    let is_exact = runs.windows(2).zip(of_runs.iter().skip(1)).any(follows_idle);
    let pending = all.len().saturating_sub(runs.len().saturating_add_signed(lead));
    Launches { of_runs, all, pending, is_exact, line_id: None }
}
