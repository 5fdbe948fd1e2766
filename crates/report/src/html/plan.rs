//! Chooses the steps and the hosts that the page holds, so that its size has a bound.

use std::collections::HashSet;

use sliceprof_core::statistics::median;

use crate::SessionSummary;
use crate::analysis::{Analysis, Finding, FindingKind};

/// Hosts times steps, at about 30 bytes each.
const MAX_CELLS: usize = 120_000;
const MIN_COLUMNS: usize = 16;
/// Bars in timelines, at about 25 bytes each. Half go to a few featured hosts, and half to the rest.
const MAX_BARS: usize = 240_000;
const MAX_FEATURED: usize = 12;
/// A step in fewer bars is not worth drawing.
const MIN_BARS: usize = 24;
/// Of hosts that are not featured, so many bytes of traces are read a second time.
const MAX_BYTES: u64 = 1 << 30;

pub(super) struct Plan {
    /// The grid's columns that the page has figures for, in order.
    pub columns: Vec<usize>,
    /// A column of the usual length.
    pub typical: usize,
    /// The rows to read again.
    pub hosts: Vec<HostPlan>,
}

/// What to draw of one host: as many of `columns` as fit in `bars`.
pub(super) struct HostPlan {
    pub row: usize,
    pub bars: usize,
    /// Those that matter most come first.
    pub columns: Vec<usize>,
    /// How many of those show a finding. They share the bars, so that each is drawn.
    pub needed: usize,
}

/// The step that shows a finding. A silence begins after the last.
pub(super) fn column_of(finding: &Finding, analysis: &Analysis) -> Option<usize> {
    let last = analysis.grid.numbers.len().checked_sub(1);
    finding.column.or(last.filter(|_| finding.kind == FindingKind::Stopped))
}

impl Plan {
    pub fn new(summaries: &SessionSummary, analysis: &Analysis) -> Self {
        let (rows, count) = (&analysis.grid.rows, analysis.grid.numbers.len());
        let periods_ns = &analysis.grid.times.periods_ns;
        let usual = median(periods_ns.iter().copied()).unwrap_or(0.0);
        let typical = (0..count).min_by_key(|column| (periods_ns[*column] - usual).abs() as u64);
        let Some(typical) = typical else {
            return Self { columns: Vec::new(), typical: 0, hosts: Vec::new() };
        };

        let shown = analysis.findings.iter().map(|finding| column_of(finding, analysis).unwrap_or(typical));
        let needed = distinct(shown.chain(analysis.findings.is_empty().then_some(typical)));
        let mut longest: Vec<_> = (0..count).collect();
        longest.sort_by(|a, b| periods_ns[*b].total_cmp(&periods_ns[*a]));
        let room = (MAX_CELLS / rows.len()).max(MIN_COLUMNS).max(needed.len() + 1);
        let spread = (0..count).step_by(count.div_ceil(room * 3 / 4));
        let notable = needed.iter().copied().chain([typical]).chain(longest.iter().copied().take(room / 4));
        let mut columns = distinct(notable.chain(spread).chain(longest.iter().copied()));
        columns.truncate(room);

        let plan_host = |row: usize, bars: usize| {
            let excess = analysis.excess_ns.get(row);
            let latest =
                excess.and_then(|excess| columns.iter().max_by(|a, b| excess[**a].total_cmp(&excess[**b])));
            let mut columns = distinct(needed.iter().chain(latest).chain(&columns).copied());
            columns.truncate(bars / 4);
            HostPlan { row, bars, columns, needed: needed.len() }
        };
        let featured = featured(analysis);
        let mut hosts: Vec<_> =
            featured.iter().map(|row| plan_host(*row, MAX_BARS / 2 / MAX_FEATURED)).collect();
        let mut bytes = 0_u64;
        let others = (0..rows.len()).filter(|row| !featured.contains(row)).take_while(|row| {
            bytes = bytes.saturating_add(summaries.session.traces()[summaries.files[rows[*row].host]].bytes);
            bytes <= MAX_BYTES
        });
        let others: Vec<_> = others.take(MAX_BARS / 2 / MIN_BARS).collect();
        let bars = MAX_BARS / 2 / others.len().max(MAX_FEATURED);
        hosts.extend(others.into_iter().map(|row| plan_host(row, bars)));
        columns.sort_unstable();
        Self { columns, typical, hosts }
    }
}

/// The worst hosts of every finding, and healthy ones from across the job.
fn featured(analysis: &Analysis) -> Vec<usize> {
    let grid = &analysis.grid;
    let nth = |nth: usize| analysis.findings.iter().filter_map(move |finding| finding.indexes.get(nth));
    let mut featured = distinct((0..MAX_FEATURED).flat_map(nth).filter_map(|host| grid.row_of(*host)));
    featured.truncate(MAX_FEATURED / 2);
    let at_fault: HashSet<_> = analysis.findings.iter().flat_map(|finding| &finding.indexes).collect();
    let healthy: Vec<_> =
        (0..grid.rows.len()).filter(|row| !at_fault.contains(&grid.rows[*row].host)).collect();
    let every = healthy.len().div_ceil(MAX_FEATURED - featured.len()).max(1);
    featured.extend(healthy.into_iter().step_by(every));
    featured
}

fn distinct(items: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut seen = HashSet::new();
    items.filter(|item| seen.insert(*item)).collect()
}
