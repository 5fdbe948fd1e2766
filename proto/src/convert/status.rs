use std::collections::BTreeMap;
use std::time::Duration;

use sliceprof_core::ledger::{
    Attempt, Finding, FindingKind, Incident, IncidentKind, JobState, JobStatus, Phase, RankStatus, Sample,
    Seconds,
};

use super::{given, instant, same_variants, timestamp, wire_duration};
use crate::v1::{self, incident, job_status};

same_variants!(JobState, job_status::State, Gone, [Running, Stalled, Gone]);
same_variants!(Phase, job_status::Phase, Starting, [Starting, Training, Finished, Failed, Stopped]);
same_variants!(IncidentKind, incident::Kind, Pause, [Hang, Pause, Slowdown, Crash]);
same_variants!(
    FindingKind,
    job_status::finding::Kind,
    StepsUnseen,
    [SlowHost, HostBound, MemoryGrowth, StepsUnseen]
);

fn wire_seconds(seconds: &Seconds) -> BTreeMap<String, f64> {
    seconds.iter().map(|(cause, seconds)| (cause.to_string(), seconds)).collect()
}

fn seconds(wire: BTreeMap<String, f64>) -> Seconds {
    wire.into_iter().filter_map(|(cause, seconds)| Some((cause.parse().ok()?, seconds))).collect()
}

impl From<JobStatus> for v1::JobStatus {
    fn from(status: JobStatus) -> Self {
        let rank = |RankStatus { rank, host, step, step_time, idle, is_gone, host_share }| job_status::Rank {
            rank,
            host,
            step,
            step_time: wire_duration(step_time),
            idle: wire_duration(Some(idle)),
            gone: is_gone,
            host_share,
        };
        let sample = |Sample { time, step, step_time }| job_status::Sample {
            time: Some(timestamp(time)),
            step,
            step_time: wire_duration(Some(step_time)),
        };
        let incident = |incident: Incident| v1::Incident {
            time: Some(timestamp(incident.time)),
            kind: incident::Kind::from(incident.kind).into(),
            ranks: incident.ranks,
            hosts: incident.hosts,
            duration: wire_duration(Some(incident.duration)),
            cause: incident.cause,
            capture_id: incident.capture_id.unwrap_or_default(),
            ongoing: incident.is_ongoing,
        };
        let attempt = |attempt: Attempt| job_status::Attempt {
            number: attempt.number,
            began: Some(timestamp(attempt.began)),
            ended: attempt.ended.map(timestamp),
            phase: job_status::Phase::from(attempt.phase).into(),
            last_step: attempt.last_step,
            seconds: wire_seconds(&attempt.seconds),
        };
        let finding = |Finding { kind, ranks, hosts, share, cause, advice, summary }| {
            let kind = job_status::finding::Kind::from(kind).into();
            job_status::Finding { kind, ranks, hosts, share, cause, advice, summary }
        };
        Self {
            phase: status.phase.map(job_status::Phase::from).unwrap_or_default().into(),
            attempts: status.attempts.into_iter().map(attempt).collect(),
            seconds: wire_seconds(&status.goodput),
            findings: status.findings.into_iter().map(finding).collect(),
            state: job_status::State::from(status.state).into(),
            ranks: status.ranks.into_iter().map(rank).collect(),
            history: status.history.into_iter().map(sample).collect(),
            incidents: status.incidents.into_iter().map(incident).collect(),
        }
    }
}

impl From<v1::JobStatus> for JobStatus {
    fn from(wire: v1::JobStatus) -> Self {
        let duration = |wire: Option<prost_types::Duration>| Duration::try_from(wire?).ok();
        let rank = |job_status::Rank { rank, host, step, step_time, idle, gone, host_share }| RankStatus {
            rank,
            host,
            step,
            step_time: duration(step_time),
            idle: duration(idle).unwrap_or_default(),
            is_gone: gone,
            host_share,
        };
        let sample = |job_status::Sample { time, step, step_time }| Sample {
            time: instant(time),
            step,
            step_time: duration(step_time).unwrap_or_default(),
        };
        let incident = |incident: v1::Incident| Incident {
            kind: incident.kind().into(),
            time: instant(incident.time),
            ranks: incident.ranks,
            hosts: incident.hosts,
            duration: duration(incident.duration).unwrap_or_default(),
            cause: incident.cause,
            capture_id: given(incident.capture_id),
            is_ongoing: incident.ongoing,
        };
        let attempt = |attempt: job_status::Attempt| Attempt {
            phase: attempt.phase().into(),
            number: attempt.number,
            began: instant(attempt.began),
            ended: attempt.ended.map(|ended| instant(Some(ended))),
            last_step: attempt.last_step,
            seconds: seconds(attempt.seconds),
        };
        let finding = |finding: job_status::Finding| {
            let kind = finding.kind().into();
            let job_status::Finding { ranks, hosts, share, cause, advice, summary, .. } = finding;
            Finding { kind, ranks, hosts, share, cause, advice, summary }
        };
        Self {
            state: wire.state().into(),
            phase: Some(wire.phase())
                .filter(|phase| *phase != job_status::Phase::Unspecified)
                .map(Into::into),
            attempts: wire.attempts.into_iter().map(attempt).collect(),
            goodput: seconds(wire.seconds),
            findings: wire.findings.into_iter().map(finding).collect(),
            ranks: wire.ranks.into_iter().map(rank).collect(),
            history: wire.history.into_iter().map(sample).collect(),
            incidents: wire.incidents.into_iter().map(incident).collect(),
        }
    }
}
