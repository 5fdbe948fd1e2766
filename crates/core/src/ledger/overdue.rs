//! When a job that has asked for it is to be ended.

use std::collections::BTreeSet;

use super::Ledger;
use super::incident::{Incident, IncidentKind};
use crate::RefInstant;

impl Ledger {
    /// The hang or crash that has outlasted the job's `--abort-after`, and the agents of the processes that asked.
    ///
    /// A hang is measured by what its ranks say now. Time in which nobody heard them proves nothing.
    pub fn overdue(&self, now: RefInstant) -> Option<(Incident, BTreeSet<String>)> {
        let incident = self.log.incidents.iter().rfind(|one| one.is_ongoing && one.is_failure())?;
        let asking = || self.members.live(now).filter(|member| member.report.abort_after.is_some());
        let limit = asking().filter_map(|member| member.report.abort_after).max()?;
        let lasted = match incident.kind {
            IncidentKind::Hang => incident.duration.min(self.idle(now)?),
            _ => incident.duration,
        };
        (lasted >= limit).then(|| (incident.clone(), asking().map(|member| member.agent.clone()).collect()))
    }
}
