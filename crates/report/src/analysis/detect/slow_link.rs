//! `slow_link`: even the last to arrive finds a collective long, in the groups of one host.
//!
//! The member that arrives last waits for nobody, so the shortest duration in a group is the transfer.

use std::collections::BTreeMap;

use sliceprof_trace::summary::{CostCategory, MAX_TRANSFERS};

use super::SENSITIVITY;
use crate::analysis::finding::OpOrigin;
use crate::analysis::job::{Job, missing_devices};
use crate::analysis::table::{FLOOR, StepTable};
use crate::analysis::{Finding, FindingKind};
use crate::words::{clip, percent, time};

/// Healthy groups have been seen to differ by a factor of 1.9.
const SLOWER: f64 = 3.0;
const ADVICE: &str = "Check the host's network interfaces and its switch ports, or move the job off it.";

struct SlowGroup<'a> {
    op: &'a str,
    rows: Vec<usize>,
    own_ns: f64,
    usual_ns: f64,
}

pub(super) fn detect(table: &StepTable, job: &Job) -> Option<Finding> {
    // With a member unread, the last to arrive may be that one.
    if !job.unread.is_empty()
        || table.rows().len() < table.hosts.len()
        || missing_devices(table.hosts).is_some()
    {
        return None;
    }
    between_groups(table).or_else(|| against_baseline(table))
}

fn between_groups(table: &StepTable) -> Option<Finding> {
    let mut slow = slow_groups(table);
    slow.sort_by(|a, b| (b.own_ns - b.usual_ns).total_cmp(&(a.own_ns - a.usual_ns)));
    let mut lost = BTreeMap::new();
    for group in &slow {
        lost.entry(group.op).or_insert(group.own_ns - group.usual_ns);
    }
    let lost_ns = lost.values().sum::<f64>().min(table.step_ns);
    let worst = slow.first().filter(|_| table.share(lost_ns) >= 1.5 * FLOOR)?;

    let mut suspects = worst.rows.clone();
    for group in &slow {
        let both: Vec<_> =
            suspects.iter().copied().filter(|row| group.rows.binary_search(row).is_ok()).collect();
        if !both.is_empty() {
            suspects = both;
        }
    }
    let (who, rows) = match &suspects[..] {
        [_] => (format!("{} has a slow link", table.names(&suspects)), &suspects[..]),
        _ => (
            format!("A link among {} is slow, and the traces cannot tell whose", table.names(&suspects)),
            &[][..],
        ),
    };
    let mut costs = table.summary(worst.rows[0]).costs.iter();
    let finding = table.finding(FindingKind::SlowLink, rows, lost_ns, table.middling(table.steps()));
    Some(Finding {
        cause: worst.op.into(),
        origin: costs.find(|cost| cost.name == worst.op).map(OpOrigin::of).unwrap_or_default(),
        advice: ADVICE.into(),
        summary: format!(
            "{who}: with nobody late, {} takes {} a step in that group and {} in others. That costs {} of every {} step ({}).",
            clip(worst.op, 32),
            time(worst.own_ns),
            time(worst.usual_ns),
            time(lost_ns),
            time(table.step_ns),
            percent(finding.share),
        ),
        title: if rows.is_empty() { "a link is slow".into() } else { who },
        ..finding
    })
}

fn slow_groups<'a>(table: &StepTable<'a>) -> Vec<SlowGroup<'a>> {
    let mut ops = BTreeMap::<&str, BTreeMap<u64, (f64, Vec<usize>)>>::new();
    for row in table.rows() {
        for transfer in &table.summary(row).transfers {
            let (shortest, rows) =
                ops.entry(&transfer.op).or_default().entry(transfer.group).or_insert((f64::MAX, Vec::new()));
            *shortest = shortest.min(transfer.ns_per_step as f64);
            rows.push(row);
        }
    }
    // A host that does not list an op spends no more in it than in the last that it does.
    let unlisted =
        |row: usize| table.summary(row).transfers.get(MAX_TRANSFERS - 1).map(|last| last.ns_per_step as f64);
    let unlisted = table.rows().filter_map(unlisted).reduce(f64::max);
    let mut slow = Vec::new();
    for (op, groups) in ops {
        let size = groups.values().map(|(_, rows)| rows.len()).max().unwrap_or(0);
        let mut times: Vec<_> = groups.values().map(|(ns, _)| *ns).collect();
        times.extend(unlisted.filter(|_| groups.len() < 2));
        times.sort_by(f64::total_cmp);
        let usual_ns = times[(times.len() - 1) / 2];
        for (own_ns, rows) in groups.into_values() {
            // Where some member lists nothing, that one may have come last.
            let is_whole = rows.len() == size && size > 1;
            if is_whole && own_ns >= SLOWER * usual_ns && own_ns - usual_ns >= FLOOR / 4.0 * table.step_ns {
                slow.push(SlowGroup { op, rows, own_ns, usual_ns });
            }
        }
    }
    slow
}

/// Where all hosts are in one group, only a healthy run can show that its transfers have grown.
fn against_baseline(table: &StepTable) -> Option<Finding> {
    let usual_ns = table.baseline.iter().map(|healthy| healthy.wait_ns).reduce(f64::min)?;
    let least =
        |step: usize| table.rows().map(|row| table.cell(row, step).wait_ns as f64).fold(f64::MAX, f64::min);
    let own_ns = sliceprof_core::statistics::median(table.steps().map(least))?;
    let lost_ns = own_ns - usual_ns;
    if own_ns < 2.0 * usual_ns || table.share(lost_ns) < SENSITIVITY || table.members.len() > 1 {
        return None;
    }
    let op = table.summary(0).costs.iter().find(|cost| cost.category() == CostCategory::Collective)?;
    let finding = table.finding(FindingKind::SlowLink, &[], lost_ns, table.middling(table.steps()));
    Some(Finding {
        cause: op.name.clone(),
        origin: OpOrigin::of(op),
        advice: "Every host is in the slow collective, so test the links one by one.".into(),
        summary: format!(
            "A link is slow, and the traces cannot tell whose: with nobody late, collectives take {} a step, against {} \
             in the baseline ({} of the time).",
            time(own_ns),
            time(usual_ns),
            percent(finding.share),
        ),
        title: "a link is slow".into(),
        ..finding
    })
}
