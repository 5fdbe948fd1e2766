//! `stopped`: the trace ends in silence. A hang and a pause that outlasts the window look alike in it.

use sliceprof_trace::summary::StepSource;

use crate::analysis::job::{Host, Job, window};
use crate::analysis::{Finding, FindingKind};
use crate::step_times::StepTimes;
use crate::words::{milliseconds, some_of, time};

/// A silence is a finding once it passes one of these, in steps and in nanoseconds.
const SILENCES: [(f64, f64); 2] = [(5.0, 2.4e9), (20.0, 1.2e9)];

pub(super) fn detect(hosts: &[Host], job: &Job, step_times: &StepTimes) -> Option<Finding> {
    // A job that ends a trace has not stopped, and its other hosts may only be waiting for the export.
    if job.was_stopped_on_a_host {
        return None;
    }
    let step_ns = step_times.step_ns?;
    let (opened_ns, closed_ns) = window(hosts, job)?;
    let last_sign = |host: &Host| host.on_common_clock(host.summary.loop_stats().active_until_ns);
    let silence_ns = closed_ns.saturating_sub(hosts.iter().map(last_sign).max()?) as f64;
    let longest_ns = step_times.periods_ns.iter().copied().fold(0.0, f64::max);
    // A full device buffer also ends the ops, but not the host's launches and markers.
    let sees_both = |host: &Host| {
        let summary = &host.summary;
        summary.marker.is_some() && summary.source() != StepSource::HostMarkers
    };
    let is_silent = SILENCES.iter().any(|(steps, ns)| silence_ns >= ns.max(steps * step_ns));
    if !is_silent || silence_ns < 1.5 * longest_ns || !hosts.iter().any(sees_both) {
        return None;
    }

    let first = first_to_stop(hosts);
    let who = some_of(&first.iter().map(|index| hosts[*index].name.as_str()).collect::<Vec<_>>());
    let on_device = first.first().is_some_and(|index| hosts[*index].summary.loop_stats().unfinished_runs > 0);
    let (cause, whom) = match (first.is_empty(), on_device) {
        (false, false) => {
            ("no step was launched", format!("{who} stopped first, and launched no further step."))
        }
        (false, true) => ("a run did not end", format!("{who} stopped first, inside a run.")),
        (true, _) if !job.unread.is_empty() => {
            let unread = some_of(&job.unread);
            ("unknown", format!("The hosts that were read stopped alike; there is no trace of {unread}."))
        }
        (true, _) => ("unknown", "The traces cannot tell who stopped first.".into()),
    };
    let last_steps = hosts.iter().filter_map(|host| Some((host.summary.steps.last()?, &host.summary)));
    let step =
        last_steps.filter(|(_, summary)| summary.loop_stats().has_numbers).map(|(step, _)| step.number).min();
    let after = step.map(|number| format!(" after step {number}")).unwrap_or_default();
    let share = (silence_ns / closed_ns.abs_diff(opened_ns) as f64).min(1.0);
    Some(Finding {
        cause: cause.into(),
        advice: "A trace cannot tell whether they go on, as they do after a checkpoint. Capture again; if there is still \
                 no step, take every rank's stack with `sliceprof capture --backend stacks`, which needs a job under \
                 `sliceprof run`, or with `py-spy dump`."
            .into(),
        summary: format!(
            "Steps of {} had stopped{after}, {} before the window closed. {whom}",
            time(step_ns),
            time(silence_ns),
        ),
        title: "steps had stopped".into(),
        step,
        duration_ms: Some(milliseconds(silence_ns)),
        ..Finding::against(FindingKind::Stopped, hosts, first, share, 0.0)
    })
}

/// The others go on until they need the one that stopped, so it is the one that got least far.
fn first_to_stop(hosts: &[Host]) -> Vec<usize> {
    let progress = |host: &Host| {
        let step_times = host.summary.loop_stats();
        (step_times.unfinished_runs > 0, step_times.unfinished_ops)
    };
    let stepping = || hosts.iter().enumerate().filter(|(_, host)| host.summary.source.is_some());
    let least = stepping().map(|(_, host)| progress(host)).min();
    let first: Vec<_> =
        stepping().filter(|(_, host)| Some(progress(host)) == least).map(|(index, _)| index).collect();
    // Within a run, hosts differ in how many ops come before their first wait. Only a lone one is telling.
    let most = if least.is_some_and(|(in_a_run, _)| in_a_run) {
        usize::from(hosts.len() > 2)
    } else {
        hosts.len() / 2
    };
    if first.len() <= most { first } else { Vec::new() }
}
