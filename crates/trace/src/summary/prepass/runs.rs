//! Program runs, and how to tell those that the window's edges cut.

use std::collections::HashMap;

use crate::names;
use sliceprof_core::statistics::median;

/// Of each sort of event no more are kept: it is a step every 10 ms for over two minutes.
pub const MAX_KEPT: usize = 1 << 14;

/// Programs of one name are the same step on other shapes if their sizes are within this ratio of the next.
/// An evaluation that shares the name is about a third of the size.
const ALIKE: f64 = 2.5;

/// No run counts for more than so many usual ones.
const OUTSIZED: f64 = 10.0;

/// Python takes about as long to launch a shorter run as the device takes to do it.
const SMALL_RUN_NS: f64 = 1e6;
/// A small program is dwarfed by one whose runs are so many times as long.
const DWARFED: f64 = 100.0;

#[derive(Debug, Clone, Copy, Default)]
pub(in crate::summary) struct Run {
    pub start_ns: i64,
    pub end_ns: i64,
    /// On a CPU its run id, which every host shares. On a TPU the flow id that leads to its launch.
    pub id: Option<i64>,
    /// Zero where the trace shows the run as one event.
    pub ops: u32,
    /// Its time outside collectives, where that is known, and else its length.
    pub compute_ns: u64,
    /// Whether the trace lacks a part of it. If that is the beginning, its end is still true.
    pub is_cut: bool,
}

#[derive(Debug, Default)]
pub(in crate::summary) struct Program {
    /// Of several compilations of one function, the one that ran most.
    pub id: u64,
    pub name: String,
    /// In order of their ends.
    pub runs: Vec<Run>,
}

impl Run {
    pub fn length(&self) -> u64 {
        self.end_ns.abs_diff(self.start_ns)
    }
}

impl Program {
    /// How large it is, over all its runs. A run that was preempted must not make a small program the largest.
    pub fn compute_ns(&self) -> f64 {
        let usual = median(self.runs.iter().filter(|run| !run.is_cut).map(|run| run.compute_ns as f64));
        let most = usual.filter(|usual| *usual > 0.0).map_or(f64::INFINITY, |usual| OUTSIZED * usual);
        self.runs.iter().map(|run| most.min(run.compute_ns as f64)).sum()
    }

    fn run_ns(&self) -> f64 {
        median(self.runs.iter().map(|run| run.length() as f64)).unwrap_or(0.0)
    }

    /// The first and the last run are cut if they are smaller than all between them.
    pub(super) fn mark_cuts(&mut self) {
        self.runs.sort_unstable_by_key(|run| (run.end_ns, run.start_ns));
        let size = |run: &Run| if run.ops > 0 { run.ops.into() } else { run.length() };
        let slack = |run: &Run| if run.ops > 0 { 0 } else { run.length() / 20 };
        match &mut self.runs[..] {
            [first, last] => {
                // Either may be cut, unless they are alike.
                let differ = size(first).abs_diff(size(last)) > slack(first);
                (first.is_cut, last.is_cut) = (differ, differ);
            }
            [first, inner @ .., last] => {
                let least = inner.iter().map(|run| size(run) - slack(run)).min().unwrap_or(0);
                (first.is_cut, last.is_cut) = (size(first) < least, size(last) < least);
            }
            _ => {}
        }
    }
}

/// For each program of a device, whether it is too small to be the step: an eager op, or a helper that others dwarf.
pub(in crate::summary) fn are_minor(programs: &[Program]) -> Vec<bool> {
    let may_be_step = |program: &&Program| {
        !names::is_evaluation(&program.name) && !names::is_sync(&names::function(&program.name))
    };
    let sizes = programs.iter().filter(may_be_step).map(|program| (program.compute_ns(), program.run_ns()));
    let (largest_ns, its_run_ns) = sizes.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let is_minor = |program: &Program| {
        let (run_ns, all_ns) = (program.run_ns(), program.compute_ns());
        let is_dwarfed = DWARFED * run_ns <= its_run_ns && all_ns < largest_ns || 10.0 * all_ns < largest_ns;
        let is_eager = names::is_eager(&names::function(&program.name));
        run_ns < SMALL_RUN_NS
            && (is_eager || is_dwarfed && !names::has_word(&program.name, &["train", "step"]))
    };
    programs.iter().map(is_minor).collect()
}

/// Gathers ops that name their run. A run's ops lie on several threads.
#[derive(Default)]
pub(super) struct RunsById {
    runs: Vec<(u64, Run)>,
    index: HashMap<(u64, i64), usize>,
    last: usize,
    /// Set once room has run out. Later ops are ignored.
    pub horizon_ns: Option<i64>,
}

impl RunsById {
    #[inline]
    pub fn add(&mut self, program: u64, id: i64, start_ns: i64, end_ns: i64, computes: bool) {
        if self.runs.len() >= MAX_KEPT {
            self.forget_latest();
        }
        if self.horizon_ns.is_some_and(|horizon| start_ns >= horizon) {
            return;
        }
        if self.runs.get(self.last).is_none_or(|(known, run)| (*known, run.id) != (program, Some(id))) {
            self.last = match self.index.get(&(program, id)) {
                Some(index) => *index,
                None => {
                    self.index.insert((program, id), self.runs.len());
                    self.runs.push((program, Run { start_ns, end_ns, id: Some(id), ..Run::default() }));
                    self.runs.len() - 1
                }
            };
        }
        let (_, run) = &mut self.runs[self.last];
        (run.start_ns, run.end_ns) = (run.start_ns.min(start_ns), run.end_ns.max(end_ns));
        run.ops = run.ops.saturating_add(1);
        run.compute_ns = run.compute_ns.saturating_add(if computes { end_ns.abs_diff(start_ns) } else { 0 });
    }

    /// Threads are read one after another, so the runs that are still to come may be the earliest.
    fn forget_latest(&mut self) {
        self.runs.sort_unstable_by_key(|(_, run)| run.start_ns);
        self.horizon_ns = self.runs.drain(MAX_KEPT * 3 / 4..).next().map(|(_, run)| run.start_ns);
        self.index.clear();
        self.index.extend(
            (0..).zip(&self.runs).filter_map(|(place, (program, run))| Some(((*program, run.id?), place))),
        );
    }

    pub fn programs(mut self, names: &HashMap<u64, String>) -> Vec<Program> {
        self.index = HashMap::new();
        self.runs.sort_unstable_by_key(|(program, _)| *program);
        let program = |runs: &[(u64, Run)]| {
            let id = runs[0].0;
            let name = names.get(&id).cloned().unwrap_or_default();
            let mut program = Program { id, name, runs: runs.iter().map(|(_, run)| *run).collect() };
            program.mark_cuts();
            program
        };
        self.runs.chunk_by(|a, b| a.0 == b.0).map(program).collect()
    }
}

/// Joins the compilations of one function, as a job with several batch shapes has.
pub(super) fn tidy(mut programs: Vec<Program>) -> Vec<Program> {
    programs.retain(|program| !program.runs.is_empty());
    let last_start = programs.iter().flat_map(|program| &program.runs).map(|run| run.start_ns).max();
    let size =
        |program: &Program| median(program.runs.iter().map(|run| run.compute_ns as f64)).unwrap_or(0.0);
    let mut sized: Vec<_> = programs.into_iter().map(|program| (size(&program), program)).collect();
    sized.sort_by(|(a, one), (b, other)| one.name.cmp(&other.name).then(a.total_cmp(b)));
    sized.dedup_by(|(next_size, next), (size, kept)| {
        let is_same = next.name == kept.name
            && *next_size <= ALIKE * *size
            && !names::is_anonymous(&names::function(&kept.name));
        if is_same {
            if next.runs.len() > kept.runs.len() {
                kept.id = next.id;
            }
            kept.runs.append(&mut next.runs);
            *size = *next_size;
        }
        is_same
    });
    let finish = |(_, mut program): (f64, Program)| {
        program.runs.sort_by_key(|run| run.end_ns);
        // A device runs one program after another, so only its very last run can lack its end.
        let ended = program.runs.iter_mut().skip(1).filter(|run| Some(run.end_ns) < last_start);
        ended.for_each(|run| run.is_cut = false);
        program
    };
    sized.into_iter().map(finish).collect()
}
