//! One detector for each kind of finding.

mod all;
mod arrivals;
mod barrier;
mod gain;
mod host_bound;
mod late;
mod pause;
mod rotating;
mod slow_host;
mod slow_link;
mod stages;
mod stopped;

pub(super) use self::all::all;
use super::cause::Cause;
use super::table::StepTable;
use super::{Finding, FindingKind, Host, Straggler};
use crate::words::milliseconds;

/// A job is called healthy only if a loss of this share would have been found.
pub(super) const SENSITIVITY: f64 = 0.10;
/// The least share for a finding that names nobody. Every job loses a little in these ways.
const MIN_SHARE: f64 = 0.08;

#[derive(Default)]
pub(super) struct Detections {
    /// Worst first.
    pub findings: Vec<Finding>,
    pub stragglers: Vec<Straggler>,
    pub slow_slices: Vec<u32>,
    pub notes: Vec<String>,
    /// Whether noise could hide a slow host.
    pub is_noisy: bool,
    /// Whether the hosts idle where they may be waiting for each other.
    pub may_idle_at_barrier: bool,
}

/// A host that the others wait for.
struct LateHost {
    row: usize,
    /// Averaged over all steps, slow or not.
    lost_ns: f64,
    steps: Vec<usize>,
    cause: Cause,
}

impl Finding {
    /// A finding against these hosts, as yet without words.
    fn against(kind: FindingKind, hosts: &[Host], indexes: Vec<usize>, share: f64, lost_ns: f64) -> Self {
        Self {
            kind,
            hosts: indexes.iter().map(|index| hosts[*index].name.clone()).collect(),
            ranks: indexes.iter().filter_map(|index| hosts[*index].rank).collect(),
            share: (share * 1e4).round() / 1e4,
            lost_ms_per_step: milliseconds(lost_ns),
            indexes,
            ..Self::default()
        }
    }
}

impl StepTable<'_> {
    fn finding(&self, kind: FindingKind, rows: &[usize], lost_ns: f64, step: Option<usize>) -> Finding {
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
        steps.sort_by(|a, b| self.period_ns(*a).total_cmp(&self.period_ns(*b)));
        steps.get(steps.len() / 2).copied()
    }

    /// What the job calls to name its own code.
    fn annotation(&self) -> &'static str {
        self.summary(0).annotation()
    }

    fn names(&self, rows: &[usize]) -> String {
        crate::words::some_of(&rows.iter().map(|row| self.host(*row).name.as_str()).collect::<Vec<_>>())
    }
}
