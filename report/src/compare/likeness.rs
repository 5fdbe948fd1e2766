//! Whether the steps of two reports are the same sort of thing.

use std::collections::BTreeMap;

use sliceprof_trace::names::is_evaluation;
use sliceprof_trace::statistics::{mean, median};

use super::estimate::periods;
use crate::Report;
use crate::analysis::Verdict;
use crate::analysis::align::MIN_STEPS;
use crate::report::{HostReport, TopOp};
use crate::words::{cell, clip, count};

/// Gives what the reader should know, or why the two cannot be compared.
pub(crate) fn check(base: &Report, new: &Report) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    for report in [base, new] {
        has_steps(report)?;
        if report.findings.is_none() {
            notes.extend(marker_steps(report)?);
        }
    }
    let size = |report: &Report| report.hosts.len() + report.absent.len() + report.unreadable.len();
    let device = |report: &Report| format!("{:?}", report.device).to_uppercase();
    let differs = if base.device != new.device {
        Some(format!("the base ran on {} and the new one on {}", device(base), device(new)))
    } else if size(base) != size(new) {
        Some(format!("the base has {} and the new one {}", count(size(base), "host"), size(new)))
    } else if base.findings.is_some() != new.findings.is_some() {
        work_differs(base, new)
    } else {
        loops_differ(base, new)
    };
    differs.map_or(Ok(notes), |differs| Err(format!("{differs}; record a new baseline")))
}

fn has_steps(report: &Report) -> Result<(), String> {
    let periods = periods(report);
    // The first release pooled the steps of hosts that shared none, which would overstate how many there are.
    let most = report.hosts.iter().map(|host| host.steps).max().unwrap_or(0);
    let steps = periods.len().min(usize::try_from(most).unwrap_or(usize::MAX));
    if report.verdict == Verdict::Stalled {
        Err(format!("in {}, the job stopped. {}", report.session, clip(&report.finding, 300)))
    } else if steps < MIN_STEPS || median(periods).is_none_or(|period| period <= 0.0) {
        let steps = count(steps, "whole step");
        Err(format!(
            "{} holds {steps}, and it takes {MIN_STEPS}; capture for longer, while the job is stepping",
            report.session
        ))
    } else {
        Ok(())
    }
}

/// The first release took markers for steps. Their periods are right only if they come at an even pace.
fn marker_steps(report: &Report) -> Result<Option<String>, String> {
    let periods = || report.step_periods_ms.iter().copied();
    let (usual, average) = (median(periods()), mean(periods()));
    let saved = format!(
        "the report of {} was saved by an older sliceprof, whose step was",
        clip(&report.session, 120)
    );
    if usual < average.map(|ms| 0.7 * ms) {
        let [usual, average] = [usual, average].map(cell);
        return Err(format!(
            "{saved} a dispatch or a part of a step (median {usual}, mean {average}); record a new baseline, or save \
             the report of that session again"
        ));
    }
    let is_dispatch = report.step_time_ms < usual.map(|ms| 0.9 * ms);
    Ok(is_dispatch
        .then(|| format!("{saved} its marker; the time from one marker to the next is compared instead")))
}

/// An older report may have stepped by an evaluation or by micro-steps. Then each op runs more or less often a step.
fn work_differs(base: &Report, new: &Report) -> Option<String> {
    let per_step = |report: &Report, op: &TopOp| {
        let steps: f64 = report.hosts.iter().map(|host| host.steps as f64 + 0.5).sum();
        op.occurrences as f64 / steps
    };
    let twin =
        |op: &TopOp| base.top_ops.iter().find(|known| (&known.name, &known.module) == (&op.name, &op.module));
    let ratios = new.top_ops.iter().filter_map(|op| Some(per_step(base, twin(op)?) / per_step(new, op)));
    let ratio = ratios.take(10).max_by(|a, b| a.ln().abs().total_cmp(&b.ln().abs()))?;
    (!(0.58..1.72).contains(&ratio)).then(|| {
        format!("one was saved by an older sliceprof, whose step meant something else: a step of the base runs {ratio:.2} times the ops")
    })
}

fn loops_differ(base: &Report, new: &Report) -> Option<String> {
    let name = |report: &Report| clip(report.step_name.as_deref().unwrap_or_default(), 64);
    if base.step_source != new.step_source {
        Some("their steps were found in different ways".into())
    } else if is_evaluation(&name(base)) != is_evaluation(&name(new)) {
        Some(format!(
            "the base steps by {} and the new one by {} (--step-name chooses)",
            name(base),
            name(new)
        ))
    } else {
        let (before, after) = base.runs_per_step.zip(new.runs_per_step)?;
        (before != after).then(|| {
            format!(
                "a step is {} in the base and {after} in the new one",
                count(before as usize, "program run")
            )
        })
    }
}

/// For each new host, the same in the base: by name where the names are the same, else by rank, else in order.
pub(crate) fn twins<'a>(base: &'a Report, new: &Report) -> Vec<Option<&'a HostReport>> {
    let by_name: BTreeMap<_, _> = base.hosts.iter().map(|host| (&host.host, host)).collect();
    let by_rank: BTreeMap<_, _> = base.hosts.iter().filter_map(|host| Some((host.rank?, host))).collect();
    let same_names = new.hosts.iter().all(|host| by_name.contains_key(&host.host));
    let twin = |(place, host): (usize, &HostReport)| match host.rank {
        _ if same_names => by_name.get(&host.host).copied(),
        Some(rank) if !by_rank.is_empty() => by_rank.get(&rank).copied(),
        // With a host missing on one side, order would pair the wrong ones.
        _ => base.hosts.get(place).filter(|_| base.hosts.len() == new.hosts.len()),
    };
    new.hosts.iter().enumerate().map(twin).collect()
}
