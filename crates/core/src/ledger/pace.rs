//! The time that a step takes, from the moments at which steps were seen to start on the devices.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tuning::{HABIT_LAPS, LAP, LAP_TOLERANCE, PACE_LAPS};

/// Some steps in a row, and the time that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lap {
    pub steps: u64,
    pub time: Duration,
    /// A profiler was recording, which slows the job.
    pub is_traced: bool,
}

impl Lap {
    pub fn step_time(&self) -> Duration {
        self.time.div_f64(self.steps.max(1) as f64)
    }

    fn extend(&mut self, more: Self) {
        self.steps = self.steps.saturating_add(more.steps);
        self.time = self.time.saturating_add(more.time);
        self.is_traced |= more.is_traced;
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    laps: VecDeque<Lap>,
    /// The lap under way: all of it, and its steps that held nothing else.
    whole: Lap,
    plain: Lap,
    /// Laps in a row without a plain step.
    mixed_laps: usize,
}

impl Pace {
    /// Gives the lap that these steps complete. They are not plain if they held a compilation, a checkpoint or an
    /// evaluation, and then count only in a job all of whose steps do.
    pub fn add(&mut self, steps: Lap, are_plain: bool) -> Option<Lap> {
        self.whole.extend(steps);
        if are_plain {
            self.plain.extend(steps);
        }
        if self.whole.time < LAP {
            return None;
        }
        let (whole, plain) = (std::mem::take(&mut self.whole), std::mem::take(&mut self.plain));
        self.mixed_laps = if plain.steps > 0 { 0 } else { self.mixed_laps + 1 };
        let lap = match self.mixed_laps {
            0 => plain,
            HABIT_LAPS.. => whole,
            _ => return None,
        };
        self.laps.push_back(lap);
        self.laps.drain(..self.laps.len().saturating_sub(PACE_LAPS));
        Some(lap)
    }

    /// The mean over the laps near the median. Where one lap ended late the next began late, so the errors cancel.
    pub fn step_time(&self) -> Option<Duration> {
        let median = median_step_time(self.laps.iter().copied())?;
        let is_usual = |lap: &&Lap| {
            let time = lap.step_time();
            time.min(median).mul_f64(LAP_TOLERANCE) >= time.max(median)
        };
        let mut sum = Lap::default();
        self.laps.iter().filter(is_usual).for_each(|lap| sum.extend(*lap));
        Some(sum.step_time())
    }

    pub fn is_settled(&self) -> bool {
        self.laps.len() >= HABIT_LAPS
    }
}

/// Always the time of one of them, and the quicker of two: a lap can hold a pause, but cannot skip work.
pub(super) fn median_step_time(laps: impl Iterator<Item = Lap>) -> Option<Duration> {
    let mut times = Vec::from_iter(laps.map(|lap| lap.step_time()));
    let middle = times.len().checked_sub(1)? / 2;
    Some(*times.select_nth_unstable(middle).1)
}
