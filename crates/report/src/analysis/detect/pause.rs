//! `pause`: one host stops the job once, or now and then.

use super::late::Late;
use super::{Detections, slow_host};
use crate::analysis::table::StepTable;
use crate::analysis::{Finding, FindingKind, Side};
use crate::words::{clip, milliseconds, percent, time};

pub(super) fn describe(table: &StepTable, late: &Late, found: &mut Detections) {
    let paused = &late.paused;
    let slow: std::collections::HashSet<_> = found.stragglers.iter().map(|known| known.index).collect();
    let stragglers = paused.iter().map(|host| slow_host::straggler(table, host, host.lost_ns));
    found.stragglers.extend(stragglers.filter(|host| !slow.contains(&host.index)));
    let Some(worst) = paused.first() else { return };
    let usual_ns = late.slow.iter().find(|host| host.row == worst.row).map_or(0.0, |host| host.lost_ns);
    let length = |step: &usize| table.excess_ns[worst.row][*step] - usual_ns;
    let Some(longest) = worst.steps.iter().copied().max_by(|a, b| length(a).total_cmp(&length(b))) else {
        return;
    };

    // Hosts that pause in the same step cost the job one pause.
    let mut lost = vec![0.0; table.steps().len()];
    for host in paused {
        let all = table
            .per_step(|step| if host.steps.contains(&step) { table.excess_ns[host.row][step] } else { 0.0 });
        for step in &host.steps {
            lost[*step] =
                f64::max(lost[*step], table.excess_ns[host.row][*step] * host.lost_ns / all.max(1.0));
        }
    }
    let rows: Vec<_> = paused.iter().map(|host| host.row).collect();
    let finding = table.finding(FindingKind::Pause, &rows, table.per_step(|step| lost[step]), Some(longest));

    let who = clip(&table.host(worst.row).name, 64);
    let length_ns = length(&longest);
    let (length, number, share) = (time(length_ns), table.number(longest), percent(finding.share));
    let when = match worst.steps.len() {
        1 => format!("for {length} at step {number}"),
        times => {
            format!("on {times} of {} steps, longest for {length} at step {number}", table.steps().len())
        }
    };
    let also = match &rows[1..] {
        [] => String::new(),
        others => format!(" So does {}.", table.names(others)),
    };
    let advice: &str = match (worst.cause.side, &worst.cause.event) {
        (Side::Device, _) => {
            "Its devices take longer on those steps: look for an outsized batch, or for throttling."
        }
        (Side::Host, Some(_)) => {
            "Move that work off the training thread, or do it less often. If it compiles, pad inputs to fixed shapes."
        }
        (Side::Host, None) => &format!(
            "Suspect a checkpoint, a garbage collection or a slow read. To name it, start the job with `sliceprof run`, or wrap them in {}.",
            table.annotation()
        ),
    };
    let delay = worst.cause.cpu_delay.map(|delay| delay.sentence()).unwrap_or_default();
    found.findings.push(Finding {
        cause: worst.cause.name(),
        origin: worst.cause.origin(),
        advice: worst.cause.advice(advice),
        summary: format!(
            "{who} pauses the job {when} ({share} of the time), in {}.{delay}{also}",
            worst.cause.quoted()
        ),
        title: format!("{who} pauses for {length}"),
        duration_ms: Some(milliseconds(length_ns)),
        ..finding
    });
}
