//! Runs the detectors in order. Time that one of them has explained is left out by the next.

use super::{Detections, arrivals, host_bound, late, pause, rotating, slow_host, slow_link, stages, stopped};
use crate::analysis::align::Grid;
use crate::analysis::table::StepTable;
use crate::analysis::{FindingKind, Host, Job};

pub fn all(hosts: &[Host], job: &Job, grid: &Grid, table: Option<&StepTable>) -> Detections {
    let mut found = Detections::default();
    found.findings.extend(stopped::detect(hosts, job, &grid.times));
    if let Some(table) = table {
        let late = late::detect(table);
        found.is_noisy = late.is_noisy;
        slow_host::describe(table, &late, &mut found);
        pause::describe(table, &late, &mut found);
        found.findings.extend(slow_link::detect(table, job));
        let stages = stages::detect(table, &late, &mut found.notes);
        rotating::detect(table, &late, stages.is_some(), &mut found);
        found.findings.extend(stages);
        host_bound::detect(table, &late, &mut found);
    } else {
        arrivals::detect(hosts, grid, &mut found);
    }
    found.findings.sort_by(|a, b| b.share.total_cmp(&a.share).then(a.kind.cmp(&b.kind)));
    found.findings.sort_by_key(|finding| finding.kind != FindingKind::Stopped);
    found.stragglers.sort_by(|a, b| b.lost_ms_per_step.total_cmp(&a.lost_ms_per_step));
    found
}
