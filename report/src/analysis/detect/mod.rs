//! One detector for each kind of finding. Time that one of them has explained is left out by the next.

mod barrier;
mod hang;
mod host_bound;
mod late;
mod pause;
mod rotating;
mod slow_host;
mod slow_link;
mod stages;

use super::table::Table;
use super::{Finding, Host, Job, Kind, Straggler};
use crate::rhythm::Pace;
use crate::words::milliseconds;

/// A job is called healthy only if a loss of this share would have been found.
pub(super) const SENSITIVITY: f64 = 0.10;
/// The least share for a finding that names nobody. Every job loses a little in these ways.
const MIN_SHARE: f64 = 0.08;

#[derive(Default)]
pub(super) struct Found {
    /// Worst first.
    pub findings: Vec<Finding>,
    pub stragglers: Vec<Straggler>,
    pub slow_slices: Vec<u32>,
    pub notes: Vec<String>,
    /// Whether noise could hide a slow host.
    pub is_noisy: bool,
}

pub(super) fn all(hosts: &[Host], job: &Job, pace: &Pace, table: Option<&Table>) -> Found {
    let mut found = Found::default();
    found.findings.extend(hang::detect(hosts, job, pace));
    if let Some(table) = table {
        let late = late::detect(table);
        found.is_noisy = late.is_noisy;
        slow_host::describe(table, &late.slow, &mut found);
        pause::describe(table, &late.paused, &mut found);
        found.findings.extend(slow_link::detect(table, job));
        let stages = stages::detect(table, &late, &mut found.notes);
        found.findings.extend(rotating::detect(table, &late, stages.is_some(), &mut found.is_noisy));
        found.findings.extend(stages);
        host_bound::detect(table, &late, &mut found);
    }
    found.findings.sort_by(|a, b| b.share.total_cmp(&a.share).then(a.kind.cmp(&b.kind)));
    found.stragglers.sort_by(|a, b| b.lost_ms_per_step.total_cmp(&a.lost_ms_per_step));
    found
}

impl Finding {
    /// A finding against these hosts, as yet without words.
    fn against(kind: Kind, hosts: &[Host], indexes: Vec<usize>, share: f64, lost_ns: f64) -> Self {
        Self {
            kind,
            hosts: indexes.iter().map(|index| hosts[*index].name.clone()).collect(),
            ranks: indexes.iter().filter_map(|index| hosts[*index].rank).collect(),
            share: (share * 1e4).round() / 1e4,
            lost_ms_per_step: milliseconds(lost_ns),
            cause: String::new(),
            advice: String::new(),
            summary: String::new(),
            step: None,
            duration_ms: None,
            title: String::new(),
            indexes,
            column: None,
        }
    }
}

impl Table<'_> {
    fn finding(&self, kind: Kind, rows: &[usize], lost_ns: f64, step: Option<usize>) -> Finding {
        let indexes = rows.iter().map(|row| self.grid.rows[*row].host).collect();
        Finding {
            step: step.map(|step| self.number(step)),
            column: step.map(|step| self.columns[step]),
            ..Finding::against(kind, self.hosts, indexes, self.share(lost_ns), lost_ns)
        }
    }

    /// Of these steps, the one whose period is the median.
    fn middling(&self, steps: impl IntoIterator<Item = usize>) -> Option<usize> {
        let mut steps: Vec<_> = steps.into_iter().collect();
        steps.sort_by(|a, b| self.periods_ns[*a].total_cmp(&self.periods_ns[*b]));
        steps.get(steps.len() / 2).copied()
    }

    fn names(&self, rows: &[usize]) -> String {
        crate::words::some_of(&rows.iter().map(|row| self.host(*row).name.as_str()).collect::<Vec<_>>())
    }
}
