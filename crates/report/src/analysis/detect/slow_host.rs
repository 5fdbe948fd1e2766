//! `slow_host`: a host or a slice needs more than its peers on most steps, and the others wait.

use std::collections::BTreeMap;

use sliceprof_core::statistics::median;

use super::late::Late;
use super::{Detections, LateHost, gain};
use crate::analysis::cause::Cause;
use crate::analysis::table::StepTable;
use crate::analysis::{Finding, FindingKind, Host, Side, Straggler};
use crate::words::{clip, count, milliseconds, percent, time};

pub(super) fn describe(table: &StepTable, late: &Late, found: &mut Detections) {
    let (slow, gains) = (&late.slow[..], gain::of_slow_hosts(table, late));
    found.stragglers.extend(slow.iter().zip(&gains).map(|(host, gain_ns)| straggler(table, host, *gain_ns)));
    found.slow_slices = slow_slices(table, slow);
    let Some(worst) = slow.first() else { return };

    let name = |host: &LateHost| clip(&table.host(host.row).name, 64);
    let slice = table.host(worst.row).slice.filter(|slice| found.slow_slices.contains(slice));
    let is_named =
        |host: &&LateHost| host.row == worst.row || slice.is_some() && table.host(host.row).slice == slice;
    let (named, others): (Vec<_>, Vec<_>) = slow.iter().partition(is_named);
    let who = match slice {
        Some(slice) => format!("Slice {slice} ({}, worst {})", count(named.len(), "host"), name(worst)),
        None => name(worst),
    };
    let (lost, steps) = (gains.iter().copied().fold(0.0, f64::max), table.steps().len());
    let share = table.share_of_all(lost);
    // Sends and receives do not show how much of a delay a pipeline's bubbles take up.
    let by = if table.summary(worst.row).role.point_to_point == 0 { "by" } else { "by up to" };
    let cost = if worst.steps.len() < steps {
        format!("on {} of {steps} steps, {by} {} a step on average", worst.steps.len(), time(lost))
    } else if (lost / table.step_ns - share).abs() < 0.01 && lost > 0.99 * worst.lost_ns.min(table.step_ns) {
        format!("{by} {} of every {} step ({})", time(lost), time(table.step_ns), percent(share))
    } else {
        format!("{by} {} a step on average ({} of the time)", time(lost), percent(share))
    };
    let has_peers = table.peers[table.roles[worst.row]].iter().any(|peer| *peer != worst.row);
    let why =
        worst.cause.event.as_ref().map_or(format!("the difference is {}", worst.cause.name()), |event| {
            let usual =
                if has_peers { format!(", {} on its peers", time(event.usual_ns)) } else { String::new() };
            format!("{} takes {} there{usual}", worst.cause.quoted(), time(event.own_ns))
        });
    let also = match others[..] {
        [] => String::new(),
        [next] => format!(" Also slow: {} ({} behind its peers).", name(next), time(next.lost_ns)),
        [next, ..] => format!(" Also slow: {} and {} more.", name(next), others.len() - 1),
    };
    let delay = worst.cause.cpu_delay.map(|delay| delay.sentence()).unwrap_or_default();
    let rows: Vec<_> = slow.iter().map(|host| host.row).collect();
    found.findings.push(Finding {
        cause: worst.cause.name(),
        origin: worst.cause.origin(),
        advice: worst.cause.advice(&advice(&worst.cause, table.annotation())),
        summary: format!("{who} holds the job up {cost}: {why}.{delay}{also}"),
        share: (share * 1e4).round() / 1e4,
        title: format!("{who} holds the job up by {} a step", time(lost)),
        ..table.finding(FindingKind::SlowHost, &rows, lost, table.middling(worst.steps.iter().copied()))
    });
}

pub(super) fn advice(cause: &Cause, annotation: &str) -> String {
    match (cause.side, &cause.event) {
        (Side::Device, _) => {
            "If it gets larger batches than its peers, even them out. If the work is the same, its chips are throttled or faulty: move the job off that host.".into()
        }
        (Side::Host, Some(_)) => {
            "Look at what that code does on this host: its data shard, its disk and network, and what shares its CPUs.".into()
        }
        (Side::Host, None) => {
            format!("Its devices wait for their host, most often for input. To name the code, start the job with `sliceprof run`, or wrap the suspects in {annotation}.")
        }
    }
}

pub(super) fn straggler(table: &StepTable, host: &LateHost, gain_ns: f64) -> Straggler {
    let excess_ns = median(host.steps.iter().map(|step| table.excess_ns[host.row][*step]));
    // Behind a barrier that leaves no event, the table shows no excess.
    let late_ns = excess_ns.map(|ns| ns.max(host.lost_ns));
    Straggler::new(
        table.hosts,
        table.grid.rows[host.row].host,
        &host.cause,
        gain_ns,
        late_ns,
        host.steps.len(),
    )
}

impl Straggler {
    pub(super) fn new(
        hosts: &[Host],
        index: usize,
        cause: &Cause,
        gain_ns: f64,
        late_ns: Option<f64>,
        slow_steps: usize,
    ) -> Self {
        Self {
            host: hosts[index].name.clone(),
            lost_ms_per_step: milliseconds(gain_ns),
            late_ms: late_ns.map(milliseconds),
            cause: cause.name(),
            origin: cause.origin(),
            cause_side: cause.side,
            cause_ms: cause.event.as_ref().map(|event| milliseconds(event.own_ns)),
            cause_peer_ms: cause.event.as_ref().map(|event| milliseconds(event.usual_ns)),
            cpu_delay: cause.cpu_delay,
            slow_steps,
            index,
        }
    }
}

/// The slices of several hosts in which at least four in five are slow.
fn slow_slices(table: &StepTable, slow: &[LateHost]) -> Vec<u32> {
    let mut slices = BTreeMap::<u32, (usize, usize)>::new();
    for slice in table.rows().filter_map(|row| table.host(row).slice) {
        slices.entry(slice).or_default().0 += 1;
    }
    for slice in slow.iter().filter_map(|host| table.host(host.row).slice) {
        slices.entry(slice).or_default().1 += 1;
    }
    slices.retain(|_, (all, slow)| *all > 1 && *slow * 5 >= *all * 4);
    slices.into_keys().collect()
}
