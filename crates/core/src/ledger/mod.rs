//! Accounts for every second of a job that runs under `sliceprof run`.
//!
//! A hook [looks](Look) at its process 25 times a second. In the agent a [`Meter`] adds the looks up, and in the
//! coordinator a [`Ledger`] takes every process's [`Report`]. It has one pace, one stall rule and one slowdown rule,
//! whose numbers are in `tuning`. Everything that speaks of a job's steps reads it.

mod attempt;
mod cause;
mod findings;
mod history;
mod incident;
mod json;
mod life;
mod log;
mod members;
mod memory;
mod meter;
mod overdue;
mod pace;
mod pauses;
mod report;
mod slowdown;
mod stall;
mod status;
#[cfg(test)]
mod tests;
mod tracking;
mod trigger;
mod tuning;

use std::time::Duration;

pub use self::attempt::{Attempt, Phase};
pub use self::cause::{Cause, Seconds};
pub use self::findings::{Finding, FindingKind};
pub use self::history::Sample;
pub use self::incident::{Diagnosis, Incident, IncidentKind, list_ranks};
pub use self::log::JobLog;
use self::members::{Member, Members};
pub use self::memory::{Memory, MemoryKind};
pub use self::meter::{Look, Meter};
use self::pauses::Pauses;
pub use self::report::{End, EndKind, Reading, Report, Stage, report_interval};
pub use self::status::{JobState, JobStatus, RankStatus};
use self::tracking::{Reporter, Slowdowns, Stall};
pub use self::trigger::{BUDGET_PERIOD, SlowStepRule, Slowdown, unasked_tracer};
use crate::RefInstant;

/// What others may want to be told.
#[derive(Clone, Debug, PartialEq)]
pub enum News {
    /// Also when a pause turns out to be a hang. An incident keeps its `time` for life.
    Began(Incident),
    /// An ongoing incident has ended. It has the kind that it had while it lasted.
    Ended(Incident),
    AttemptEnded(Attempt),
}

/// What follows from a report.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    /// The job's step, if the report is from the lowest live rank.
    pub step: Option<i64>,
    pub slowdown: Option<Slowdown>,
}

#[derive(Default)]
pub struct Ledger {
    log: JobLog,
    members: Members,
    reporter: Option<Reporter>,
    stall: Stall,
    slowdowns: Slowdowns,
    pauses: Pauses,
    news: Vec<News>,
    is_urgent: bool,
}

impl Ledger {
    pub fn restore(log: JobLog) -> Self {
        Self { log, ..Self::default() }
    }

    /// What outlasts a restart.
    pub fn log(&self) -> &JobLog {
        &self.log
    }

    pub fn report(&mut self, now: RefInstant, agent: &str, host: &str, report: Report) -> Reported {
        let mut report = report.bounded();
        let (laps, pauses) = (std::mem::take(&mut report.laps), std::mem::take(&mut report.pauses));
        let (process, rank, source) = (report.process, report.stage.rank(), report.reading.source);
        let (step, rule) = (report.reading.step, report.slow_steps);
        let member = Member {
            agent: agent.into(),
            host: host.into(),
            began: now - report.age,
            arrived: now,
            heard: now,
            report,
        };
        if !self.admit(now, &member) {
            return Reported::default();
        }
        self.members.insert(member);
        self.log.last_heard = now;
        for (rank, pause) in pauses.into_iter().filter_map(|pause| Some((rank?, pause))) {
            self.pauses.add(now, rank, pause);
        }
        if self.has_ended() || self.members.lead(now).is_none_or(|lead| lead.report.process != process) {
            return Reported::default();
        }
        // A job that reports its steps itself has the last word on their numbers, and on the rule.
        let (step, rule) =
            self.reporter.as_ref().map_or((step, rule), |reporter| (None, reporter.rule.or(rule)));
        let slowdown = rule.filter(|_| source > 0).and_then(|rule| self.judge_laps(now, source, &laps, rule));
        Reported { step, slowdown }
    }

    /// Call a few times a second. Gives a reason if the job's stacks are to be taken now; pass them to [`Self::examined`].
    pub fn tick(&mut self, now: RefInstant, stall_after: Duration) -> Option<String> {
        self.follow_attempt(now);
        self.record_pauses(now);
        if self.has_ended() {
            return None;
        }
        if let Some((step, step_time)) = self.pace(now) {
            self.log.history.add(Sample { time: now, step, step_time });
        }
        self.follow_slowdown(now);
        self.follow_stall(now, stall_after)
    }

    /// The agent's processes have turned out to be of another job, which had the same name until its rendezvous.
    pub fn disown(&mut self, agent: &str) {
        self.members.forget_unranked(agent);
    }

    pub fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    /// Whether the log has changed in a way that should be saved at once. Ask before [`Self::take_news`].
    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent) || !self.news.is_empty()
    }

    /// Whether any process can give its stacks.
    pub fn has_live_ranks(&self, now: RefInstant) -> bool {
        self.members.lead(now).is_some()
    }

    /// Whether the job's last attempt has ended.
    pub fn has_ended(&self) -> bool {
        self.log.attempts.last().is_some_and(|attempt| attempt.ended.is_some())
    }

    fn live_reporter(&self, now: RefInstant) -> Option<&Reporter> {
        self.reporter.as_ref().filter(|reporter| {
            let steps = reporter.pace.step_time().unwrap_or_default().saturating_mul(tuning::STALL_STEPS);
            self.members.ranks.is_empty() && now.since(reporter.heard) <= tuning::SILENCE.max(steps)
        })
    }

    fn record_pauses(&mut self, now: RefInstant) {
        let (interval, heard) = (report_interval(self.members.size), self.members.ranks.len());
        for settled in self.pauses.take_settled(now, interval, heard) {
            if settled.is_wait {
                self.log.account.stalled += settled.duration;
            }
            if !self.log.has_incident_during(settled.began, settled.duration) {
                let pause = Incident {
                    duration: settled.duration,
                    ..Incident::new(IncidentKind::Pause, settled.began)
                };
                self.record(pause, settled.diagnosis);
            }
        }
    }

    fn record(&mut self, incident: Incident, Diagnosis { ranks, cause, .. }: Diagnosis) {
        let incident = Incident { hosts: self.members.hosts(&ranks), ranks, cause, ..incident };
        self.news.push(News::Began(incident.clone()));
        self.log.add(incident);
    }
}
