//! What goes wrong in a job's life. These types are stored: see `log`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RefInstant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Hang,
    Pause,
    Slowdown,
    /// Its `ranks` died first.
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

    /// Keeps only so much, since it is stored with every capture and incident.
    pub fn new(is_hang: bool, ranks: &[u32], cause: &str) -> Self {
        let ranks = ranks.iter().copied().take(Self::MAX_RANKS).collect();
        Self { is_hang, ranks, cause: cause[..cause.floor_char_boundary(Self::MAX_CAUSE_BYTES)].into() }
    }
}
