//! `host_bound`: on every host the devices are idle for much of the step.

use sliceprof_core::statistics::median;
use sliceprof_trace::summary::{Cost, StepSource};

use super::late::Late;
use super::{Detections, MIN_SHARE, barrier};
use crate::analysis::cause::{MAX_QUOTED, TypicalHost, UNANNOTATED, sample};
use crate::analysis::suspect::Suspect;
use crate::analysis::table::StepTable;
use crate::analysis::{Finding, FindingKind, Side, samples};
use crate::words::{clip, milliseconds, percent, time};

/// Launching a program leaves the devices idle for about this long in any loop.
const LAUNCH_NS: f64 = 100e3;
const STARVED: &str = "The input pipeline is slower than the devices. Give it more workers, or less to do.";

pub(super) fn detect(table: &StepTable, late: &Late, found: &mut Detections) {
    // Where no op was recorded, idle devices cannot be told from busy ones.
    let lacks_ops = |row: usize| {
        table.summary(row).source() != StepSource::ProgramRuns
            && table.typical(row, |step| step.compute_ns) == 0.0
    };
    if table.rows().any(lacks_ops) {
        return;
    }
    let worst = late.slow.first().filter(|host| host.cause.side == Side::Host);
    let hidden = worst.filter(|_| late.at_barrier).map_or(0.0, |host| host.lost_ns);
    let idle: Vec<_> =
        table.steps().map(|step| (idle_ns(table, late, step) - hidden - LAUNCH_NS).max(0.0)).collect();
    let lost_ns = table.per_step(|step| idle[step]);
    if table.share(lost_ns) < MIN_SHARE {
        return;
    }
    // As long as one host takes longer still, quicker peers would gain nothing.
    if worst.is_some_and(|host| lost_ns < 3.0 * host.lost_ns) {
        let note = format!(
            "With the slow host mended, the devices would still be idle for {} a step.",
            time(lost_ns)
        );
        return found.notes.push(note);
    }

    let is_steady = median(idle.iter().copied()) >= Some(lost_ns / 2.0);
    let steps: Vec<_> = table.steps().filter(|step| idle[*step] >= lost_ns / 2.0).collect();
    let event = TypicalHost::of(table, &table.rows().collect::<Vec<_>>()).idle_in(lost_ns);
    let event = samples::refine(event, idle_samples(table, late), lost_ns, table.steps().len());
    // A host whose batch lies ready while its devices idle is waiting for something else.
    let waits_for_input = |row: &usize| {
        let stats = table.summary(*row).loop_stats();
        stats.self_paced && stats.batch_lead_ns.is_none_or(|lead| (lead as f64) < lost_ns / 2.0)
    };
    let is_starved = table.rows().filter(waits_for_input).count() * 2 > table.rows().len();
    let unnamed = format!(
        "Prefetch batches in a thread, and fetch results a step late. To name the code, start the job with \
         `sliceprof run`, or wrap it, and any barrier, in {}.",
        table.annotation()
    );
    let (cause, advice) = match event {
        _ if !is_steady => (
            event.map(|event| event.name),
            "All hosts stop together, as for logging or a checkpoint. Do that less often, or in the background.",
        ),
        Some(event) if event.name.contains(") waiting for ") || event.name.contains("DataLoader") => {
            (Some(event.name), STARVED)
        }
        Some(event) if table.summary(0).is_torch => (
            Some(event.name),
            "Make that faster. If it only launches small ops, use a larger batch, torch.compile or CUDA graphs.",
        ),
        Some(event) => (
            Some(event.name),
            "Make that faster, or overlap it with the devices: prefetch batches in a thread, and fetch results a step late.",
        ),
        None if is_starved => (Some("the wait for input".into()), STARVED),
        None => (None, unnamed.as_str()),
    };
    let cause = cause.unwrap_or(UNANNOTATED.into());
    let mut finding =
        table.finding(FindingKind::HostBound, &[], lost_ns, table.middling(steps.iter().copied()));
    // A steady loss is given for the step that the report gives, which a few long ones do not lengthen.
    let typical_ns = lost_ns * (table.step_ns / table.per_step(|step| table.period_ns(step))).min(1.0);
    if is_steady {
        finding.lost_ms_per_step = milliseconds(typical_ns);
    }
    // PyTorch's barriers are collectives, and leave events.
    found.may_idle_at_barrier = table.rows().len() > 1
        && !table.summary(0).is_torch
        && !late.at_barrier
        && (cause == UNANNOTATED || barrier::is_meeting(&cause));
    let (share, within) = (percent(finding.share), clip(&cause, MAX_QUOTED));
    let how_long = if is_steady {
        format!("for {} a step ({share} of the time)", time(typical_ns))
    } else {
        let longest = time(idle.iter().copied().fold(0.0, f64::max));
        format!(
            "for up to {longest} on {} of {} steps ({share} of the time)",
            steps.len(),
            table.steps().len()
        )
    };
    let place = if table.rows().len() > 1 { " on every host" } else { "" };
    found.findings.push(Finding {
        summary: format!("The job is host-bound: devices are idle{place} {how_long}, in {within}."),
        title: "the devices wait for their hosts".into(),
        cause,
        advice: advice.into(),
        ..finding
    });
}

/// Where the host that idles most does so, of those that no other finding names. A host that is ready early
/// waits in a collective, and its samples show nothing.
fn idle_samples<'a>(table: &StepTable<'a>, late: &Late) -> impl Iterator<Item = Suspect> + use<'a> {
    let is_named = table.flags(late.slow.iter().chain(&late.paused).map(|host| host.row));
    let sampled = table.rows().filter(|row| !is_named[*row] && !table.summary(*row).samples.is_empty());
    let idle = |row: usize| table.per_step(|step| table.cell(row, step).rest_ns() as f64) as u64;
    let idlest = sampled.max_by_key(|row| idle(*row)).map(|row| table.summary(row));
    let suspect = |cost: &Cost| Suspect::alone(cost, cost.ns_per_step as f64, cost.idle_ns_per_step as f64);
    idlest.into_iter().flat_map(|summary| &summary.samples).map(suspect)
}

/// The idle time of the host that the step waits for, less what it has beyond its peers. Theirs would not
/// do: a host that is ready early waits in a collective, and does not look idle.
fn idle_ns(table: &StepTable, late: &Late, step: usize) -> f64 {
    let last = table.rows().max_by_key(|row| table.cell(*row, step).busy_ns());
    let paused = late.paused.iter().find(|host| host.steps.contains(&step));
    let row =
        paused.or(late.slow.first().filter(|_| late.at_barrier)).map(|host| host.row).or(last).unwrap_or(0);
    let cell = table.cell(row, step);
    if table.rows().len() == 1 && paused.is_none() {
        return cell.rest_ns() as f64;
    }
    let peers = sample(&table.peers[table.roles[row]]);
    let usual = median(peers.iter().map(|peer| table.cell(*peer, step).compute_ns as f64));
    let computing = usual.map_or(0.0, |usual| (cell.compute_ns as f64 - usual).max(0.0));
    cell.rest_ns() as f64 - (table.excess_ns[row][step] - computing).max(0.0)
}
