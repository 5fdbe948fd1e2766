//! What is stored of a monitored job. Changing these types changes the coordinator's state format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::RefInstant;

const MAX_INCIDENTS: usize = 200;
/// As long as its history reaches back.
const KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Hang,
    Pause,
    Slowdown,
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
    /// Steps have stopped, and have not been seen to go on.
    pub is_ongoing: bool,
}

impl Incident {
    pub(super) fn new(kind: IncidentKind, time: RefInstant) -> Self {
        let (ranks, hosts, duration, cause) = Default::default();
        Self { time, kind, ranks, hosts, duration, cause, capture_id: None, is_ongoing: false }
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
    const MAX_RANKS: usize = 16;
    const MAX_CAUSE_BYTES: usize = 500;

    /// Keeps only so much, since it is stored with every capture and incident.
    pub fn new(is_hang: bool, ranks: &[u32], cause: &str) -> Self {
        let ranks = ranks.iter().copied().take(Self::MAX_RANKS).collect();
        Self { is_hang, ranks, cause: cause[..cause.floor_char_boundary(Self::MAX_CAUSE_BYTES)].into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobLog {
    pub(super) history: History,
    /// Oldest first.
    pub(super) incidents: Vec<Incident>,
    pub last_heard: RefInstant,
}

impl JobLog {
    /// A longer log is saved less often, so that a job costs the state store about 2 kB a second at most.
    pub fn save_interval(&self) -> Duration {
        Duration::from_secs(2)
            + Duration::from_millis(40) * (self.history.len() + 3 * self.incidents.len()) as u32
    }

    pub fn has_expired(&self, now: RefInstant) -> bool {
        now.since(self.last_heard) > KEEP
    }

    /// Pauses make way first, so that a night of them does not push out the one hang.
    pub(super) fn add(&mut self, incident: Incident) {
        if self.incidents.len() >= MAX_INCIDENTS {
            let is_minor = |incident: &Incident| incident.kind == IncidentKind::Pause && !incident.is_ongoing;
            self.incidents.remove(self.incidents.iter().position(is_minor).unwrap_or(0));
        }
        let index = self.incidents.partition_point(|earlier| earlier.time <= incident.time);
        self.incidents.insert(index, incident);
    }

    pub(super) fn ongoing_stall(&mut self) -> Option<&mut Incident> {
        self.incidents.iter_mut().rfind(|incident| incident.is_ongoing)
    }

    pub(super) fn take_ongoing_stall(&mut self) -> Option<Incident> {
        Some(self.incidents.remove(self.incidents.iter().rposition(|incident| incident.is_ongoing)?))
    }

    pub(super) fn has_stall_during(&self, began: RefInstant, duration: Duration) -> bool {
        let middle = began + duration / 2;
        self.incidents.iter().any(|incident| {
            incident.kind != IncidentKind::Slowdown
                && (incident.time..=incident.time + incident.duration).contains(&middle)
        })
    }
}
