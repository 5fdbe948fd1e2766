use std::time::Duration;

use sliceprof_core::ledger::{
    Incident, IncidentKind, JobState, JobStatus, Life, Pause, Progress, RankStatus, Sample,
};

use super::link::{clipped, wire_nanos};
use super::{given, instant, same_variants, timestamp, wire_duration};
use crate::link::{self, progress};
use crate::v1::{self, incident, job_status};

const MAX_PAUSES: usize = 16;

same_variants!(JobState, job_status::State, Gone, [Running, Stalled, Gone]);
same_variants!(IncidentKind, incident::Kind, Pause, [Hang, Pause, Slowdown]);
same_variants!(Life, progress::Life, Running, [Running, Exiting, Ended]);

impl link::Progress {
    pub fn new(rank: u32, progress: Progress) -> Self {
        let pause = |Pause { age, duration, place, is_wait }| progress::Pause {
            age_ns: wire_nanos(age),
            duration_ns: wire_nanos(duration),
            place,
            is_wait,
        };
        Self {
            rank,
            step: progress.step,
            step_time_ns: progress.step_time.map(wire_nanos),
            usual_idle_ns: wire_nanos(progress.usual_idle),
            idle_ns: wire_nanos(progress.idle),
            life: progress::Life::from(progress.life).into(),
            pauses: progress.pauses.into_iter().map(pause).collect(),
        }
    }
}

impl From<link::Progress> for Progress {
    fn from(wire: link::Progress) -> Self {
        let pause = |progress::Pause { age_ns, duration_ns, place, is_wait }| Pause {
            age: Duration::from_nanos(age_ns),
            duration: Duration::from_nanos(duration_ns),
            place: clipped(place),
            is_wait,
        };
        Self {
            life: wire.life().into(),
            step: wire.step,
            step_time: wire.step_time_ns.map(Duration::from_nanos),
            usual_idle: Duration::from_nanos(wire.usual_idle_ns),
            idle: Duration::from_nanos(wire.idle_ns),
            pauses: wire.pauses.into_iter().take(MAX_PAUSES).map(pause).collect(),
        }
    }
}

impl From<JobStatus> for v1::JobStatus {
    fn from(status: JobStatus) -> Self {
        let rank = |RankStatus { rank, host, step, step_time, idle, is_gone }| job_status::Rank {
            rank,
            host,
            step,
            step_time: wire_duration(step_time),
            idle: wire_duration(Some(idle)),
            gone: is_gone,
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
        Self {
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
        let rank = |job_status::Rank { rank, host, step, step_time, idle, gone }| RankStatus {
            rank,
            host,
            step,
            step_time: duration(step_time),
            idle: duration(idle).unwrap_or_default(),
            is_gone: gone,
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
        Self {
            state: wire.state().into(),
            ranks: wire.ranks.into_iter().map(rank).collect(),
            history: wire.history.into_iter().map(sample).collect(),
            incidents: wire.incidents.into_iter().map(incident).collect(),
        }
    }
}
