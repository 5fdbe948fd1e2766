//! Watches a job that runs under `sliceprof run`: its ranks' steps, their history, and incidents.
//!
//! Silence on the link proves nothing, since the network or an agent may have failed. A stall begins only when every
//! rank that is heard says that it has been idle, and then the stacks decide whether it is a hang.

mod history;
mod incident;
mod pauses;
mod step_times;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::history::Sample;
pub use self::incident::{Diagnosis, Incident, IncidentKind, JobLog};
pub use self::pauses::Pause;
use self::pauses::Pauses;
pub use self::step_times::StepTimes;
use crate::RefInstant;
use crate::link::Declared;
use crate::time::human;

/// A stall lasts at least this many steps.
const STALL_STEPS: u32 = 10;
const MAX_WAIT_WITHOUT_A_RANK: Duration = Duration::from_secs(60);
/// JAX has aborted the survivors of a lost rank by then. Any that still step do without it.
const MAX_SURVIVAL: Duration = Duration::from_secs(180);
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);
const MIN_SILENCE: Duration = Duration::from_secs(5);
const MAX_REPORT_DELAY: Duration = Duration::from_secs(60);

/// How often each rank reports, busy or idle. However large the job, the coordinator gets 1,000 reports a second.
pub fn report_interval(job_size: u32) -> Duration {
    Duration::from_millis(job_size.into()).max(MIN_REPORT_INTERVAL)
}

/// One rank's report.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// The step that began last.
    pub step: Option<i64>,
    /// Unset until a few steps have been timed, so that the first compilation is no stall.
    pub step_time: Option<Duration>,
    /// The longest that the loop is idle as part of its rhythm, such as to fetch the loss every hundredth step.
    pub usual_idle: Duration,
    /// Since the process last began a step or dispatched a program.
    pub idle: Duration,
    pub life: Life,
    /// Those that have ended since its last report.
    pub pauses: Vec<Pause>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Running,
    /// Its program has come to its end without an error, and it is shutting down.
    Exiting,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobState {
    Running,
    Stalled,
    /// No rank reports.
    Gone,
}

/// What `sliceprof status` shows.
#[derive(Clone, Debug, PartialEq)]
pub struct JobStatus {
    pub state: JobState,
    pub ranks: Vec<RankStatus>,
    pub history: Vec<Sample>,
    pub incidents: Vec<Incident>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RankStatus {
    pub rank: u32,
    pub host: String,
    pub step: Option<i64>,
    pub step_time: Option<Duration>,
    pub idle: Duration,
    pub is_gone: bool,
}

#[derive(Default)]
pub struct JobMonitor {
    log: JobLog,
    size: u32,
    ranks: BTreeMap<u32, Rank>,
    pauses: Pauses,
    /// When the stall began that stacks are being taken of.
    examining: Option<RefInstant>,
    /// A stall that was no hang is examined again once it has lasted this long.
    examine_after: Duration,
    /// The stacks have shown that the job does without the ranks that had ended by then.
    ends_excused: Option<RefInstant>,
    news: Vec<Incident>,
}

struct Rank {
    agent: String,
    host: String,
    heard: RefInstant,
    progress: Progress,
}

impl JobMonitor {
    pub fn restore(log: JobLog) -> Self {
        Self { log, ..Self::default() }
    }

    /// What outlasts a restart.
    pub fn log(&self) -> &JobLog {
        &self.log
    }

    pub fn report(&mut self, now: RefInstant, agent: &str, target: &Declared, mut progress: Progress) {
        let (rank, size, host) = (target.rank, target.size, target.name.as_deref().unwrap_or(agent));
        // The rank's next process may have reported already.
        if progress.life == Life::Ended && self.ranks.get(&rank).is_some_and(|known| known.agent != agent) {
            return;
        }
        if std::mem::replace(&mut self.size, size) > size {
            self.ranks.split_off(&size);
        }
        std::mem::take(&mut progress.pauses).into_iter().for_each(|pause| self.pauses.add(now, rank, pause));
        self.ranks.insert(rank, Rank { agent: agent.into(), host: host.into(), heard: now, progress });
        self.log.last_heard = now;
    }

    /// Call a few times a second. Says why, if the job's stacks are to be taken now; answer with [`Self::examined`].
    pub fn tick(&mut self, now: RefInstant, stall_after: Duration) -> Option<String> {
        let (step, step_time) = self.pace(now).unzip();
        if let Some((step, step_time)) = step.zip(step_time) {
            self.log.history.add(Sample { time: now, step, step_time });
        }
        let heard = self.live(now).count();
        for (began, duration, diagnosis) in self.pauses.take_settled(now, report_interval(self.size), heard) {
            if !self.log.has_stall_during(began, duration) {
                self.record(Incident { duration, ..Incident::new(IncidentKind::Pause, began) }, diagnosis);
            }
        }

        // The survivors of a lost rank may go on dispatching programs that fail, which is no progress.
        let loss = self.first_loss(now).filter(|(_, since)| Some(*since) > self.idle(now));
        let idle = self.idle(now)?.max(loss.map_or(Duration::ZERO, |(_, since)| since));
        if let Some(stall) = self.log.ongoing_stall() {
            if has_resumed(now, stall.time, idle) {
                (stall.is_ongoing, self.examine_after) = (false, Duration::ZERO);
                return None;
            }
            stall.duration = now.since(stall.time);
            if stall.kind == IncidentKind::Hang {
                return None;
            }
        }
        let threshold = self.stall_threshold(now, stall_after)?.max(self.examine_after);
        if idle < threshold || self.examining.is_some() {
            return None;
        }
        self.examining = Some(now - idle);
        let time = human(Duration::from_secs(idle.as_secs().max(1)));
        Some(match loss {
            Some((rank, _)) => format!("rank {rank} ended {time} ago"),
            None => format!("no rank has stepped for {time}"),
        })
    }

    /// The stacks that [`Self::tick`] asked for say this.
    pub fn examined(&mut self, now: RefInstant, capture_id: Option<String>, diagnosis: Diagnosis) {
        let Some(began) = self.examining.take() else { return };
        if !diagnosis.is_hang && self.idle(now).is_none_or(|idle| has_resumed(now, began, idle)) {
            self.ends_excused = Some(now);
            return;
        }
        let kind = if diagnosis.is_hang { IncidentKind::Hang } else { IncidentKind::Pause };
        self.examine_after = now.since(began) * 2;
        let stall = Incident {
            duration: now.since(began),
            capture_id,
            is_ongoing: true,
            ..Incident::new(kind, began)
        };
        // One stall is one incident, however often it is examined.
        let earlier = self.log.take_ongoing_stall();
        let is_news = earlier.as_ref().is_none_or(|earlier| earlier.kind != kind);
        self.record(Incident { time: earlier.map_or(began, |earlier| earlier.time), ..stall }, diagnosis);
        self.news.truncate(self.news.len() - usize::from(!is_news));
    }

    /// The slow-step trigger has fired. Its capture's finding follows in [`Self::diagnosed`].
    pub fn slowdown_began(&mut self, now: RefInstant, capture_id: Option<String>, why: String) {
        let slowdown = Incident { capture_id, ..Incident::new(IncidentKind::Slowdown, now) };
        self.log.last_heard = now;
        self.record(slowdown, Diagnosis { cause: why, ..Diagnosis::default() });
    }

    pub fn slowdown_continues(&mut self, now: RefInstant) {
        let is_slowdown = |incident: &&mut Incident| incident.kind == IncidentKind::Slowdown;
        if let Some(slowdown) = self.log.incidents.iter_mut().rfind(is_slowdown) {
            slowdown.duration = now.since(slowdown.time);
        }
    }

    pub fn diagnosed(&mut self, capture_id: &str, diagnosis: Diagnosis) {
        let hosts = self.hosts(&diagnosis.ranks);
        let is_it = |incident: &&mut Incident| incident.capture_id.as_deref() == Some(capture_id);
        if let Some(incident) = self.log.incidents.iter_mut().rfind(is_it) {
            (incident.ranks, incident.hosts, incident.cause) = (diagnosis.ranks, hosts, diagnosis.cause);
        }
    }

    /// The incidents that have begun, or become hangs, since the last call.
    pub fn take_news(&mut self) -> Vec<Incident> {
        std::mem::take(&mut self.news)
    }

    pub fn state(&self, now: RefInstant) -> JobState {
        let is_hang = |incident: &Incident| incident.is_ongoing && incident.kind == IncidentKind::Hang;
        match self.live(now).next() {
            None => JobState::Gone,
            Some(_) if self.log.incidents.iter().any(is_hang) => JobState::Stalled,
            Some(_) => JobState::Running,
        }
    }

    /// The step and step time of the lowest rank that has them.
    pub fn pace(&self, now: RefInstant) -> Option<(i64, Duration)> {
        self.live(now).find_map(|rank| rank.progress.step.zip(rank.progress.step_time))
    }

    pub fn status(&self, now: RefInstant, since: RefInstant) -> JobStatus {
        let state = self.state(now);
        let rank = |(number, rank): (&u32, &Rank)| RankStatus {
            rank: *number,
            host: rank.host.clone(),
            step: rank.progress.step,
            step_time: rank.progress.step_time,
            idle: rank.progress.idle,
            is_gone: !self.is_live(now, rank),
        };
        let incidents =
            self.log.incidents.iter().filter(|incident| incident.time + incident.duration >= since);
        let as_it_is = |incident: &Incident| Incident {
            is_ongoing: incident.is_ongoing && state != JobState::Gone,
            ..incident.clone()
        };
        JobStatus {
            state,
            ranks: self.ranks.iter().map(rank).collect(),
            history: self.log.history.since(since),
            incidents: incidents.map(as_it_is).collect(),
        }
    }

    fn record(&mut self, incident: Incident, Diagnosis { ranks, cause, .. }: Diagnosis) {
        let incident = Incident { hosts: self.hosts(&ranks), ranks, cause, ..incident };
        self.news.push(incident.clone());
        self.log.add(incident);
    }

    fn hosts(&self, ranks: &[u32]) -> Vec<String> {
        ranks.iter().filter_map(|rank| Some(self.ranks.get(rank)?.host.clone())).collect()
    }

    /// `None` while no rank is in its loop, or with stalls turned off.
    fn stall_threshold(&self, now: RefInstant, stall_after: Duration) -> Option<Duration> {
        let running =
            self.live(now).map(|rank| &rank.progress).filter(|progress| progress.life == Life::Running);
        // JAX aborts the survivors of a rank that has ended within about 90 s, whatever the loop's rhythm.
        let is_whole = self.ranks.values().all(|rank| rank.progress.life != Life::Ended);
        let own = |progress: &Progress| {
            let usual =
                progress.step_time?.saturating_mul(STALL_STEPS).max(progress.usual_idle.saturating_mul(2));
            Some(if is_whole { usual } else { usual.min(MAX_WAIT_WITHOUT_A_RANK) })
        };
        Some(running.filter_map(own).max().filter(|_| !stall_after.is_zero())?.max(stall_after))
    }

    /// Since any rank that is heard last stepped or dispatched.
    fn idle(&self, now: RefInstant) -> Option<Duration> {
        self.live(now).map(|rank| rank.progress.idle).min()
    }

    /// The first of the ranks that have lately ended, and how long ago.
    fn first_loss(&self, now: RefInstant) -> Option<(u32, Duration)> {
        let is_lost = |rank: &Rank| rank.progress.life == Life::Ended && Some(rank.heard) > self.ends_excused;
        let lost = self.ranks.iter().filter(|(_, rank)| is_lost(rank));
        let ages = lost.map(|(number, rank)| (*number, now.since(rank.heard)));
        ages.filter(|(_, age)| *age < MAX_SURVIVAL).max_by_key(|(_, age)| *age)
    }

    fn live(&self, now: RefInstant) -> impl Iterator<Item = &Rank> {
        self.ranks.values().filter(move |rank| self.is_live(now, rank))
    }

    fn is_live(&self, now: RefInstant, rank: &Rank) -> bool {
        rank.progress.life != Life::Ended
            && now.since(rank.heard) <= MIN_SILENCE.max(report_interval(self.size) * 3)
    }
}

/// The wide margin keeps a report that was slow to arrive from ending a stall. Were it unbounded, a stall that ended
/// unseen would pass its culprit on to the next.
fn has_resumed(now: RefInstant, began: RefInstant, idle: Duration) -> bool {
    let age = now.since(began);
    idle < age - MAX_REPORT_DELAY.min(age / 2)
}
