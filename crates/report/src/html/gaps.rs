//! The hosts that have no figures for the compared steps, each in its place among those that have.

use serde::Serialize;

use crate::analysis::Analysis;
use crate::session::targets;
use crate::words::natural_order;
use crate::{Report, SessionSummary};

#[derive(Serialize)]
pub(super) struct Gap<'a> {
    pub name: &'a str,
    pub slice: Option<u32>,
    /// In a word or two.
    pub state: String,
    /// Why it has no trace that can be read. Unset if it has one.
    pub message: Option<&'a str>,
    /// How many rows of the grid come before it.
    place: usize,
}

/// In order of rank.
pub(super) fn of<'a>(summaries: &'a SessionSummary, analysis: &Analysis, report: &'a Report) -> Vec<Gap<'a>> {
    let targets = targets(&summaries.session);
    let order = |name: &str| (targets.get(name).map(|target| target.rank), natural_order(name));
    let gap = |name: &'a String, state: String, message: Option<&'a String>| Gap {
        name,
        slice: targets.get(name.as_str()).and_then(|target| target.slice),
        state,
        message: message.map(String::as_str),
        place: analysis.grid.rows.partition_point(|row| order(&summaries.hosts[row.host].name) < order(name)),
    };
    let left_out =
        summaries.hosts.iter().enumerate().filter(|(index, _)| analysis.grid.row_of(*index).is_none());
    let mut gaps: Vec<_> = left_out.map(|(_, host)| gap(&host.name, "not compared".into(), None)).collect();
    gaps.extend(report.unreadable.iter().map(|file| gap(&file.host, "unreadable".into(), Some(&file.error))));
    gaps.extend(
        report.absent.iter().map(|host| gap(&host.host, host.outcome.to_string(), Some(&host.message))),
    );
    gaps.sort_by_cached_key(|gap| order(gap.name));
    gaps
}
