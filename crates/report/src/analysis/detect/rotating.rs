//! `rotating_pauses`: the late host differs from step to step.

use std::collections::{BTreeMap, HashMap};

use sliceprof_core::statistics::median;
use sliceprof_trace::summary::{Cost, Device, Summary};

use super::late::Late;
use super::{Detections, MIN_SHARE, SENSITIVITY};
use crate::analysis::cause::{DEVICE_COMPUTE, MAX_QUOTED, UNANNOTATED, likeliest, sample};
use crate::analysis::suspect::Suspect;
use crate::analysis::table::StepTable;
use crate::analysis::{Finding, FindingKind, Side, cpu_delay, samples};
use crate::words::{clip, milliseconds, percent, time};

/// The host that a step waited for, beyond those that a finding names already.
struct Turn {
    row: usize,
    lost_ns: f64,
    on_device: bool,
}

/// In an uneven pipeline, that finding holds what the heavy stage's devices lose in turn.
pub(super) fn detect(table: &StepTable, late: &Late, is_uneven: bool, found: &mut Detections) {
    let mut turns = turns(table, late);
    turns.iter_mut().filter(|turn| is_uneven && turn.on_device).for_each(|turn| turn.lost_ns = 0.0);
    let lost_ns = table.per_step(|step| turns[step].lost_ns);
    let mut by_row = HashMap::<usize, f64>::new();
    turns.iter().for_each(|turn| *by_row.entry(turn.row).or_default() += turn.lost_ns);
    let total: f64 = turns.iter().map(|turn| turn.lost_ns).sum();
    if by_row.values().any(|own| *own > 0.75 * total) || table.share(lost_ns) < MIN_SHARE {
        // It is mostly one host, but too seldom to name it.
        found.is_noisy |= table.share(lost_ns) >= SENSITIVITY;
        return;
    }

    let big: Vec<_> = table.steps().filter(|step| turns[*step].lost_ns >= lost_ns).collect();
    let Some(length) = median(big.iter().map(|step| turns[*step].lost_ns)) else { return };
    let mut rows: Vec<_> = big.iter().map(|step| turns[*step].row).collect();
    rows.sort_unstable();
    rows.dedup();
    let on_device =
        turns.iter().filter(|turn| turn.on_device).map(|turn| turn.lost_ns).sum::<f64>() > total / 2.0;
    let event = event(table, &rows, length).filter(|_| !on_device);
    let hosts = || sample(&rows).into_iter().map(|row| table.summary(row));
    let (cause, advice) = if event.is_none() && cpu_delay::crowds(hosts(), table.share(lost_ns)) {
        (
            "the wait for a free CPU".into(),
            "The ranks compete for cores. Give them more, or pin each to its own.",
        )
    } else if on_device && hosts().all(|host| host.device() == Device::Cpu && host.cpu_delays.is_none()) {
        let advice = "Either batches differ in cost from host to host, or the ranks compete for cores. A job under \
                      `sliceprof run` shows which.";
        (DEVICE_COMPUTE.into(), advice)
    } else if on_device {
        (
            DEVICE_COMPUTE.into(),
            "Batches differ in cost from host to host. Pack or sort sequences so that each gets equal work.",
        )
    } else {
        let advice = "This is how Python's garbage collector looks: call gc.disable(), and gc.collect() on the same step \
                      on every host. Uneven input does the same.";
        (event.map_or(UNANNOTATED.into(), |event| event.name), advice)
    };
    let finding =
        table.finding(FindingKind::RotatingPauses, &[], lost_ns, table.middling(big.iter().copied()));
    found.findings.push(Finding {
        summary: format!(
            "Hosts take turns to hold the job up ({} of the time): on {} of {} steps one of {} is late by about {}, in {}.",
            percent(finding.share),
            big.len(),
            table.steps().len(),
            by_row.values().filter(|own| **own > 0.0).count(),
            time(length),
            clip(&cause, MAX_QUOTED),
        ),
        title: "hosts take turns to be late".into(),
        cause,
        advice: advice.into(),
        duration_ms: Some(milliseconds(length)),
        ..finding });
}

fn turns(table: &StepTable, late: &Late) -> Vec<Turn> {
    let is_slow = table.flags(late.slow.iter().map(|host| host.row));
    let mut is_paused = vec![false; table.steps().len()];
    late.paused.iter().flat_map(|host| &host.steps).for_each(|step| is_paused[*step] = true);
    let computes: Vec<_> = table.rows().map(|row| table.typical(row, |step| step.compute_ns)).collect();
    let masked = table.masked_ns(late.slow.iter().map(|host| (host.row, f64::INFINITY)));
    let turn = |step: usize| {
        let excess = |row: &usize| table.excess_ns[*row][step];
        let others = table.rows().filter(|row| !is_slow[*row]);
        let row = others.max_by(|a, b| excess(a).total_cmp(&excess(b))).unwrap_or(0);
        let lost_ns = if is_paused[step] { 0.0 } else { (excess(&row) - masked[step]).max(0.0) };
        let peers = sample(&table.peers[table.roles[row]]);
        let usual = median(
            peers.iter().filter(|peer| **peer != row).map(|peer| table.cell(*peer, step).compute_ns as f64),
        );
        let on_device =
            table.cell(row, step).compute_ns as f64 - usual.unwrap_or(computes[row]) > excess(&row) / 2.0;
        Turn { row, lost_ns, on_device }
    };
    table.steps().map(turn).collect()
}

/// An event that is now and then about as long as the pauses, on most of the hosts that had one.
fn event(table: &StepTable, rows: &[usize], length_ns: f64) -> Option<Suspect> {
    let hosts: Vec<_> = sample(rows).into_iter().map(|row| table.summary(row)).collect();
    let event = likeliest(spikes(&hosts, |host| &host.costs), Side::Host, 1.5 * length_ns);
    samples::refine(event, spikes(&hosts, |host| &host.samples), length_ns, 1)
}

fn spikes<'a>(hosts: &[&'a Summary], costs: fn(&Summary) -> &[Cost]) -> impl Iterator<Item = Suspect> {
    let mut spikes = BTreeMap::<_, (&'a Cost, Vec<f64>)>::new();
    for cost in hosts.iter().flat_map(|host| costs(host)) {
        let spike = cost.longest_idle_ns.saturating_sub(cost.idle_ns_per_step) as f64;
        spikes.entry((cost.category(), &cost.name)).or_insert((cost, Vec::new())).1.push(spike);
    }
    spikes.into_values().filter_map(|(cost, spikes)| {
        let spike = median(spikes.iter().copied()).filter(|_| spikes.len() * 2 >= hosts.len())?;
        Some(Suspect::alone(cost, spike, spike))
    })
}
