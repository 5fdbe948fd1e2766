//! Whether the steps of two reports are the same sort of thing.

use std::collections::BTreeMap;

use sliceprof_core::statistics::{mean, median};
use sliceprof_trace::names::is_evaluation;

use super::estimate::periods;
use crate::Report;
use crate::analysis::Verdict;
use crate::analysis::align::MIN_STEPS;
use crate::error::Mismatch;
use crate::profile::TopOp;
use crate::report::HostReport;
use crate::words::clip;

/// Gives what the reader should know, or why the two cannot be compared.
pub(crate) fn check(base: &Report, new: &Report) -> Result<Vec<String>, Mismatch> {
    let mut notes = Vec::new();
    for report in [base, new] {
        has_steps(report)?;
        if report.findings.is_none() {
            notes.extend(marker_steps(report)?);
        }
    }
    let mismatch = if base.device != new.device {
        Some(Mismatch::Device { base: base.device, new: new.device })
    } else if base.expected_hosts() != new.expected_hosts() {
        Some(Mismatch::HostCount { base: base.expected_hosts(), new: new.expected_hosts() })
    } else if base.findings.is_some() != new.findings.is_some() {
        work_differs(base, new)
    } else {
        loops_differ(base, new)
    };
    mismatch.map_or(Ok(notes), Err)
}

fn has_steps(report: &Report) -> Result<(), Mismatch> {
    let (periods, session) = (periods(report), report.session.clone());
    // The first release pooled the steps of hosts that shared none, which would overstate how many there are.
    let most = report.hosts.iter().map(|host| host.steps).max().unwrap_or(0);
    let steps = periods.len().min(usize::try_from(most).unwrap_or(usize::MAX));
    if report.verdict == Verdict::Stalled {
        Err(Mismatch::Stalled { session, finding: report.finding.clone() })
    } else if steps < MIN_STEPS || median(periods).is_none_or(|period| period <= 0.0) {
        Err(Mismatch::TooFewSteps { session, steps, needed: MIN_STEPS })
    } else {
        Ok(())
    }
}

/// The first release took markers for steps. Their periods are right only if they come at an even pace.
fn marker_steps(report: &Report) -> Result<Option<String>, Mismatch> {
    let periods = || report.step_periods_ms.iter().copied();
    let (median_ms, mean_ms) = (median(periods()), mean(periods()));
    if median_ms < mean_ms.map(|ms| 0.7 * ms) {
        return Err(Mismatch::DispatchSteps { session: report.session.clone(), median_ms, mean_ms });
    }
    Ok((report.step_time_ms < median_ms.map(|ms| 0.9 * ms)).then(|| {
        format!(
            "the report of {} was saved by an older sliceprof, whose step was its marker; the time from one marker \
             to the next is compared instead",
            clip(&report.session, 120)
        )
    }))
}

/// An older report may have stepped by an evaluation or by micro-steps. Then each op runs more or less often a step.
fn work_differs(base: &Report, new: &Report) -> Option<Mismatch> {
    let per_step = |report: &Report, op: &TopOp| {
        let steps: f64 = report.hosts.iter().map(|host| host.steps as f64 + 0.5).sum();
        op.occurrences as f64 / steps
    };
    let twin =
        |op: &TopOp| base.top_ops.iter().find(|known| (&known.name, &known.module) == (&op.name, &op.module));
    let ratios = new.top_ops.iter().filter_map(|op| Some(per_step(base, twin(op)?) / per_step(new, op)));
    let ratio = ratios.take(10).max_by(|a, b| a.ln().abs().total_cmp(&b.ln().abs()))?;
    (!(0.58..1.72).contains(&ratio)).then_some(Mismatch::OpsPerStep(ratio))
}

fn loops_differ(base: &Report, new: &Report) -> Option<Mismatch> {
    let name = |report: &Report| clip(report.step_name.as_deref().unwrap_or_default(), 64);
    if base.step_source != new.step_source {
        Some(Mismatch::StepSource)
    } else if is_evaluation(&name(base)) != is_evaluation(&name(new)) {
        Some(Mismatch::Loop { base: name(base), new: name(new) })
    } else {
        let (base, new) = base.runs_per_step.zip(new.runs_per_step)?;
        (base != new).then_some(Mismatch::RunsPerStep { base, new })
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
