//! What the agents write in the job's log. Each line makes sense alone, since a log mixes them with others.

use std::time::Duration;

use sliceprof_core::capture::Tally;
use sliceprof_core::ledger::{
    Attempt, Cause, Finding, Incident, IncidentKind, Phase, Reading, Report, Seconds, list_ranks,
};
use sliceprof_core::time::human;

use crate::wire::Invitation;

/// A pause is the job's own doing, unless its stacks could not be had.
pub fn is_worth_saying(incident: &Incident) -> bool {
    incident.kind != IncidentKind::Pause || incident.is_ongoing && incident.cause.starts_with("cannot tell")
}

pub fn began(job: &str, incident: &Incident, finding: Option<&str>) -> Vec<String> {
    let (who, cause, lasted) = (incident.culprits(), &incident.cause, seconds(incident.duration));
    let blamed = who.as_ref().map_or_else(|| cause.clone(), |who| format!("{who}: {cause}"));
    let status = format!("`sliceprof status --job {job}`");
    match (incident.kind, finding) {
        (IncidentKind::Hang, Some(finding)) => vec![
            match finding.strip_prefix("The job hangs") {
                Some(rest) => format!("job {job} hangs{rest}"),
                None => format!("job {job} hangs, with no step for {lasted}: {blamed}"),
            },
            if who.is_some() { "Look at what that line waits for." } else { "Compare the ranks' stacks." }
                .into(),
        ],
        (IncidentKind::Hang | IncidentKind::Pause, _) => vec![
            format!("job {job} has made no progress for {lasted}: {blamed}"),
            format!("`sliceprof capture --job {job} --backend stacks` shows where each rank is now."),
        ],
        (IncidentKind::Slowdown, _) => vec![
            format!("job {job} has been slow for {lasted}: {blamed}"),
            format!("{status} shows its pace, and `sliceprof capture --job {job} --steps 5` traces it."),
        ],
        (IncidentKind::Crash, _) => match who {
            Some(who) => vec![
                format!("job {job} has failed: {who} {cause}"),
                format!(
                    "Look at that rank's log first, since later errors follow from it. {status} keeps this."
                ),
            ],
            None => vec![format!("job {job} has failed: {cause}")],
        },
    }
}

pub fn stacks_saved(job: &str, id: &str, Tally { captured, expected, .. }: Tally) -> Vec<String> {
    vec![format!(
        "job {job} can be ended now: stacks are saved for {captured} of {expected} ranks. `sliceprof show {id}` says where."
    )]
}

pub fn recovered(job: &str, incident: &Incident) -> Vec<String> {
    let lasted = seconds(incident.duration);
    match incident.kind {
        IncidentKind::Hang | IncidentKind::Pause => {
            vec![format!("job {job} steps again: that was a pause of {lasted}")]
        }
        IncidentKind::Slowdown => vec![format!("job {job} is back to its usual pace, after {lasted}")],
        IncidentKind::Crash => Vec::new(),
    }
}

pub fn explained(job: &str, id: &str, finding: &str) -> Vec<String> {
    vec![format!("job {job} was traced while slow. {finding} `sliceprof show {id}` has the capture.")]
}

pub fn finding(job: &str, finding: &Finding) -> Vec<String> {
    let host = finding.hosts.first().map(|host| format!(", on {host}")).unwrap_or_default();
    vec![format!("job {job}{host}: {} {}", finding.summary, finding.advice)]
}

/// Sums up one attempt, without the wait before it, since a user may restart a job much later. `None` if it took no step.
pub fn summary(job: &str, attempt: &Attempt, reports: &[Report], first_counted: i64) -> Option<String> {
    let reading = reports.iter().map(|report| &report.reading).max_by_key(|reading| reading.step);
    let steps = match (reading, attempt.last_step) {
        (Some(&Reading { step: Some(last), first_step, pace, .. }), _) => {
            let (first, pace) =
                (first_step.unwrap_or(first_counted), pace.map(|pace| format!(" of {}", human(pace))));
            match last.saturating_sub(first).saturating_add(1) {
                ..=1 => format!("step {last}"),
                count if first > 1 => format!("{count} steps{}, up to step {last}", pace.unwrap_or_default()),
                count => format!("{count} steps{}", pace.unwrap_or_default()),
            }
        }
        (None, Some(step)) => format!("step {step}"),
        _ => return None,
    };
    let ended = match attempt.phase {
        Phase::Failed => "failed",
        Phase::Stopped => "was stopped",
        // An exit status is not known until the process has gone.
        Phase::Finished => "ended",
        Phase::Starting | Phase::Training => "ended on this host",
    };
    let own = Seconds::from_iter(attempt.seconds.iter().filter(|(cause, _)| *cause != Cause::Restart));
    let span = |seconds: f64| human(Duration::from_millis((seconds * 10.0).round() as u64 * 100));
    let loss = own
        .losses()
        .first()
        .map(|(cause, lost)| format!("; the largest loss was {}, {}", loss(*cause), span(*lost)));
    let (total, goodput) = (span(own.total()), own.share() * 100.0);
    Some(format!(
        "job {job} {ended} after {steps}, in {total}. Goodput {goodput:.0}%{}.",
        loss.unwrap_or_default()
    ))
}

pub fn lost_leader(leader: &Invitation, cause: &std::io::Error, reports: &[Report]) -> Vec<String> {
    let Invitation { job, host, .. } = leader;
    let own = reports
        .iter()
        .filter_map(|report| Some((report.stage.rank()?, report)))
        .min_by_key(|(rank, _)| *rank);
    let own = own.map(|(rank, Report { reading, end, .. })| {
        let step = reading.step.map_or("before its first step".into(), |step| format!("at step {step}"));
        match end {
            Some(end) => format!(" Rank {rank} {}, {step}.", end.what),
            None => format!(" Rank {rank} is {step}."),
        }
    });
    vec![
        format!("job {job} has lost rank 0's agent, on {host} ({cause}).{}", own.unwrap_or_default()),
        "If the job ends now, rank 0 or its host probably went first: look there. If it runs on, it is unwatched.".into(),
    ]
}

pub fn waits_for_peers(rank: u32, size: u32, call: &str, waited: Duration) -> Vec<String> {
    vec![
        format!("rank {rank} of {size} has waited for {} in {call}", seconds(waited)),
        "A rank that does not say so too has not come that far. If all do, check that they have the same address, and \
         can reach it."
            .into(),
    ]
}

pub fn absent_ranks(ranks: &[u32]) -> String {
    format!(
        "{} cannot be watched; start every rank with `sliceprof run`, and the same flags",
        list_ranks(ranks)
    )
}

pub fn watching_alone(why: &str) -> String {
    format!(
        "{why}, so this host watches only its own ranks; the job runs on. A --coordinator would see them all"
    )
}

fn loss(cause: Cause) -> String {
    match cause {
        Cause::Startup => "start-up".into(),
        Cause::Host => "waiting for Python".into(),
        Cause::Stalled => "stalls".into(),
        Cause::Redone => "repeating steps".into(),
        Cause::Checkpoint => "checkpoints".into(),
        cause => cause.to_string(),
    }
}

fn seconds(duration: Duration) -> String {
    human(Duration::from_secs(duration.as_secs().max(1)))
}
