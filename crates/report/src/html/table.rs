//! The rows of the table of hosts.

use std::collections::{HashMap, HashSet};

use sliceprof_core::statistics::mean;

use super::gaps::Gap;
use crate::Report;
use crate::analysis::{Analysis, FindingKind};
use crate::report::HostReport;
use crate::words::{cell, time};

pub(super) struct HostTable<'a> {
    /// The key and the title of each column of figures.
    pub columns: Vec<(&'static str, &'static str)>,
    /// Hosts at fault, hosts with no trace, and then the rest.
    pub rows: Vec<Row<'a>>,
    pub has_slices: bool,
    pub has_roles: bool,
}

#[derive(Default)]
pub(super) struct Row<'a> {
    pub name: &'a str,
    pub slice: Option<u32>,
    pub role: Option<String>,
    /// Whether the heat map has it.
    pub is_compared: bool,
    pub tags: Vec<String>,
    pub remarks: Vec<String>,
    /// Why there is no trace, in place of the figures.
    pub message: Option<&'a str>,
    pub parts: Vec<Part>,
    pub figures: Vec<Figure>,
}

/// One stretch of a bar.
pub(super) struct Part {
    pub class: &'static str,
    /// In percent.
    pub width: f64,
    pub time: String,
}

pub(super) struct Figure {
    /// What it sorts by. Times are in nanoseconds.
    pub value: Option<f64>,
    pub text: String,
}

const COLUMNS: [(&str, &str); 9] = [
    ("step", "Step"),
    ("compute", "Compute"),
    ("copies", "Copies"),
    ("wait", "Wait"),
    ("other", "Other"),
    ("late", "Late"),
    ("steps", "Steps"),
    ("offset", "Clock offset"),
    ("delay", "Start delay"),
];

impl Part {
    pub fn new(class: &'static str, ms: f64, whole_ms: f64) -> Self {
        Self {
            class,
            width: (1000.0 * ms / whole_ms.max(f64::MIN_POSITIVE)).round() / 10.0,
            time: time(ms * 1e6),
        }
    }

    /// `copy_ms` is a part of the compute.
    pub fn stack([compute, wait, other]: [f64; 3], copy_ms: Option<f64>, whole_ms: f64) -> Vec<Self> {
        let compute = compute - copy_ms.unwrap_or(0.0);
        let parts =
            [("compute", Some(compute)), ("copies", copy_ms), ("wait", Some(wait)), ("other", Some(other))];
        parts.into_iter().filter_map(|(class, ms)| Some(Self::new(class, ms?, whole_ms))).collect()
    }
}

impl<'a> HostTable<'a> {
    pub fn new(report: &'a Report, analysis: &Analysis, gaps: &[Gap<'a>]) -> Self {
        let has_copies = report.has_copies();
        let has_roles = analysis.roles.iter().any(|role| *role > 0);
        let parts = report.hosts.iter().filter_map(HostReport::parts_ms);
        let longest = parts.map(|parts| parts.iter().sum()).fold(0.0, f64::max);
        let row = |(index, host): (usize, &'a HostReport)| {
            let row = analysis.grid.row_of(index).filter(|_| !analysis.grid.numbers.is_empty());
            let excess = row.and_then(|row| analysis.excess_ns.get(row));
            let copy_ms = host.copy_ms.filter(|_| has_copies);
            Row {
                name: &host.host,
                slice: host.slice,
                role: row.filter(|_| has_roles).map(|row| format!("role {}", analysis.roles[row])),
                is_compared: row.is_some(),
                remarks: host.warnings.clone(),
                parts: host.parts_ms().map(|parts| Part::stack(parts, copy_ms, longest)).unwrap_or_default(),
                figures: figures(
                    host,
                    copy_ms,
                    excess.and_then(|excess| mean(excess.iter().map(|ns| ns.max(0.0)))),
                ),
                ..Row::default()
            }
        };
        let mut rows: Vec<_> = report.hosts.iter().enumerate().map(row).collect();
        let columns = drop_empty_columns(&mut rows);

        let mut first = HashMap::new();
        for finding in &analysis.findings {
            for host in &finding.indexes {
                let next = first.len();
                first.entry(*host).or_insert(next);
                let tag = if finding.kind == FindingKind::UnevenStages {
                    "Heavy stage"
                } else {
                    title(finding.kind)
                };
                rows[*host].tags.push(tag.to_lowercase());
            }
        }
        for slow in &analysis.stragglers {
            let (late, steps) = (cell(slow.late_ms), analysis.grid.numbers.len());
            let when = match slow.slow_steps * 2 > steps {
                true => format!("a step; late on {} of {steps} steps", slow.slow_steps),
                false => format!("on {} of {steps} steps", slow.slow_steps),
            };
            let remark =
                format!("Behind its peers by {late} {when}. Cause: {}", slow.origin.of_op(&slow.cause));
            rows[slow.index].remarks.insert(0, remark);
        }
        let mut rows: Vec<_> = rows.into_iter().enumerate().collect();
        rows.sort_by_key(|(host, _)| first.get(host).copied().unwrap_or(usize::MAX));
        let mut rows: Vec<_> = rows.into_iter().map(|(_, row)| row).collect();

        let untraced = gaps.iter().filter(|gap| gap.message.is_some()).map(|gap| Row {
            name: gap.name,
            slice: gap.slice,
            tags: vec![gap.state.clone()],
            message: gap.message,
            ..Row::default()
        });
        rows.splice(first.len()..first.len(), untraced);
        let has_slices = rows.iter().map(|row| row.slice).collect::<HashSet<_>>().len() > 1;
        Self { columns, rows, has_slices, has_roles }
    }
}

/// In the order of [`COLUMNS`].
fn figures(host: &HostReport, copy_ms: Option<f64>, late_ns: Option<f64>) -> Vec<Figure> {
    let of = |ms: Option<f64>| Figure { value: ms.map(|ms| (ms * 1e6).round()), text: cell(ms) };
    let micros = |us: i64| if us.unsigned_abs() < 1000 { format!("{us} µs") } else { time(us as f64 * 1e3) };
    let clock = |us: Option<i64>, error: Option<i64>| Figure {
        value: us.map(|us| us as f64 * 1e3),
        text: us.map_or("-".into(), micros)
            + &error.map(|us| format!(" ± {}", micros(us))).unwrap_or_default(),
    };
    vec![
        of(host.parts_ms().map(|parts| parts.iter().sum())),
        of(host.compute_ms.map(|ms| ms - copy_ms.unwrap_or(0.0))),
        of(copy_ms),
        of(host.collective_wait_ms),
        of(host.other_ms),
        of(late_ns.map(|ns| ns / 1e6)),
        Figure { value: Some(host.steps as f64), text: host.steps.to_string() },
        clock(host.clock_offset_us, host.clock_uncertainty_us),
        clock(host.start_delay_us, None),
    ]
}

/// Gives the columns that are left.
fn drop_empty_columns(rows: &mut [Row]) -> Vec<(&'static str, &'static str)> {
    let mut columns = Vec::from(COLUMNS);
    for column in (0..COLUMNS.len()).rev() {
        if rows.iter().all(|row| row.figures[column].value.is_none()) {
            columns.remove(column);
            rows.iter_mut().for_each(|row| drop(row.figures.remove(column)));
        }
    }
    columns
}

pub(super) fn title(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Hang => "Hang",
        FindingKind::Stopped => "Stopped",
        FindingKind::SlowHost => "Slow host",
        FindingKind::Pause => "Pause",
        FindingKind::SlowLink => "Slow link",
        FindingKind::UnevenStages => "Uneven stages",
        FindingKind::RotatingPauses => "Rotating pauses",
        FindingKind::HostBound => "Host-bound",
    }
}
