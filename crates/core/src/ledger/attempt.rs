//! One start of a job's processes, and where its time went.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cause::{Cause, Seconds};
use super::members::Members;
use crate::RefInstant;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Training,
    Finished,
    Failed,
    /// Every rank was told to end, as at a preemption.
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// From 1.
    pub number: u32,
    pub began: RefInstant,
    pub ended: Option<RefInstant>,
    pub phase: Phase,
    pub last_step: Option<i64>,
    /// They add up to its duration plus the restart before it.
    pub seconds: Seconds,
}

/// What the current attempt's seconds are worked out from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Account {
    /// For each cause, the most that any rank has lost to it: the job waits for that rank.
    lost: Seconds,
    /// Waits that no rank's own work explains.
    pub stalled: Duration,
    pub restart: Duration,
    /// The furthest that earlier attempts came.
    pub furthest_step: Option<i64>,
    redone: f64,
    /// The attempt hangs, or did when it ended.
    #[serde(skip)]
    pub is_hung: bool,
}

impl Account {
    /// For the attempt that follows `last`.
    pub fn after(&self, last: &Attempt, began: RefInstant) -> Self {
        // A job that has finished is not waiting to be restarted, and whatever it does next is new.
        let Some(ended) = last.ended.filter(|_| last.phase != Phase::Finished) else {
            return Self::default();
        };
        Self {
            restart: began.since(ended),
            furthest_step: self.furthest_step.max(last.last_step),
            ..Self::default()
        }
    }

    /// `hang` is how long the attempt has been hanging. That time is nobody's work, whatever the ranks were in.
    pub fn update(
        &mut self,
        attempt: &mut Attempt,
        members: &Members,
        until: RefInstant,
        hang: Option<Duration>,
    ) {
        self.is_hung = hang.is_some();
        // After a restart of the coordinator, ranks that have not reported again still count.
        if members.ranks.len() >= members.size as usize {
            self.lost = Seconds::default();
        }
        let mut until_training = 0.0_f64;
        for member in members.ranks.values() {
            let reading = &member.report.reading;
            let own = |cause| {
                reading.seconds.of(cause) + if hang.is_some() { 0.0 } else { reading.idle_seconds.of(cause) }
            };
            for (cause, _) in reading.seconds.iter().filter(|(cause, _)| *cause > Cause::Startup) {
                self.lost.raise(cause, own(cause));
            }
            let late = member.began.since(attempt.began).as_secs_f64();
            until_training = until_training.max(late + own(Cause::Startup) + own(Cause::Compilation));
            if let (Some(first), Some(step), Some(pace)) = (reading.first_step, reading.step, reading.pace) {
                let repeated =
                    self.furthest_step.map_or(0, |furthest| step.min(furthest).saturating_sub(first));
                self.redone = self.redone.max(repeated as f64 * pace.as_secs_f64());
            }
        }
        // A rank that compiles quickly waits for the others, which is not more start-up.
        self.lost.raise(Cause::Startup, until_training - self.lost.of(Cause::Compilation));

        let mut seconds = Seconds::from_iter([(Cause::Training, until.since(attempt.began).as_secs_f64())]);
        seconds.shift(
            Cause::Training,
            Cause::Stalled,
            (self.stalled + hang.unwrap_or_default()).as_secs_f64(),
        );
        self.lost.iter().for_each(|(cause, lost)| seconds.shift(Cause::Training, cause, lost));
        seconds.shift(Cause::Training, Cause::Redone, self.redone);
        if attempt.phase == Phase::Starting {
            seconds.shift(Cause::Training, Cause::Startup, f64::MAX);
        }
        seconds.add(Cause::Restart, self.restart.as_secs_f64());
        attempt.seconds = seconds;
    }
}
