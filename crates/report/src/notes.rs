//! What is missing from a report, and what that means for its figures.

use std::collections::BTreeSet;

use sliceprof_trace::summary::{Device, StepSource, Summary};

use crate::analysis::Analysis;
use crate::words::{clip, count, percent, some_of};
use crate::{Report, SessionSummary};

pub(crate) fn of(summaries: &SessionSummary, analysis: &Analysis, report: &Report) -> Vec<String> {
    let mut notes = [analysis.notes.clone(), summaries.notes.clone(), on_hosts(summaries, analysis)].concat();
    if let Err(error) = summaries.session.manifest() {
        notes.push(format!(
            "{}. The traces are taken to be on one clock already.",
            clip(&error.to_string(), 400)
        ));
    }
    notes.extend(on_steps(summaries, analysis, report));
    if let Some(roles) = analysis.roles.iter().max().map(|last| last + 1).filter(|roles| *roles > 1) {
        notes.push(format!(
            "The hosts have {roles} roles, and each is compared within its own. --peers states others."
        ));
    }
    if !is_torch(summaries) {
        notes.extend(on_ops(report));
    }
    if !report.absent.is_empty() || !summaries.unreadable.is_empty() {
        notes.push("Some hosts have no readable trace, and a slow one among them would not be seen.".into());
    }
    notes
}

fn is_torch(summaries: &SessionSummary) -> bool {
    summaries.hosts.iter().all(|host| host.summary.is_torch)
}

fn on_ops(report: &Report) -> Vec<String> {
    if report.top_ops.is_empty() {
        return vec!["The traces name no XLA ops.".into()];
    }
    let (chip, mut notes) = (&report.chip, Vec::new());
    let has_costs = report.top_ops.iter().any(|op| op.flops.is_some());
    let lacking = [
        ("scope", report.top_ops.iter().any(|op| op.scope.is_some())),
        ("source line", report.top_ops.iter().any(|op| op.source.is_some())),
        ("cost model", has_costs),
    ];
    let lacking: Vec<_> = lacking.iter().filter(|(_, is_there)| !is_there).map(|(what, _)| *what).collect();
    if !lacking.is_empty() {
        notes.push(format!(
            "No op has a {}, as the traces lack the HLO or its metadata.",
            lacking.join(" or a ")
        ));
    }
    if has_costs && chip.share_without_cost_model >= 0.005 {
        notes.push(format!(
            "No cost model: {} ({} of the time in ops). That time counts as compute, and adds no FLOPs.",
            some_of(&chip.ops_without_cost_model),
            percent(chip.share_without_cost_model)
        ));
    }
    if has_costs && chip.peak_flops_per_second.zip(chip.peak_bytes_per_second).is_none() {
        let name = chip.name.as_deref().map_or(format!("this {}", report.device), |name| clip(name, 64));
        notes.push(format!("The peak rates of {name} are unknown, so memory traffic counts as compute."));
    }
    if report.device != Device::Cpu && report.memory().is_none() {
        notes.push("The traces record no allocations, so the peak of device memory is unknown.".into());
    }
    notes
}

fn on_hosts(summaries: &SessionSummary, analysis: &Analysis) -> Vec<String> {
    let note = |applies: &dyn Fn(usize, &Summary) -> bool, what: &str| {
        let hosts = summaries.hosts.iter().enumerate().filter(|(index, host)| applies(*index, &host.summary));
        let names: Vec<_> = hosts.map(|(_, host)| host.name.as_str()).collect();
        (!names.is_empty()).then(|| format!("{}: {what}.", some_of(&names)))
    };
    let has_no_manifest = matches!(summaries.session.manifest(), Ok(None));
    let notes = [
        note(&|_, summary| summary.steps.is_empty(), "no whole step in the trace"),
        note(
            &|host, summary| !summary.steps.is_empty() && analysis.grid.row_of(host).is_none(),
            "not compared, for want of the collectives or the steps that the other hosts recorded",
        ),
        note(
            &|_, summary| summary.loop_stats().partly_traced,
            "device events stop before the job's steps do, or begin after them; the other steps are not compared",
        ),
        note(
            &|_, summary| summary.is_sampled(),
            "per-step figures rest on a sample of the steps; op totals count every event",
        ),
        note(
            &|_, summary| summary.hostname.is_none() && summary.rank.is_none(),
            "no host name in the trace, so the file's name stands for it",
        ),
        note(
            &|_, summary| summary.start_time_ns.is_none() && has_no_manifest,
            "no start time in the trace, so it is taken to begin with the earliest host",
        ),
    ];
    notes.into_iter().flatten().collect()
}

fn on_steps(summaries: &SessionSummary, analysis: &Analysis, report: &Report) -> Vec<String> {
    let stepping =
        || summaries.hosts.iter().map(|host| &host.summary).filter(|summary| summary.source.is_some());
    let Some(first) = stepping().next() else { return Vec::new() };
    let program = clip(&first.loop_stats().program, 64);
    let mut notes = Vec::new();
    match (first.source(), report.runs_per_step.unwrap_or(1)) {
        _ if first.is_torch => {}
        (StepSource::HostMarkers, _) if stepping().any(|summary| summary.loop_stats().averaged) => notes.push(
            "The traces show no program runs, and the markers run ahead. Each step is given the mean period of the \
             markers between two waits."
                .into(),
        ),
        (StepSource::HostMarkers, _) => notes.push("The traces show no program runs, so steps are timed by their markers.".into()),
        (StepSource::ProgramRuns, runs @ 2..) => notes.push(format!("A step is {runs} runs of {program}.")),
        _ => {}
    }
    if !stepping().any(|summary| summary.loop_stats().has_numbers) {
        notes.push("No marker numbers the steps, so they are counted from the start of the trace.".into());
    } else if !stepping().any(|summary| summary.numbered) && report.compared_steps.is_sorted() {
        notes.push(
            "The loop ran ahead of its devices throughout, so step numbers may be a little high.".into(),
        );
    }
    if analysis.grid.by_time && analysis.grid.rows.len() > 1 {
        notes.push("Steps were matched across hosts by when they ended.".into());
    }
    let others: BTreeSet<_> =
        stepping().flat_map(|summary| &summary.loop_stats().other_loops).map(String::as_str).collect();
    let others: Vec<_> =
        others.into_iter().filter(|name| Some(*name) != report.step_name.as_deref()).collect();
    if !others.is_empty() {
        let left_out = match report.interrupted_steps.len() {
            0 => String::new(),
            steps => format!(" They stretch {}, which the figures leave out.", count(steps, "step")),
        };
        notes.push(format!("Other loops: {}.{left_out} --step-name chooses one.", some_of(&others)));
    }
    notes
}
