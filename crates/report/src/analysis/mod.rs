//! From the summaries of all hosts to findings and a verdict.
//!
//! `align` lines the steps up, and `table` works out what each host needed on each. Every kind of finding
//! is then one small detector over that table.

pub(crate) mod align;
mod cause;
mod cpu_delay;
mod detect;
mod evidence;
mod finding;
mod job;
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

use sliceprof_core::monitor::Diagnosis;
use sliceprof_core::steps::{self, Assessment, Runs};
use sliceprof_trace::summary::runs_of;

use self::align::Grid;
pub(crate) use self::cause::{Side, UNANNOTATED};
pub(crate) use self::finding::{Finding, FindingKind, Straggler, Verdict};
pub(crate) use self::job::{BaselineStep, Hints};
pub use self::job::{Host, Job};
use self::table::StepTable;
use crate::words::{clip, count, percent, time};

const MAX_LINE: usize = 299;

/// What a capture needs to know of its traces. The hosts come in order of rank.
pub fn assess(hosts: &[Host], job: &Job) -> Assessment {
    let analysis = Analysis::of(hosts, job, &Hints::default());
    Assessment {
        common_steps: common_steps(hosts, &analysis.grid),
        diagnosis: match analysis.findings.first() {
            Some(first) => Diagnosis::new(analysis.verdict == Verdict::Stalled, &first.ranks, &first.cause),
            None => Diagnosis::new(false, &[], &analysis.line),
        },
        finding: analysis.line,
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

        let verdict = Verdict::of(&found.findings, doubt.is_none());
        let line = clip(&line(&found.findings, doubt.as_deref(), &grid), MAX_LINE);
        let mut notes = found.notes;
        if let Some(doubt) = doubt.filter(|_| verdict == Verdict::Bottleneck) {
            notes.push(format!("Cannot tell whether a host is slow as well: {doubt}."));
        }
        let excess_ns = table.map(StepTable::into_excess).unwrap_or_default();
        let detect::Detections { findings, stragglers, slow_slices, .. } = found;
        Self { grid, roles, excess_ns, findings, stragglers, slow_slices, verdict, line, notes }
    }
}

fn line(findings: &[Finding], doubt: Option<&str>, grid: &Grid) -> String {
    let Some(step) = grid.times.step_ns.map(time) else {
        return format!("Cannot tell: {}.", doubt.unwrap_or_default());
    };
    let keep_pace = || {
        let steps = count(grid.numbers.len(), "step");
        format!("No straggler: {} hosts keep pace over {steps} of {step}.", grid.rows.len())
    };
    match (findings, doubt) {
        ([], None) => keep_pace(),
        ([], Some(doubt)) => format!("Cannot tell whether a host is slow: {doubt}. Steps take {step}."),
        // Many a job idles a little, and its user first wants to know that no host is at fault.
        ([only], None) if only.kind == FindingKind::HostBound && only.share < 0.25 => {
            format!("{} {}", keep_pace(), only.summary)
        }
        ([only], _) => only.summary.clone(),
        ([first, others @ ..], _) => {
            let next = others.iter().find(|other| !other.hosts.is_empty()).unwrap_or(&others[0]);
            let also = format!(" Also: {} ({}).", next.title, percent(next.share));
            clip(&first.summary, MAX_LINE.saturating_sub(also.chars().count())) + &also
        }
    }
}
