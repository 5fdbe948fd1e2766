//! What goes wrong in a job's life. These types are stored: see `log`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RefInstant;

const MAX_NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Hang,
    Pause,
    Slowdown,
    /// The incident's `ranks` are those that died first.
    Crash,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    /// When it began.
    pub time: RefInstant,
    pub kind: IncidentKind,
    /// Those at fault. Empty where that is not known, or all are alike.
    pub ranks: Vec<u32>,
    pub hosts: Vec<String>,
    pub duration: Duration,
    pub cause: String,
    pub capture_id: Option<String>,
    /// The fault has not been seen to end.
    pub is_ongoing: bool,
}

impl Incident {
    pub(super) fn new(kind: IncidentKind, time: RefInstant) -> Self {
        let (ranks, hosts, duration, cause) = Default::default();
        Self { time, kind, ranks, hosts, duration, cause, capture_id: None, is_ongoing: false }
    }

    pub(super) fn ongoing(kind: IncidentKind, began: RefInstant, now: RefInstant) -> Self {
        Self { duration: now.since(began), is_ongoing: true, ..Self::new(kind, began) }
    }

    /// A hang or a crash. While one is ongoing, the job holds its devices and takes no step.
    pub fn is_failure(&self) -> bool {
        matches!(self.kind, IncidentKind::Hang | IncidentKind::Crash)
    }

    /// `ranks 2, 5 (w-2, w-5)`. `None` if it names nobody.
    pub fn culprits(&self) -> Option<String> {
        match (&self.ranks[..], &self.hosts[..]) {
            ([], []) => None,
            ([], hosts) => Some(first_few(hosts)),
            (ranks, []) => Some(list_ranks(ranks)),
            (ranks, hosts) => Some(format!("{} ({})", list_ranks(ranks), first_few(hosts))),
        }
    }
}

/// `rank 2`, or `ranks 1, 2, 3 and 5 more`.
pub fn list_ranks(ranks: &[u32]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, first_few(ranks))
}

fn first_few(names: &[impl ToString]) -> String {
    let named = Vec::from_iter(names.iter().take(MAX_NAMED).map(ToString::to_string)).join(", ");
    match names.len() {
        0..=MAX_NAMED => named,
        // An incident keeps no more than these, so the true count is unknown.
        Diagnosis::MAX_RANKS => format!("{named} and more"),
        count => format!("{named} and {} more", count - MAX_NAMED),
    }
}

/// A capture's first finding, as an incident needs it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub is_hang: bool,
    pub ranks: Vec<u32>,
    pub cause: String,
}

impl Diagnosis {
    pub(super) const MAX_RANKS: usize = 16;
    const MAX_CAUSE_BYTES: usize = 500;

    /// Truncates the ranks and the cause, since they are stored with every capture and incident.
    pub fn new(is_hang: bool, ranks: &[u32], cause: &str) -> Self {
        let ranks = ranks.iter().copied().take(Self::MAX_RANKS).collect();
        Self { is_hang, ranks, cause: cause[..cause.floor_char_boundary(Self::MAX_CAUSE_BYTES)].into() }
    }
}
