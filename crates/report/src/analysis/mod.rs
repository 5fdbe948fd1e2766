//! From the summaries of all hosts to findings and a verdict.
//!
//! `align` lines the steps up, and `table` works out what each host needed on each. Every kind of finding
//! is then one small detector over that table.

pub(crate) mod align;
pub(crate) mod bound;
mod cause;
mod cpu_delay;
mod detect;
mod evidence;
mod finding;
mod headline;
mod job;
mod pairs;
#[cfg(test)]
mod robustness;
mod roles;
mod samples;
#[cfg(test)]
mod simulation;
mod suspect;
mod table;
#[cfg(test)]
mod tests;

use sliceprof_core::ledger::Diagnosis;
use sliceprof_core::steps::{self, Assessment, Runs};
use sliceprof_trace::summary::runs_of;

use self::align::Grid;
pub(crate) use self::bound::Bound;
pub(crate) use self::cause::UNANNOTATED;
use self::evidence::Doubt;
pub(crate) use self::finding::{Finding, FindingKind, Side, Straggler, Verdict};
pub(crate) use self::job::{BaselineStep, Hints};
pub use self::job::{Host, Job};
use self::table::StepTable;

impl Analysis<'_> {
    pub fn into_assessment(self, hosts: &[Host]) -> Assessment {
        Assessment {
            common_steps: common_steps(hosts, &self.grid),
            diagnosis: match self.findings.first() {
                Some(first) => Diagnosis::new(false, &first.ranks, &first.placed_cause()),
                None => Diagnosis::new(false, &[], &self.line),
            },
            finding: self.line,
        }
    }
}

fn common_steps(hosts: &[Host], grid: &Grid) -> Runs {
    let summary = || hosts.iter().map(|host| &host.summary);
    if summary().any(|summary| summary.is_sampled()) {
        // The grid holds a sample only.
        return steps::common(&Vec::from_iter(hosts.iter().map(|host| host.summary.whole_steps())));
    }
    let is_whole = grid.rows.len() == hosts.len();
    runs_of(&grid.numbers).filter(|_| is_whole).map(|[first, last]| first..=last).collect()
}

pub(crate) struct Analysis<'a> {
    pub grid: Grid<'a>,
    /// By row of the grid. Rows with the same number are peers.
    pub roles: Vec<usize>,
    /// By row, then by step: what a host needed beyond its peers. Empty where there is nothing to compare.
    pub excess_ns: Vec<Vec<f64>>,
    /// Worst first.
    pub findings: Vec<Finding>,
    /// The hosts that are slow or that pause, worst first.
    pub stragglers: Vec<Straggler>,
    pub slow_slices: Vec<u32>,
    pub bound: Option<Bound>,
    pub verdict: Verdict,
    /// The answer, in one line.
    pub line: String,
    pub notes: Vec<String>,
}

impl<'a> Analysis<'a> {
    pub fn of(hosts: &'a [Host], job: &Job, hints: &Hints) -> Self {
        let grid = align::align(hosts);
        let roles = roles::infer(hosts, &grid, &hints.roles);
        let table = StepTable::new(hosts, &grid, &roles, &hints.baseline);
        let found = detect::all(hosts, job, &grid, table.as_ref());
        let doubt = evidence::doubt(hosts, job, &grid, table.as_ref(), &found);

        let bound = Bound::of(hosts, &grid);
        let verdict = match Verdict::of(&found.findings, doubt.is_none()) {
            Verdict::Healthy if table.as_ref().is_some_and(evidence::has_long_transfers) => {
                Verdict::Bottleneck
            }
            verdict => verdict,
        };
        let line = headline::line(&found.findings, doubt.as_ref(), bound.as_ref(), &grid);
        let mut notes = found.notes;
        match doubt {
            Some(Doubt::OneHost) => notes.extend(job::missing_devices(hosts).map(|(seen, all)| {
                format!("The trace shows {seen} of the job's {all} devices, and its collectives may wait for the others.")
            })),
            Some(doubt) if verdict == Verdict::Bottleneck => {
                notes.push(format!("Cannot tell whether a host is slow as well: {doubt}."));
            }
            _ => {}
        }
        let excess_ns = table.map(StepTable::into_excess).unwrap_or_default();
        let detect::Detections { findings, stragglers, slow_slices, .. } = found;
        Self { grid, roles, excess_ns, findings, stragglers, slow_slices, bound, verdict, line, notes }
    }
}
