//! `uneven_stages`: hosts with different roles have different loads.

use sliceprof_core::statistics::{mean, median};

use super::late::Late;
use crate::analysis::cause::{Cause, TypicalHost, likeliest};
use crate::analysis::table::{FLOOR, StepTable};
use crate::analysis::{Finding, FindingKind, Side};
use crate::words::{percent, time};

pub(super) fn detect(table: &StepTable, late: &Late, notes: &mut Vec<String>) -> Option<Finding> {
    let is_slow = table.flags(late.slow.iter().map(|host| host.row));
    let mut roles = table.members.clone();
    roles.iter_mut().for_each(|rows| rows.retain(|row| !is_slow[*row]));
    roles.retain(|rows| !rows.is_empty());
    let load = |rows: &[usize]| {
        median(rows.iter().map(|row| table.typical(*row, |step| step.compute_ns))).unwrap_or(0.0)
    };
    let heaviest = roles.iter().map(|rows| load(rows)).fold(0.0, f64::max);
    let (heavy, light): (Vec<_>, Vec<_>) =
        roles.iter().partition(|rows| load(rows) > heaviest - FLOOR * table.step_ns);
    let is_alone = heavy.iter().all(|rows| rows.len() == 1) && table.baseline.is_empty();
    let [heavy, light] = [heavy, light].map(|roles| roles.into_iter().flatten().copied().collect::<Vec<_>>());
    if light.is_empty() {
        return None;
    }

    // Spread evenly, the work would take the mean. A slow host would be waited for all the same.
    let gain = |step: usize| {
        let busy = |row: &usize| table.cell(*row, step).compute_ns as f64;
        let even = mean(heavy.iter().chain(&light).map(busy)).unwrap_or(0.0);
        let slowest = late.slow.iter().map(|host| busy(&host.row)).fold(even, f64::max);
        (heavy.iter().map(busy).fold(0.0, f64::max) - slowest).max(0.0)
    };
    let is_paused = |step: &usize| late.paused.iter().any(|host| host.steps.contains(step));
    let lost_ns = mean(table.steps().filter(|step| !is_paused(step)).map(gain))?;
    if table.share(lost_ns) < 1.5 * FLOOR {
        return None;
    }

    let (who, usual) = (table.names(&heavy), TypicalHost::of(table, &light));
    let suspects = table.summary(heavy[0]).costs.iter().map(|cost| usual.suspect(cost, Side::Device));
    if is_alone {
        notes.push(format!(
            "No other host has the role of {who}, so a slow host there would look like a heavy stage. To tell them \
             apart, give a healthy run as --baseline."
        ));
    }
    let finding = table.finding(FindingKind::UnevenStages, &heavy, lost_ns, table.middling(table.steps()));
    let cause =
        Cause { side: Side::Device, event: likeliest(suspects, Side::Device, lost_ns), cpu_delay: None };
    let is_placed = cause.origin().scope.is_some();
    let most_in = if is_placed { format!(" It differs most in {}.", cause.quoted()) } else { String::new() };
    Some(Finding {
        cause: cause.name(),
        origin: cause.origin(),
        advice: "Move layers from that stage to the others. Replacing its hosts would not help.".into(),
        summary: format!(
            "The stages are uneven: the one on {who} computes for {} of every {} step, the others for {}. Even stages \
             would gain up to {} ({}).{most_in}",
            time(heaviest),
            time(table.step_ns),
            time(load(&light)),
            time(lost_ns),
            percent(finding.share),
        ),
        title: "the stages are uneven".into(),
        ..finding
    })
}
