//! What it takes to call a job healthy.

use sliceprof_trace::statistics::median;
use sliceprof_trace::summary::{Device, Step, Summary};

use super::align::{Grid, MIN_STEPS};
use super::detect::{Found, SENSITIVITY};
use super::table::Table;
use super::{Host, Job};
use crate::rhythm::Pace;
use crate::words::{count, percent, some_of, time};

const MIN_ACCOUNTED: f64 = 0.9;
/// Collectives that take this much of a step, with nobody late, may be hiding a slow link.
const LONG_TRANSFERS: f64 = 0.4;
/// How long a profiler may take to stop. A trace's own times include that.
const STOPPING_NS: [(Device, u64); 3] =
    [(Device::Cpu, 100_000_000), (Device::Gpu, 5_000_000_000), (Device::Tpu, 5_000_000_000)];

/// Why the lack of a finding against a host proves nothing, and what to do about it.
pub(super) fn doubt(
    hosts: &[Host],
    job: &Job,
    grid: &Grid,
    pace: &Pace,
    table: Option<&Table>,
    found: &Found,
) -> Option<String> {
    if pace.step_ns.is_none() {
        return Some(
            "no trace holds a whole step, as no XLA program runs again and again and no StepTraceAnnotation \
             times one. Capture for longer than a few steps, while the job is stepping"
                .into(),
        );
    }
    missing_hosts(hosts, job, grid).or_else(|| {
        let Some(table) = table else {
            let shared = count(grid.numbers.len().min(pace.uninterrupted_ns().count()), "whole step");
            return Some(format!("the hosts share {shared}, and it takes {MIN_STEPS}; capture for longer"));
        };
        unaccounted(hosts, job, table).or_else(|| unexplained(table, found))
    })
}

fn missing_hosts(hosts: &[Host], job: &Job, grid: &Grid) -> Option<String> {
    let summary = || hosts.iter().map(|host| &host.summary);
    let compared: std::collections::HashSet<_> = grid.rows.iter().map(|row| row.host).collect();
    let left_out = hosts.iter().enumerate().filter(|(index, _)| !compared.contains(index));
    let left_out: Vec<_> = left_out.map(|(_, host)| host.name.as_str()).collect();
    let seen: u64 = summary().map(|summary| u64::from(summary.role().local_devices)).sum();
    let all = summary().map(|summary| u64::from(summary.role().job_devices)).max().unwrap_or(0);
    if !job.unread.is_empty() {
        let unread = some_of(&job.unread.iter().map(String::as_str).collect::<Vec<_>>());
        Some(format!("no trace of {unread} was read, and the others may be waiting there"))
    } else if hosts.len() < 2 {
        Some("there is only one".into())
    } else if !left_out.is_empty() {
        Some(format!("{} lacks the steps or the collectives that the others recorded", some_of(&left_out)))
    } else if summary().all(|summary| summary.collective_ns.is_none()) {
        Some("the traces show no collectives, in which one would wait for another".into())
    } else {
        (seen < all).then(|| format!("the traces show {seen} of the job's {all} devices; capture every host"))
    }
}

/// When the window opened and closed, on the common clock.
pub(super) fn window(hosts: &[Host], job: &Job) -> Option<(i64, i64)> {
    if let Some(window) = job.window {
        return Some((0, i64::try_from(window.as_nanos()).ok()?));
    }
    let of = |host: &Host| {
        let (summary, pace) = (&host.summary, host.summary.loop_stats());
        let stopping =
            STOPPING_NS.iter().find(|(device, _)| *device == summary.device()).map_or(0, |(_, ns)| *ns);
        let (from, until) = match pace.recorded_ns {
            0 => (pace.active_from_ns, pace.active_until_ns),
            ns => (zero_ns(summary), zero_ns(summary).saturating_add_unsigned(ns.saturating_sub(stopping))),
        };
        [from, until.max(pace.active_until_ns)].map(|ns| ns.saturating_add(host.shift_ns))
    };
    // Another tool's traces need not have begun together, and only their overlap is a window.
    hosts.iter().map(of).reduce(|a, b| [a[0].max(b[0]), a[1].min(b[1])]).map(|[from, until]| (from, until))
}

/// Where a trace begins in its own times, which are either Unix times or count from its start.
fn zero_ns(summary: &Summary) -> i64 {
    summary.start_time_ns.filter(|start| summary.first_line_ns > start / 2).unwrap_or(0)
}

fn unaccounted(hosts: &[Host], job: &Job, table: &Table) -> Option<String> {
    let (from, until) = window(hosts, job)?;
    let on_common_clock = |host: &Host, ns: i64| ns.saturating_add(host.shift_ns) as f64;
    let first = hosts
        .iter()
        .map(|host| on_common_clock(host, host.summary.loop_stats().from_ns))
        .fold(f64::MIN, f64::max);
    let last = hosts
        .iter()
        .map(|host| on_common_clock(host, host.summary.loop_stats().until_ns))
        .fold(f64::MAX, f64::min);
    // Each edge cuts a step, and a cut run can spoil the next.
    let edge = 2.0 * table.step_ns;
    let missed = (first - edge - from as f64).max(0.0) + (until as f64 - last - edge).max(0.0);
    let accounted = (1.0 - missed / until.abs_diff(from).max(1) as f64).max(0.0);
    let why = if hosts.iter().any(|host| host.summary.loop_stats().is_truncated) {
        "it holds more runs than are read; capture a shorter window"
    } else if hosts.iter().any(|host| host.summary.loop_stats().partly_traced) {
        "a device's events begin late or stop early; capture a shorter window"
    } else {
        "the job paused or stopped at its edge; capture again, for longer"
    };
    (accounted < MIN_ACCOUNTED)
        .then(|| format!("whole steps fill only {} of the window, as {why}", percent(accounted)))
}

fn unexplained(table: &Table, found: &Found) -> Option<String> {
    let across = |part: &dyn Fn(usize) -> f64| median(table.rows().map(part)).unwrap_or(0.0);
    let transfer = table.rows().map(|row| table.typical(row, |step| step.wait_ns)).fold(f64::MAX, f64::min);
    let slower = |row: usize| {
        let healthy = table.baseline.get(row);
        healthy.map_or(0.0, |usual| table.typical(row, Step::busy_ns) - usual.compute_ns - usual.rest_ns)
    };
    let long = table.per_step(|step| (table.periods_ns[step] - 2.0 * table.step_ns).max(0.0));
    if found.is_noisy {
        Some(format!("{} steps are too few for how much they vary; capture for longer", table.steps().len()))
    } else if across(&slower) >= SENSITIVITY * table.step_ns {
        Some(format!(
            "all need {} more than in the baseline; `sliceprof compare` says why",
            time(across(&slower))
        ))
    } else if found.findings.is_empty() && table.share(long) >= SENSITIVITY {
        Some(format!(
            "a few long steps take {} of the time, with no host late in them",
            percent(table.share(long))
        ))
    } else {
        (transfer >= LONG_TRANSFERS * table.step_ns && table.members().len() == 1).then(|| {
            let share = percent(transfer / table.step_ns);
            format!("even the last host to arrive spends {share} of a step in collectives, which a slow link would \
                     also cause; give a healthy run as --baseline")
        })
    }
}
