//! What it takes to call a job healthy.

use sliceprof_core::statistics::median;
use sliceprof_trace::summary::Step;

use super::align::{Grid, MIN_STEPS};
use super::detect::{Detections, SENSITIVITY};
use super::job::{Host, Job, missing_devices, window};
use super::table::StepTable;
use crate::words::{clip, count, percent, some_of, time};

const MIN_ACCOUNTED: f64 = 0.9;
/// Collectives that take this much of a step, with nobody late, may be hiding a slow link.
const LONG_TRANSFERS: f64 = 0.4;

/// Why the lack of a finding against a host proves nothing.
#[derive(Debug, thiserror::Error)]
pub(super) enum Doubt {
    /// Nothing else casts doubt.
    #[error("there is only one")]
    OneHost,
    /// The reason, and what to do about it.
    #[error("{0}")]
    Because(String),
}

pub(super) fn doubt(
    hosts: &[Host],
    job: &Job,
    grid: &Grid,
    table: Option<&StepTable>,
    found: &Detections,
) -> Option<Doubt> {
    reason(hosts, job, grid, table, found).map(Doubt::Because).or((hosts.len() < 2).then_some(Doubt::OneHost))
}

/// Whether collectives take so much of a step that the job is not called healthy, though no host is late.
pub(super) fn has_long_transfers(table: &StepTable) -> bool {
    let transfer = table.rows().map(|row| table.typical(row, |step| step.wait_ns)).fold(f64::MAX, f64::min);
    transfer >= LONG_TRANSFERS * table.step_ns && table.members.len() == 1
}

fn reason(
    hosts: &[Host],
    job: &Job,
    grid: &Grid,
    table: Option<&StepTable>,
    found: &Detections,
) -> Option<String> {
    if grid.times.step_ns.is_none() && hosts.iter().all(|host| host.summary.is_torch) {
        return Some(
            "no trace holds a whole step, as none has a ProfilerStep or two steps of an optimizer. Give the \
             profiler a schedule and call its step(), or name an annotation with --step-name"
                .into(),
        );
    } else if grid.times.step_ns.is_none() {
        return Some(
            "no trace holds a whole step, as no XLA program runs again and again and no StepTraceAnnotation \
             times one. Capture for longer than a few steps, while the job is stepping"
                .into(),
        );
    }
    missing_hosts(hosts, job, grid).or_else(|| {
        let Some(table) = table else {
            let shared = count(grid.numbers.len().min(grid.times.uninterrupted_ns().count()), "whole step");
            return Some(format!("the hosts share {shared}, and it takes {MIN_STEPS}; capture for longer"));
        };
        unaccounted(hosts, job, table).or_else(|| unexplained(table, found))
    })
}

fn missing_hosts(hosts: &[Host], job: &Job, grid: &Grid) -> Option<String> {
    let left_out = hosts.iter().enumerate().filter(|(index, _)| grid.row_of(*index).is_none());
    let left_out: Vec<_> = left_out.map(|(_, host)| host.name.as_str()).collect();
    if !job.unread.is_empty() {
        let unread = some_of(&job.unread);
        Some(format!("no trace of {unread} was read, and the others may be waiting there"))
    } else if hosts.len() < 2 {
        None
    } else if !left_out.is_empty() {
        Some(format!("{} lacks the steps or the collectives that the others recorded", some_of(&left_out)))
    } else if hosts.iter().all(|host| host.summary.collective_ns.is_none()) {
        Some("the traces show no collectives, in which one would wait for another".into())
    } else {
        let (seen, all) = missing_devices(hosts)?;
        Some(format!("the traces show {seen} of the job's {all} devices; capture every host"))
    }
}

fn unaccounted(hosts: &[Host], job: &Job, table: &StepTable) -> Option<String> {
    let (from, until) = window(hosts, job)?;
    let first =
        hosts.iter().map(|host| host.on_common_clock(host.summary.loop_stats().from_ns)).max()? as f64;
    let last =
        hosts.iter().map(|host| host.on_common_clock(host.summary.loop_stats().until_ns)).min()? as f64;
    // Each edge cuts a step, and a cut run can spoil the next.
    let edge = 2.0 * table.step_ns;
    let missed = (first - edge - from as f64).max(0.0) + (until as f64 - last - edge).max(0.0);
    let accounted = (1.0 - missed / until.abs_diff(from).max(1) as f64).max(0.0);
    let ends_early =
        |host: &&Host| host.stopped_ns().is_some_and(|ns| until as f64 - ns as f64 > edge.max(missed / 2.0));
    let cut_short: Vec<_> = hosts.iter().filter(ends_early).map(|host| host.name.as_str()).collect();
    // A few steps that a device missed do not explain a long silence of the whole loop.
    let lacks_device_events = |host: &Host| {
        let stats = host.summary.loop_stats();
        let active = stats.active_until_ns.abs_diff(stats.active_from_ns);
        let left_out = active.saturating_sub(stats.until_ns.abs_diff(stats.from_ns));
        stats.partly_traced && left_out as f64 > missed / 2.0
    };
    let why = if !cut_short.is_empty() {
        &format!("the trace of {} ends early; capture again", some_of(&cut_short))
    } else if hosts.iter().any(|host| host.summary.loop_stats().is_truncated) {
        "it holds more runs than are read; capture a shorter window"
    } else if hosts.iter().any(lacks_device_events) {
        "a device's events begin late or stop early; capture a shorter window"
    } else {
        "the job paused or stopped at its edge; capture again, for longer"
    };
    (accounted < MIN_ACCOUNTED)
        .then(|| format!("whole steps fill only {} of the window, as {why}", percent(accounted)))
}

fn unexplained(table: &StepTable, found: &Detections) -> Option<String> {
    let across = |part: &dyn Fn(usize) -> f64| median(table.rows().map(part)).unwrap_or(0.0);
    let slower = |row: usize| {
        let healthy = table.baseline.get(row);
        healthy.map_or(0.0, |usual| table.typical(row, Step::busy_ns) - usual.busy_ns())
    };
    let long = table.per_step(|step| (table.period_ns(step) - 2.0 * table.step_ns).max(0.0));
    if found.is_noisy && table.hosts.len() > 1 {
        Some(format!("{} steps are too few for how much they vary; capture for longer", table.steps().len()))
    } else if found.may_idle_at_barrier {
        Some("hosts that wait for each other at a barrier look idle too; wrap any barrier in a TraceAnnotation".into())
    } else if across(&slower) >= SENSITIVITY * table.step_ns {
        Some(format!(
            "all need {} more than in the baseline; `sliceprof compare` says why",
            time(across(&slower))
        ))
    } else if let Some(row) = table.rows().find(|row| -slower(*row) >= SENSITIVITY * table.step_ns) {
        Some(format!(
            "{} needs {} less than in the baseline, so that is no healthy run of this job; give another, or none",
            clip(&table.host(row).name, 64),
            time(-slower(row))
        ))
    } else if found.findings.is_empty() && table.share(long) >= SENSITIVITY {
        Some(format!(
            "a few long steps take {} of the time, with no host late in them",
            percent(table.share(long))
        ))
    } else {
        None
    }
}
