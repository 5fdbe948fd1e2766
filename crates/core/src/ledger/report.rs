//! What an agent tells the ledger of one process.
//!
//! Its sums run from the process's start, so a report that is lost or repeated changes nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cause::{Cause, MAX_SECONDS, Seconds};
use super::memory::Leak;
use super::pace::Lap;
use super::trigger::SlowStepRule;
use super::tuning::{REPORT_INTERVAL, STALL_STEPS, START_UP_FACTOR};

pub(super) const MAX_LAPS: usize = 64;
pub(super) const MAX_PAUSES: usize = 16;
const MAX_TEXT_BYTES: usize = 300;

/// How often each rank reports, busy or idle.
pub fn report_interval(job_size: u32) -> Duration {
    Duration::from_millis(job_size.into()).max(REPORT_INTERVAL)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Tells this process from any other that has had its rank.
    pub process: u64,
    /// Since it started.
    pub age: Duration,
    pub stage: Stage,
    pub reading: Reading,
    /// The laps and pauses that have ended since its last report.
    pub laps: Vec<Lap>,
    pub pauses: Vec<Pause>,
    pub end: Option<End>,
    /// As the framework names its devices, such as "tpu". Empty if that is not known.
    pub platform: String,
    pub slow_steps: Option<SlowStepRule>,
    /// It is to be ended once its job has hung for so long.
    pub abort_after: Option<Duration>,
}

/// How far a process has come with joining its job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The command of `sliceprof run`, none of whose processes has come further.
    #[default]
    Command,
    /// It has called the rendezvous. Its devices may yet give it another rank.
    Joining {
        rank: u32,
        size: u32,
        /// The call that it waits in, if it still does.
        waits_in: Option<String>,
    },
    Rank {
        rank: u32,
        size: u32,
    },
}

impl Stage {
    pub fn rank(&self) -> Option<u32> {
        self.place().map(|(rank, _)| rank)
    }

    pub fn size(&self) -> Option<u32> {
        self.place().map(|(_, size)| size)
    }

    fn place(&self) -> Option<(u32, u32)> {
        match *self {
            Self::Command => None,
            Self::Joining { rank, size, .. } | Self::Rank { rank, size } => Some((rank, size)),
        }
    }
}

/// A [`Meter`](super::Meter) as it stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// Changes when other markers, or another program, become the steps.
    pub source: u64,
    /// The step that began last.
    pub step: Option<i64>,
    /// The job's own number for its first step, if it numbers them.
    pub first_step: Option<i64>,
    /// How many steps its devices have ended.
    pub steps: u64,
    pub pace: Option<Duration>,
    /// Steps that are queued before the next whose end can be seen.
    pub unseen_steps: u32,
    /// Since it last dispatched a program, or one ended.
    pub idle: Duration,
    /// Its time by cause: before `idle` began, and during it.
    pub seconds: Seconds,
    pub idle_seconds: Seconds,
    /// Over the last minute without its pauses, and over the last few laps with them.
    pub recent: Load,
    pub latest: Load,
    /// Over the time for which it has been idle.
    pub idle_load: Load,
    pub leak: Option<Leak>,
}

impl Reading {
    /// The stall rule: a rank that is idle for this long has stalled. `None` if stalls are turned off.
    pub fn stall_limit(&self, stall_after: Duration) -> Option<Duration> {
        let limit = match self.pace {
            Some(pace) => overdue(pace, self.unseen_steps).max(stall_after),
            None => stall_after.saturating_mul(START_UP_FACTOR),
        };
        (!stall_after.is_zero()).then_some(limit)
    }
}

/// When a step should have been seen to end.
pub(super) fn overdue(pace: Duration, unseen_steps: u32) -> Duration {
    pace.saturating_mul(unseen_steps.saturating_add(STALL_STEPS))
}

/// For how much of a span a rank's devices waited for its host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    pub span: Duration,
    pub share: f64,
    /// Where most of that passed.
    pub place: String,
}

/// A time in which a rank neither dispatched a program nor saw one end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// From its end to the report.
    pub age: Duration,
    pub duration: Duration,
    /// The function, file and line in which most of it passed.
    pub place: String,
    /// The rank only waited for its devices, and so perhaps for another rank.
    pub is_wait: bool,
    /// Too short to be an incident. It shows that a peer who paused a little longer was not alone.
    pub is_slight: bool,
}

/// How a process, or its program, ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub kind: EndKind,
    /// As in "raised KeyError in main (train.py:9)" or "was killed by SIGKILL".
    pub what: String,
    /// From the end to the report.
    pub age: Duration,
    /// The hook reported this end. Otherwise it was inferred from an exit status or a signal.
    pub is_own_word: bool,
}

impl End {
    pub fn is_orderly(&self) -> bool {
        matches!(self.kind, EndKind::Finished | EndKind::Preempted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndKind {
    Finished,
    /// It was told to end, and came to the end of its program.
    Preempted,
    /// It was told to end, and did so where it was.
    Stopped,
    /// From outside, with no reason given.
    Killed,
    /// By its own exception, exit status, fault or use of memory.
    Failed,
    /// Its framework raised or aborted, as it also does when a peer is lost.
    Aborted,
    /// It gave up waiting for a peer.
    TimedOut,
}

impl Report {
    /// Cuts every list, text and number to size, whatever the agent has sent.
    pub(super) fn bounded(mut self) -> Self {
        let clip = |text: &mut String| text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        let cap = |time: &mut Duration| *time = Duration::from_secs_f64(MAX_SECONDS).min(*time);
        let reading = &mut self.reading;
        self.laps.truncate(MAX_LAPS);
        self.pauses.truncate(MAX_PAUSES);
        self.slow_steps = self.slow_steps.and_then(|rule| rule.checked().ok());
        clip(&mut self.platform);
        [&mut self.age, &mut reading.idle].into_iter().chain(&mut reading.pace).for_each(cap);
        self.laps.iter_mut().for_each(|lap| cap(&mut lap.time));
        for pause in &mut self.pauses {
            clip(&mut pause.place);
            cap(&mut pause.duration);
        }
        for load in [&mut reading.recent, &mut reading.latest, &mut reading.idle_load] {
            clip(&mut load.place);
            load.share = load.share.clamp(0.0, 1.0);
        }
        for seconds in [&mut reading.seconds, &mut reading.idle_seconds] {
            *seconds = seconds.iter().filter(|(cause, sum)| *sum > 0.0 && *cause < Cause::Restart).collect();
        }
        self.end.iter_mut().for_each(|end| clip(&mut end.what));
        if let Stage::Joining { waits_in: Some(call), .. } = &mut self.stage {
            clip(call);
        }
        self
    }
}
