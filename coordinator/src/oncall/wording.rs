//! An incident in words. The dashboard, the webhook and an aborted job's log all use these.

use std::time::Duration;

use sliceprof_core::ledger::{Incident, IncidentKind};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;

const MAX_NAMED: usize = 3;

/// `rank 2 (w-2): read (input.py:41)`
pub fn blame(incident: &Incident) -> String {
    let Incident { ranks, hosts, cause, .. } = incident;
    let few = |names: &[String]| {
        let more = if names.len() > MAX_NAMED { " and more" } else { "" };
        names[..names.len().min(MAX_NAMED)].join(", ") + more
    };
    let numbers = few(&Vec::from_iter(ranks.iter().map(u32::to_string)));
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let cause = cause.trim_end_matches('.');
    // A crash's cause is what its ranks did.
    let joint =
        if incident.kind == IncidentKind::Crash && ranks.len().max(hosts.len()) == 1 { "" } else { ":" };
    match (ranks.is_empty(), hosts.is_empty()) {
        (false, false) => format!("{noun} {numbers} ({}){joint} {cause}", few(hosts)),
        (true, false) => format!("{}{joint} {cause}", few(hosts)),
        (_, true) => cause.into(),
    }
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
