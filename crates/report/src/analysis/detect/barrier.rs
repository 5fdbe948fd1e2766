//! Finds a slow host that the others wait for at a barrier which leaves no event.

use sliceprof_core::statistics::{mean, median, quantile};
use sliceprof_trace::names;
use sliceprof_trace::summary::{CostCategory, Step};

use super::{LateHost, MIN_SHARE};
use crate::analysis::Side;
use crate::analysis::cause::TypicalHost;
use crate::analysis::table::StepTable;

/// Every host then only looks idle. The late one still
/// spends more time than its peers in its own ops, in an event that the job named, on its batch, or outside
/// a function in which the hook sees its peers meet.
pub(super) fn detect(table: &StepTable, usual: &[TypicalHost]) -> Vec<LateHost> {
    let in_step =
        table.rows().all(|row| (table.typical(row, |step| step.period_ns) / table.step_ns - 1.0).abs() < 0.1);
    if !in_step {
        return Vec::new();
    }
    let least = MIN_SHARE * table.step_ns;
    let mut late = Vec::new();
    for (rows, usual) in table.members.iter().zip(usual).filter(|(rows, _)| rows.len() > 1) {
        let low = |part: fn(&Step) -> u64| {
            quantile(rows.iter().map(|row| table.typical(*row, part)), 0.4).unwrap_or(0.0)
        };
        let (compute, rest) =
            (low(|step| step.compute_ns), median(rows.iter().map(|row| table.typical(*row, Step::rest_ns))));
        let lead = |row: usize| table.summary(row).loop_stats().batch_lead_ns.map(|ns| ns as f64);
        let usual_lead =
            rows.iter().map(|row| lead(*row)).collect::<Option<Vec<_>>>().and_then(|all| quantile(all, 0.6));
        let meeting = |row: usize| {
            let samples = &table.summary(row).samples;
            let meetings = samples.iter().filter(|frame| is_meeting(&frame.name));
            (!samples.is_empty())
                .then(|| meetings.map(|frame| frame.idle_ns_per_step).max().unwrap_or(0) as f64)
        };
        let usual_meeting = quantile(rows.iter().filter_map(|row| meeting(*row)), 0.75);
        let unmet_ns = |row: usize| {
            usual_meeting
                .zip(meeting(row))
                .filter(|(usual, own)| *own < usual / 4.0)
                .map_or(0.0, |(usual, own)| usual - own)
        };
        let odd_one = |&row: &usize| {
            let costs = &table.summary(row).costs;
            let computing = table.typical(row, |step| step.compute_ns) - compute;
            let (side, lost_ns) = if computing >= least {
                (Side::Device, computing)
            } else {
                let own = costs
                    .iter()
                    .filter(|cost| cost.category() == CostCategory::StepThread && is_own_work(&cost.name));
                // One long event is a pause, and no steady cost.
                let steady =
                    own.filter(|cost| cost.longest_idle_ns < 3 * cost.idle_ns_per_step.min(u64::MAX / 3));
                let named =
                    steady.map(|cost| usual.suspect(cost, Side::Host).explains_ns).fold(0.0, f64::max);
                // Its batch comes last, just before the launch, while those of its peers lie ready.
                let last = usual_lead.zip(lead(row)).filter(|(usual, own)| *own < usual / 4.0);
                let evidence = [named, last.map_or(0.0, |(usual, own)| usual - own), unmet_ns(row)];
                (Side::Host, evidence.into_iter().find(|ns| *ns >= least).unwrap_or(0.0))
            };
            let is_hidden = mean(table.excess_ns[row].iter().copied()) < Some(lost_ns / 2.0);
            (lost_ns >= least && rest >= Some(0.8 * lost_ns) && is_hidden).then(|| LateHost {
                row,
                lost_ns,
                steps: table.steps().collect(),
                cause: usual.cause(table, row, side, lost_ns),
            })
        };
        let odd: Vec<_> = rows.iter().filter_map(odd_one).collect();
        if odd.len() * 2 <= rows.len() {
            late.extend(odd);
        }
    }
    // Hosts that go at their own pace wait for nobody. A starved host is one of them, so the late have no say.
    let is_self_paced = |row: usize| table.summary(row).loop_stats().self_paced;
    let self_paced = table.rows().filter(|row| is_self_paced(*row)).count()
        - late.iter().filter(|host| is_self_paced(host.row)).count();
    if self_paced * 2 >= table.rows().len() - late.len() {
        return Vec::new();
    }
    late.sort_by(|a, b| b.lost_ns.total_cmp(&a.lost_ns));
    late
}

/// Whether an event or a Python frame is a barrier. A frame's file name is ignored.
pub(super) fn is_meeting(name: &str) -> bool {
    names::is_barrier(name.split(" (").next().unwrap_or(name))
}

fn is_own_work(event: &str) -> bool {
    !names::is_wait(event)
        && !names::has_word(event, &["wait", "sync", "join", "gather", "broadcast", "reduce", "recv"])
}
