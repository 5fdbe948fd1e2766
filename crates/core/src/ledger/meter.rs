//! Adds up one process's life from its hook's looks. It runs in the agent, so the coordinator gets only sums.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cause::{Cause, Seconds};
use super::memory::{Leak, Memory, MemoryKind, MemoryTrend};
use super::pace::{Lap, Pace};
use super::report::{Load, MAX_LAPS, MAX_PAUSES, Pause, Reading, overdue};
use super::tuning::{ESTABLISHED_STEPS, FINDING_SPAN, HABIT_LAPS, MIN_PAUSE, MIN_WAIT};

const MAX_PLACES: usize = 64;

/// What the hook saw at one instant. It stands for the time since the look before. Times are on the hook's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Look {
    pub at_ns: u64,
    /// When the loop last dispatched a program, or one ended.
    pub active_ns: u64,
    pub cause: Cause,
    /// Its devices have nothing to do, and it is not waiting for another rank.
    pub is_own: bool,
    /// Where the thread that steps is, if the hook had reason to see.
    pub place: String,
    pub is_traced: bool,
    /// As in [`Reading`].
    pub source: u64,
    pub step: Option<i64>,
    pub first_step: Option<i64>,
    pub unseen_steps: u32,
    /// How many steps of this source have started on the devices, and when the last of them did.
    pub started: Option<(u64, u64)>,
    pub device_memory: Option<Memory>,
}

#[derive(Clone, Debug, Default)]
pub struct Meter {
    last: Option<Look>,
    /// Up to the start of `gap`.
    seconds: Seconds,
    gap: Gap,
    steps: u64,
    pace: Pace,
    started: Option<(u64, u64)>,
    /// Whether the step under way has held a compilation, a checkpoint or an evaluation.
    is_mixed: bool,
    /// Whether a profiler has recorded during it.
    is_traced: bool,
    /// The lap under way, and the latest ones.
    tally: Tally,
    tallies: VecDeque<Tally>,
    memory: BTreeMap<MemoryKind, MemoryTrend>,
    laps: VecDeque<Lap>,
    /// Each with the time of its end.
    pauses: VecDeque<(u64, Pause)>,
}

/// The time since the loop was last active.
#[derive(Clone, Debug, Default)]
struct Gap {
    seconds: Seconds,
    own: Places,
    waits: Places,
    unseen_steps: u32,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    span: Duration,
    own: Places,
    has_pause: bool,
}

#[derive(Clone, Debug, Default)]
struct Places {
    total: Duration,
    by_place: BTreeMap<String, Duration>,
}

impl Meter {
    /// The `age` that the process has reached counts as start-up.
    pub fn new(age: Duration) -> Self {
        Self { seconds: Seconds::from_iter([(Cause::Startup, age.as_secs_f64())]), ..Self::default() }
    }

    pub fn look(&mut self, look: Look, stall_after: Duration) {
        let last = self.last.as_ref().unwrap_or(&look);
        let span = Duration::from_nanos(look.at_ns.saturating_sub(last.at_ns));
        let (was_active_ns, has_new_source) = (last.active_ns, last.source != look.source);
        if look.active_ns != was_active_ns {
            let length = Duration::from_nanos(look.active_ns.saturating_sub(was_active_ns));
            self.close_gap(length, look.active_ns, stall_after);
        }
        if has_new_source {
            self.change_source();
        }
        self.is_traced |= look.is_traced;
        if let Some(started) = look.started {
            self.start_step(started);
        }
        self.account(&look, span);
        if let Some(memory) = look.device_memory {
            self.note_memory(MemoryKind::Device, Duration::from_nanos(look.at_ns), memory);
        }
        self.last = Some(look);
    }

    /// `at` may be on any steady clock. What start-up allocates is no leak.
    pub fn note_memory(&mut self, kind: MemoryKind, at: Duration, memory: Memory) {
        if self.pace.is_settled() {
            self.memory.entry(kind).or_default().add(at, memory);
        }
    }

    /// As of `silence` after the last look.
    pub fn reading(&self, silence: Duration) -> Reading {
        let Look { at_ns, active_ns, source, step, first_step, unseen_steps, .. } =
            self.last.clone().unwrap_or_default();
        let leaks = self.memory.iter().filter_map(|(kind, trend)| trend.leak(*kind));
        let span = Duration::from_nanos(at_ns.saturating_sub(active_ns));
        let idle = Tally { span, own: self.gap.own.clone(), has_pause: false };
        Reading {
            source,
            step,
            first_step,
            steps: self.steps,
            pace: self.pace.step_time(),
            unseen_steps,
            idle: span.saturating_add(silence),
            seconds: self.seconds.clone(),
            idle_seconds: self.gap.seconds.clone(),
            recent: load(self.tallies.iter().filter(|tally| !tally.has_pause)),
            latest: load(self.tallies.iter().rev().take(HABIT_LAPS)),
            idle_load: load([&idle].into_iter()),
            leak: leaks.min_by_key(|leak: &Leak| leak.time_left),
        }
    }

    pub fn take_laps(&mut self) -> Vec<Lap> {
        self.laps.drain(..).collect()
    }

    pub fn take_pauses(&mut self, silence: Duration) -> Vec<Pause> {
        let now_ns = self.last.as_ref().map_or(0, |look| look.at_ns);
        let aged = |(ended_ns, pause): (u64, Pause)| Pause {
            age: Duration::from_nanos(now_ns.saturating_sub(ended_ns)).saturating_add(silence),
            ..pause
        };
        self.pauses.drain(..).map(aged).collect()
    }

    fn account(&mut self, look: &Look, span: Duration) {
        let is_starting = self.started.is_none() && self.steps == 0 && look.cause != Cause::Compilation;
        self.gap.seconds.add(if is_starting { Cause::Startup } else { look.cause }, span.as_secs_f64());
        self.gap.unseen_steps = self.gap.unseen_steps.max(look.unseen_steps);
        let is_chore = matches!(look.cause, Cause::Checkpoint | Cause::Evaluation);
        self.is_mixed |= is_chore || look.cause == Cause::Compilation;
        if look.is_own {
            self.gap.own.add(&look.place, span);
        } else if !is_chore {
            self.gap.waits.add(&look.place, span);
        }
        if self.steps > 0 && !is_chore {
            self.tally.span += span;
            if look.is_own {
                self.tally.own.add(&look.place, span);
            }
        }
    }

    fn close_gap(&mut self, length: Duration, ended_ns: u64, stall_after: Duration) {
        let Gap { mut seconds, own, waits, unseen_steps } = std::mem::take(&mut self.gap);
        if let Some(pace) = self.pace.step_time().filter(|_| self.pace.is_settled()) {
            let least = pace.max(MIN_PAUSE);
            let has_paused = |least| own.total >= least && length >= pace + least;
            let is_wait = !has_paused(least) && waits.total >= overdue(pace, unseen_steps).max(MIN_WAIT);
            let is_slight = !has_paused(least) && !is_wait;
            if is_wait || has_paused(least / 2) {
                let places = if is_wait { &waits } else { &own };
                let (age, duration, place) = (Duration::ZERO, places.total, places.commonest());
                self.pauses.push_back((ended_ns, Pause { age, duration, place, is_wait, is_slight }));
                self.pauses.drain(..self.pauses.len().saturating_sub(MAX_PAUSES));
            }
            if !is_slight {
                self.tally.has_pause = true;
                if !stall_after.is_zero() && length >= stall_after {
                    seconds.shift(Cause::Host, Cause::Stalled, f64::MAX);
                }
            }
        }
        self.seconds.add_all(&seconds);
    }

    fn change_source(&mut self) {
        // A few runs of some program, as the model was being built, were no training.
        if self.steps < ESTABLISHED_STEPS {
            self.steps = 0;
            for (cause, seconds) in Vec::from_iter(self.seconds.iter()) {
                if cause != Cause::Compilation {
                    self.seconds.shift(cause, Cause::Startup, seconds);
                }
            }
        }
        (self.pace, self.started, self.tally, self.tallies, self.laps) = Default::default();
    }

    fn start_step(&mut self, (count, at_ns): (u64, u64)) {
        let (is_mixed, is_traced) = (std::mem::take(&mut self.is_mixed), std::mem::take(&mut self.is_traced));
        let Some((count_before, before_ns)) = self.started.replace((count, at_ns)) else { return };
        let (steps, time) = (count.saturating_sub(count_before), at_ns.saturating_sub(before_ns));
        self.steps = self.steps.saturating_add(steps);
        let Some(lap) = self.pace.add(Lap { steps, time: Duration::from_nanos(time), is_traced }, !is_mixed)
        else {
            return;
        };
        self.laps.push_back(lap);
        self.laps.drain(..self.laps.len().saturating_sub(MAX_LAPS));
        self.tallies.push_back(std::mem::take(&mut self.tally));
        while self.tallies.len() > HABIT_LAPS
            && self.tallies.iter().skip(1).map(|tally| tally.span).sum::<Duration>() >= FINDING_SPAN
            || self.tallies.len() > 4 * MAX_LAPS
        {
            self.tallies.pop_front();
        }
    }
}

fn load<'a>(tallies: impl Iterator<Item = &'a Tally>) -> Load {
    let (mut span, mut held, mut places) = (Duration::ZERO, Duration::ZERO, Places::default());
    for tally in tallies {
        (span, held) = (span + tally.span, held + tally.own.total);
        tally.own.by_place.iter().for_each(|(place, time)| places.add(place, *time));
    }
    let share = if span.is_zero() { 0.0 } else { held.div_duration_f64(span) };
    Load { span, share, place: places.commonest() }
}

impl Places {
    fn add(&mut self, place: &str, time: Duration) {
        self.total += time;
        if let Some(sum) = self.by_place.get_mut(place) {
            *sum += time;
        } else if !place.is_empty() && self.by_place.len() < MAX_PLACES {
            self.by_place.insert(place.into(), time);
        }
    }

    fn commonest(&self) -> String {
        self.by_place
            .iter()
            .max_by_key(|(_, time)| **time)
            .map(|(place, _)| place.clone())
            .unwrap_or_default()
    }
}
