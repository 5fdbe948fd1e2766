//! Turns the ledger's news into lines in the job's log: rank 0's, and those of the ranks at fault.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_agent::{Agent, say};
use sliceprof_coordinator::JobCoordinator;
use sliceprof_core::RefInstant;
use sliceprof_core::capture::{Phase, Record};
use sliceprof_core::ledger::{Attempt, FindingKind, Incident, IncidentKind, JobStatus, News};
use sliceprof_core::spec::JobRef;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::gate::Outbox;
use crate::wire::{Audience, Bulletin};
use crate::{POLL, words};

/// A finding is told once it has been seen twice in a row, this far apart.
const LOOK_FOR_FINDINGS: Duration = Duration::from_secs(15);

pub struct Narrator {
    voice: Arc<Voice>,
    agent: Arc<Agent>,
    news: Mutex<Option<broadcast::Receiver<(JobRef, News)>>>,
    /// Attempts up to this number were over before this agent led the job.
    inherited: u32,
    /// The numbers of the last attempt that was summed up, and of the last whose end was told.
    summed_up: Mutex<u32>,
    ended: Mutex<u32>,
}

struct Voice {
    coordinator: Arc<JobCoordinator>,
    outbox: Arc<Outbox>,
}

impl Narrator {
    pub fn new(coordinator: Arc<JobCoordinator>, agent: Arc<Agent>, outbox: Arc<Outbox>) -> Self {
        let news = Mutex::new(Some(coordinator.engine.news()));
        let inherited = current(&coordinator);
        let (summed_up, ended) = (Mutex::new(inherited), Mutex::default());
        Self { voice: Arc::new(Voice { coordinator, outbox }), agent, news, inherited, summed_up, ended }
    }

    pub async fn run(&self) {
        tokio::join!(self.tell_news(), self.tell_findings());
    }

    async fn tell_news(&self) {
        let Some(mut news) = self.news.lock().take() else { return };
        let (mut follow_ups, mut told) = (JoinSet::new(), None::<RefInstant>);
        loop {
            while follow_ups.try_join_next().is_some() {}
            match news.recv().await.map(|(_, news)| news) {
                Ok(News::Began(incident)) if self.has_begun() && words::is_worth_saying(&incident) => {
                    told = Some(incident.time);
                    self.voice.began(&incident);
                    match incident.kind {
                        IncidentKind::Slowdown => {
                            drop(follow_ups.spawn(self.voice.clone().explain(incident)))
                        }
                        IncidentKind::Hang => {
                            drop(follow_ups.spawn(self.voice.clone().confirm_saved(incident)))
                        }
                        IncidentKind::Pause | IncidentKind::Crash => {}
                    }
                }
                Ok(News::Ended(incident)) if told == Some(incident.time) => self.voice.ended(&incident),
                Ok(News::AttemptEnded(attempt)) if attempt.number > self.inherited => {
                    self.sum_up_attempt(&attempt);
                    *self.ended.lock() = attempt.number;
                }
                Err(RecvError::Closed) => return,
                _ => {}
            }
        }
    }

    fn has_begun(&self) -> bool {
        current(&self.voice.coordinator) > self.inherited
    }

    /// Tells of slow hosts and leaks, which cause no incident if they were there from the start. That all hosts hold
    /// their devices up alike is not told, since it may be intended.
    async fn tell_findings(&self) {
        let (mut seen, mut told) = (HashSet::new(), HashSet::new());
        loop {
            sleep(LOOK_FOR_FINDINGS).await;
            let Some(JobStatus { findings, incidents, .. }) = self.voice.coordinator.status() else {
                continue;
            };
            let earlier = std::mem::take(&mut seen);
            for finding in findings {
                let subject = (finding.kind.to_string(), finding.ranks.first().copied());
                let is_told_as_incident =
                    || incidents.iter().any(|it| it.is_ongoing && it.kind != IncidentKind::Pause);
                let is_fault = match finding.kind {
                    FindingKind::SlowHost => !is_told_as_incident(),
                    kind => kind == FindingKind::MemoryGrowth,
                };
                if is_fault && earlier.contains(&subject) && told.insert(subject.clone()) {
                    self.voice.say(
                        Audience::Ranks(finding.ranks.clone()),
                        words::finding(&self.voice.job(), &finding),
                    );
                }
                seen.insert(subject);
            }
        }
    }

    pub fn has_told_the_end(&self) -> bool {
        let ended = *self.ended.lock();
        ended > 0 && current(&self.voice.coordinator) == ended
    }

    pub async fn told_the_end(&self) {
        while !self.has_told_the_end() {
            sleep(POLL / 2).await;
        }
    }

    /// For an attempt whose end cannot be waited for.
    pub fn sum_up(&self) {
        if let Some(attempt) = self.voice.coordinator.attempt() {
            self.sum_up_attempt(&attempt);
        }
    }

    fn sum_up_attempt(&self, attempt: &Attempt) {
        let is_latest = current(&self.voice.coordinator) == attempt.number;
        let mut summed_up = self.summed_up.lock();
        if attempt.number > *summed_up {
            *summed_up = attempt.number;
            // This host's processes are those of the next attempt once that has begun.
            let reports = if is_latest { self.agent.reports() } else { Vec::new() };
            words::summary(&self.voice.job(), attempt, &reports, self.agent.first_counted_step())
                .iter()
                .for_each(|line| say(line));
        }
    }
}

fn current(coordinator: &JobCoordinator) -> u32 {
    coordinator.attempt().map_or(0, |attempt| attempt.number)
}

impl Voice {
    fn job(&self) -> String {
        self.coordinator.job.to_string()
    }

    fn say(&self, ranks: Audience, lines: Vec<String>) {
        lines.iter().for_each(|line| say(line));
        let _ = self.outbox.bulletins.send(Bulletin::Say { ranks, lines });
    }

    fn began(&self, incident: &Incident) {
        let finding =
            incident.capture_id.as_ref().and_then(|id| self.coordinator.engine.record(id).ok()?.finding);
        // The others abort soon after rank 0, and its log may go with its pod.
        let is_for_everyone = incident.kind == IncidentKind::Crash && incident.ranks.contains(&0);
        let audience =
            if is_for_everyone { Audience::Everyone } else { Audience::Ranks(incident.ranks.clone()) };
        self.say(audience, words::began(&self.job(), incident, finding.as_deref()));
    }

    /// An incident also ends with its attempt, and that is no recovery.
    fn ended(&self, incident: &Incident) {
        let attempt = self.coordinator.attempt();
        if attempt.is_some_and(|attempt| attempt.ended.is_none() && attempt.began <= incident.time) {
            self.say(Audience::Ranks(incident.ranks.clone()), words::recovered(&self.job(), incident));
        }
    }

    async fn ended_capture(&self, id: &str) -> Option<Record> {
        let mut record = self.coordinator.engine.watch(id).ok()?;
        Some(record.wait_for(|record| record.phase == Phase::Done).await.ok()?.clone())
    }

    /// A hang is told before its stacks are stored.
    async fn confirm_saved(self: Arc<Self>, hang: Incident) -> Option<()> {
        let id = hang.capture_id?;
        let tally = Some(self.ended_capture(&id).await?.tally).filter(|tally| tally.captured > 0)?;
        self.say(Audience::Ranks(hang.ranks), words::stacks_saved(&self.job(), &id, tally));
        Some(())
    }

    /// A slowdown's capture begins after the news of it.
    async fn explain(self: Arc<Self>, slowdown: Incident) -> Option<()> {
        let now = || {
            let mut incidents = self.coordinator.status()?.incidents.into_iter();
            incidents.rfind(|it| it.kind == slowdown.kind && it.time == slowdown.time)
        };
        let id = loop {
            sleep(POLL * 20).await;
            match now()? {
                Incident { capture_id: Some(id), .. } => break id,
                Incident { is_ongoing, .. } => is_ongoing.then_some(())?,
            }
        };
        let finding = self.ended_capture(&id).await?.finding?;
        sleep(POLL).await;
        self.say(Audience::Ranks(now()?.ranks), words::explained(&self.job(), &id, &finding));
        Some(())
    }
}
