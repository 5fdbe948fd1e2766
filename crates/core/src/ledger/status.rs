//! What the ledger shows of a job.

use std::fmt::Write;
use std::time::Duration;

use super::attempt::{Attempt, Phase};
use super::cause::{Cause, Seconds};
use super::findings::{self, Finding};
use super::history::Sample;
use super::incident::Incident;
use super::members::Member;
use super::{Ledger, tuning};
use crate::RefInstant;

const ROWS_FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobState {
    Running,
    /// It hangs, or a crash has left ranks waiting.
    Stalled,
    /// No rank reports.
    Gone,
}

/// What `sliceprof status` shows.
#[derive(Clone, Debug, PartialEq)]
pub struct JobStatus {
    pub state: JobState,
    /// Unset for a job that has never reported under `sliceprof run`.
    pub phase: Option<Phase>,
    pub ranks: Vec<RankStatus>,
    pub history: Vec<Sample>,
    pub incidents: Vec<Incident>,
    pub attempts: Vec<Attempt>,
    pub goodput: Seconds,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RankStatus {
    pub rank: u32,
    pub host: String,
    pub step: Option<i64>,
    pub step_time: Option<Duration>,
    pub idle: Duration,
    pub is_gone: bool,
    /// The share of the last minute for which its devices waited for it.
    pub host_share: f64,
}

impl Incident {
    /// As it is shown: nothing counts as ongoing in a job that does not report.
    pub fn as_of(&self, state: JobState) -> Self {
        Self { is_ongoing: self.is_ongoing && state != JobState::Gone, ..self.clone() }
    }
}

impl Ledger {
    pub fn state(&self, now: RefInstant) -> JobState {
        match self.members.live(now).next() {
            None if self.live_reporter(now).is_none() => JobState::Gone,
            _ if self.log.incidents.iter().any(|one| one.is_ongoing && one.is_failure()) => JobState::Stalled,
            _ => JobState::Running,
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.log.attempts.last().map(|attempt| attempt.phase)
    }

    /// The step that began last, and the time that one takes.
    pub fn pace(&self, now: RefInstant) -> Option<(i64, Duration)> {
        let mut readings = self.members.live_ranks(now).map(|(_, member)| &member.report.reading);
        let reported = || self.live_reporter(now).and_then(|it| Some((it.step, it.pace.step_time()?)));
        readings.find_map(|reading| reading.step.zip(reading.pace)).or_else(reported)
    }

    /// The pace, if the job is keeping it at this moment.
    pub fn current_pace(&self, now: RefInstant) -> Option<Duration> {
        let reading = &self.members.lead(now)?.report.reading;
        reading
            .pace
            .filter(|pace| reading.idle < pace.saturating_mul(tuning::STALL_STEPS).max(tuning::MIN_PAUSE))
    }

    /// Where the job's wall time went, over all its attempts.
    pub fn goodput(&self) -> Seconds {
        let mut seconds = self.log.earlier_seconds.clone();
        self.log.attempts.iter().for_each(|attempt| seconds.add_all(&attempt.seconds));
        seconds
    }

    /// Oldest first. One may be ongoing only for want of reports: see [`Incident::as_of`].
    pub fn incidents(&self) -> &[Incident] {
        &self.log.incidents
    }

    pub fn attempts(&self) -> &[Attempt] {
        &self.log.attempts
    }

    /// How many ranks the job has. Zero until one has said.
    pub fn size(&self) -> u32 {
        self.members.size
    }

    pub fn findings(&self, now: RefInstant, stall_after: Duration) -> Vec<Finding> {
        findings::of(&self.members, now, stall_after)
    }

    pub fn ranks(&self, now: RefInstant) -> Vec<RankStatus> {
        let rank = |member: &Member| {
            let reading = &member.report.reading;
            Some(RankStatus {
                rank: member.report.stage.rank()?,
                host: member.host.clone(),
                step: reading.step,
                step_time: reading.pace,
                idle: reading.idle,
                is_gone: !self.members.is_live(now, member),
                host_share: reading.recent.share,
            })
        };
        let mut ranks = Vec::from_iter(self.members.all().filter_map(rank));
        ranks.sort_by_key(|rank| rank.rank);
        ranks.dedup_by_key(|rank| rank.rank);
        ranks
    }

    pub fn status(&self, now: RefInstant, since: RefInstant, stall_after: Duration) -> JobStatus {
        let state = self.state(now);
        let incidents =
            self.log.incidents.iter().filter(|incident| incident.time + incident.duration >= since);

        JobStatus {
            state,
            phase: self.phase(),
            ranks: self.ranks(now),
            history: self.log.history.since(since),
            incidents: incidents.map(|incident| incident.as_of(state)).collect(),
            attempts: self.log.attempts.clone(),
            goodput: self.goodput(),
            findings: self.findings(now, stall_after),
        }
    }

    /// One CSV row for each rank, with running totals since its process began, so a lost or repeated row does no harm.
    pub fn rows(&self) -> Option<String> {
        let attempt = self.log.attempts.last().filter(|_| !self.members.ranks.is_empty())?.number;
        let own =
            |seconds: &Seconds| Vec::from_iter(seconds.iter().filter(|(cause, _)| *cause < Cause::Restart));
        let causes = String::from_iter(own(&Seconds::default()).iter().map(|(cause, _)| format!(",{cause}")));
        let mut rows = format!("format,time,attempt,rank,name,step,steps,step_time_ms{causes}\n");
        for (rank, Member { host, heard, report, .. }) in &self.members.ranks {
            let (reading, time) = (&report.reading, heard.rfc3339());
            let step = reading.step.map(|step| step.to_string()).unwrap_or_default();
            let pace =
                reading.pace.map(|pace| format!("{:.3}", pace.as_secs_f64() * 1e3)).unwrap_or_default();
            // A host's name has passed `check_name`, so it needs no quotes.
            write!(rows, "{ROWS_FORMAT},{time},{attempt},{rank},{host},{step},{},{pace}", reading.steps)
                .ok()?;
            let hang = Seconds::from_iter([(Cause::Stalled, reading.idle_seconds.total())]);
            let idle = if self.log.account.is_hung { &hang } else { &reading.idle_seconds };
            for (cause, seconds) in own(&reading.seconds) {
                write!(rows, ",{:.3}", seconds + idle.of(cause)).ok()?;
            }
            rows.push('\n');
        }
        Some(rows)
    }
}
