//! From the summaries of all hosts to findings and a verdict.
//!
//! `align` lines the steps up, and `table` works out what each host needed on each. Every kind of finding
//! is then one small detector over that table.

pub(crate) mod align;
mod cause;
mod detect;
mod evidence;
mod finding;
#[cfg(test)]
mod robustness;
mod roles;
#[cfg(test)]
mod simulation;
mod table;
#[cfg(test)]
mod tests;

use std::time::Duration;

use align::Grid;
pub(crate) use cause::{Side, UNANNOTATED};
pub(crate) use finding::{Finding, Kind, Straggler, Verdict};
use sliceprof_core::steps::{self, Assessment, Runs};
use sliceprof_trace::summary::{Summary, runs_of};
use table::Table;

use crate::rhythm::Pace;
use crate::words::{clip, count, percent, time};

const MAX_LINE: usize = 299;

/// One host of a job. With several processes on a machine, one of those.
#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    /// What to add to the summary's times to put them on the clock that all hosts share.
    pub shift_ns: i64,
    pub summary: Summary,
}

/// What is known of a job beyond its traces.
#[derive(Debug, Clone, Default)]
pub struct Job {
    /// The hosts that should have a trace, and have none that was read.
    pub unread: Vec<String>,
    /// How long the capture's window was.
    pub window: Option<Duration>,
}

/// What the user knows of the hosts. Each list has an entry for every host, or is empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct Known {
    /// Hosts with the same number are peers.
    pub roles: Vec<usize>,
    pub baseline: Vec<Healthy>,
}

/// A host's step in a healthy run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Healthy {
    pub compute_ns: f64,
    pub wait_ns: f64,
    pub rest_ns: f64,
}

/// What a capture needs to know of its traces. The hosts come in order of rank.
pub fn assess(hosts: &[Host], job: &Job) -> Assessment {
    let analysis = Analysis::of(hosts, job, &Known::default());
    Assessment {
        common_steps: common_steps(hosts, &analysis.grid),
        stalled: analysis.verdict == Verdict::Stalled,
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
    pub pace: Pace,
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
    pub fn of(hosts: &'a [Host], job: &Job, known: &Known) -> Self {
        let grid = align::align(hosts);
        let pace = grid.pace(hosts);
        let roles = roles::infer(hosts, &grid, &known.roles, pace.step_ns.unwrap_or(0.0));
        let table = Table::new(hosts, &grid, &roles, &pace, &known.baseline);
        let found = detect::all(hosts, job, &pace, table.as_ref());
        let doubt = evidence::doubt(hosts, job, &grid, &pace, table.as_ref(), &found);

        let verdict = Verdict::of(&found.findings, doubt.is_none());
        let line = clip(&line(&found.findings, doubt.as_deref(), &grid, &pace), MAX_LINE);
        let mut notes = found.notes;
        if let Some(doubt) = doubt.filter(|_| verdict == Verdict::Bottleneck) {
            notes.push(format!("Cannot tell whether a host is slow as well: {doubt}."));
        }
        let excess_ns = table.map(Table::into_excess).unwrap_or_default();
        let detect::Found { findings, stragglers, slow_slices, .. } = found;
        Self { grid, roles, excess_ns, pace, findings, stragglers, slow_slices, verdict, line, notes }
    }
}

fn line(findings: &[Finding], doubt: Option<&str>, grid: &Grid, pace: &Pace) -> String {
    let Some(step) = pace.step_ns.map(time) else {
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
        ([only], None) if only.kind == Kind::HostBound && only.share < 0.25 => {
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
