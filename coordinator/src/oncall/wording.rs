//! An incident in words. The dashboard, the webhook and an aborted job's log all use these.

use std::time::Duration;

use sliceprof_core::ledger::{Incident, IncidentKind};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;

/// `rank 2 (w-2): read (input.py:41)`
pub fn blame(incident: &Incident) -> String {
    let Incident { ranks, hosts, cause, .. } = incident;

    let cause = cause.trim_end_matches('.');
    // A crash's cause is what its ranks did.
    let joint =
        if incident.kind == IncidentKind::Crash && ranks.len().max(hosts.len()) == 1 { "" } else { ":" };
    // A rank that never joined has no host, and the cause says that it is missing.
    let culprits = incident.culprits().filter(|_| !hosts.is_empty());
    culprits.map_or(cause.into(), |culprits| format!("{culprits}{joint} {cause}"))
}

/// What is happening, or what happened.
pub fn sentence(job: &JobRef, incident: &Incident) -> String {
    let lasted = length(incident);
    let what = match (incident.kind, incident.is_ongoing) {
        (IncidentKind::Hang, true) => "hangs".into(),
        (IncidentKind::Hang, false) => format!("hung for {lasted}"),
        (IncidentKind::Pause, true) => format!("has not stepped for {lasted}"),
        (IncidentKind::Pause, false) => format!("paused for {lasted}"),
        (IncidentKind::Slowdown, true) => "has slowed down".into(),
        (IncidentKind::Slowdown, false) => format!("was slow for {lasted}"),
        (IncidentKind::Crash, _) => "crashed".into(),
    };
    let has_culprit = !incident.hosts.is_empty() && incident.kind != IncidentKind::Crash;
    format!("{job} {what}{} {}.", if has_culprit { " on" } else { ":" }, blame(incident))
}

/// How an incident came to its end.
#[derive(Clone, Copy)]
pub enum Ending {
    Recovered,
    Aborted,
    AttemptEnded,
    /// No rank reports, so it is not known.
    Silence,
}

pub fn ending(job: &JobRef, incident: &Incident, how: Ending) -> String {
    let (kind, lasted) = (incident.kind, length(incident));
    match how {
        Ending::Recovered => format!("{job} has recovered from its {kind}, after {lasted}."),
        Ending::Aborted => format!("{job} was ended by --abort-after, {lasted} after its {kind} began."),
        Ending::AttemptEnded if kind == IncidentKind::Crash => {
            format!("The ranks of {job} that its crash left are gone.")
        }
        Ending::AttemptEnded => format!("{job} has ended, {lasted} after its {kind} began."),
        Ending::Silence => format!("{job} no longer reports, {lasted} after its {kind} began."),
    }
}

fn length(incident: &Incident) -> String {
    let whole = Duration::from_secs(incident.duration.as_secs_f64().round() as u64);
    human(if whole.as_secs() < 10 { incident.duration } else { whole })
}
