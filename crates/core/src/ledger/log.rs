//! What is stored of a job. Changing these types changes the coordinator's state format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::attempt::{Account, Attempt};
use super::cause::Seconds;
use super::history::History;
use super::incident::{Incident, IncidentKind};
use super::tracking::Baseline;
use crate::RefInstant;

const MAX_INCIDENTS: usize = 200;
const MAX_ATTEMPTS: usize = 100;
/// A job is kept for as long as its history reaches back.
const KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

/// Format 1 had only the first three fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobLog {
    pub(super) history: History,
    /// Oldest first.
    pub(super) incidents: Vec<Incident>,
    pub last_heard: RefInstant,
    /// Oldest first.
    #[serde(default)]
    pub(super) attempts: Vec<Attempt>,
    /// The seconds of the attempts that were dropped from `attempts`.
    #[serde(default)]
    pub(super) earlier_seconds: Seconds,
    #[serde(default)]
    pub(super) account: Account,
    #[serde(default)]
    pub(super) baseline: Option<Baseline>,
}

impl JobLog {
    /// A longer log is saved less often, so that a job costs the state store about 2 kB a second at most.
    pub fn save_interval(&self) -> Duration {
        let entries = self.history.len() + 3 * (self.incidents.len() + self.attempts.len());
        Duration::from_secs(2) + Duration::from_millis(40) * entries as u32
    }

    pub fn has_expired(&self, now: RefInstant, retention: Duration) -> bool {
        now.since(self.last_heard) > KEEP.max(retention)
    }

    /// At the limit, pauses are dropped first, so that a night of them does not push out the one hang.
    pub(super) fn add(&mut self, incident: Incident) {
        if self.incidents.len() >= MAX_INCIDENTS {
            let is_minor = |incident: &Incident| incident.kind == IncidentKind::Pause && !incident.is_ongoing;
            self.incidents.remove(self.incidents.iter().position(is_minor).unwrap_or(0));
        }
        let index = self.incidents.partition_point(|earlier| earlier.time <= incident.time);
        self.incidents.insert(index, incident);
    }

    pub(super) fn add_attempt(&mut self, attempt: Attempt) {
        let number = self.attempts.last().map_or(1, |last| last.number.saturating_add(1));
        if self.attempts.len() >= MAX_ATTEMPTS {
            self.earlier_seconds.add_all(&self.attempts.remove(0).seconds);
        }
        self.attempts.push(Attempt { number, ..attempt });
    }

    pub(super) fn ongoing(&mut self, kind: IncidentKind) -> Option<&mut Incident> {
        self.incidents.iter_mut().rfind(|incident| incident.is_ongoing && incident.kind == kind)
    }

    pub(super) fn ongoing_stall(&mut self) -> Option<&mut Incident> {
        self.incidents.iter_mut().rfind(|incident| is_ongoing_stall(incident))
    }

    pub(super) fn take_ongoing_stall(&mut self) -> Option<Incident> {
        Some(self.incidents.remove(self.incidents.iter().rposition(is_ongoing_stall)?))
    }

    pub(super) fn has_incident_during(&self, began: RefInstant, duration: Duration) -> bool {
        let middle = began + duration / 2;
        self.incidents
            .iter()
            .any(|incident| (incident.time..=incident.time + incident.duration).contains(&middle))
    }

    /// Removes the pauses that ended after `since` and were too short for stacks to be taken.
    pub(super) fn forget_short_pauses(&mut self, since: RefInstant) {
        self.incidents.retain(|incident| {
            incident.kind != IncidentKind::Pause
                || incident.capture_id.is_some()
                || incident.time + incident.duration < since
        });
    }
}

fn is_ongoing_stall(incident: &Incident) -> bool {
    incident.is_ongoing && matches!(incident.kind, IncidentKind::Hang | IncidentKind::Pause)
}
