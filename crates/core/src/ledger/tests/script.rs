//! A synchronous job whose every millisecond the test decides.

use std::time::Duration;

use crate::RefInstant;
use crate::ledger::*;

const MS: u64 = 1_000_000;
const TICK_NS: u64 = 250 * MS;
const START_UP: Duration = Duration::from_secs(3);

/// One step, after the host's work: so many milliseconds, on one rank or all, for this cause and in this place.
#[derive(Clone, Copy)]
pub struct Turn {
    pub device_ms: u64,
    pub host: Option<(u64, Option<u32>, Cause, &'static str)>,
}

pub struct Rank {
    pub meter: Meter,
    rank: u32,
    size: u32,
    process: u64,
    began: RefInstant,
    end: Option<(EndKind, RefInstant)>,
}

#[derive(Default)]
pub struct Job {
    pub ledger: Ledger,
    pub ranks: Vec<Rank>,
    pub now: RefInstant,
    pub stall_after: Duration,
    pub unseen_steps: u32,
    pub is_joining: bool,
    pub is_cut_off: bool,
    /// It dispatches programs that are no steps.
    pub is_active: bool,
    pub stacks_asked: u32,
    pub slowdowns: u32,
    steps: u64,
    started: Option<(u64, u64)>,
    active_ns: u64,
    looks: u64,
    next_look_ns: u64,
}

impl Job {
    pub fn start(size: u32) -> Self {
        let mut job =
            Self { now: RefInstant(1 << 60), stall_after: Duration::from_secs(30), ..Self::default() };
        job.restart_ranks(size);
        job
    }

    /// From step 0.
    pub fn restart_ranks(&mut self, size: u32) {
        let (began, now_ns) = (self.now - START_UP, self.now.0 as u64);
        let process = |rank| now_ns + u64::from(rank);
        let rank =
            |rank| Rank { meter: Meter::new(START_UP), rank, size, process: process(rank), began, end: None };
        self.ranks = (0..size).map(rank).collect();
        (self.steps, self.active_ns, self.next_look_ns) = (0, now_ns, now_ns);
    }

    pub fn restart_coordinator(&mut self) {
        let stored = serde_json::to_string(self.ledger.log()).unwrap();
        self.ledger = Ledger::restore(serde_json::from_str(&stored).unwrap());
    }

    pub fn run(&mut self, steps: u64, turn: Turn) {
        for _ in 0..steps {
            if let Some((ms, rank, cause, place)) = turn.host {
                self.hold(Duration::from_millis(ms), rank, cause, place);
            }
            self.steps += 1;
            (self.active_ns, self.started) = (self.now.0 as u64, Some((self.steps, self.now.0 as u64)));
            self.hold(Duration::from_millis(turn.device_ms), None, Cause::Training, "");
            self.active_ns = self.now.0 as u64;
        }
    }

    /// Passes time in which `who`, or every rank, is at work in `place`. The others wait for their devices.
    pub fn hold(&mut self, time: Duration, who: Option<u32>, cause: Cause, place: &str) {
        let until = self.now + time;
        while self.next_look_ns < until.0 as u64 {
            let (at_ns, started) = (self.next_look_ns, self.started.take());
            self.now = RefInstant(at_ns as i64);
            for rank in self.ranks.iter_mut().filter(|rank| rank.end.is_none()) {
                let is_own = cause != Cause::Training && who.is_none_or(|who| who == rank.rank);
                let look = Look {
                    at_ns,
                    active_ns: if self.is_active { at_ns } else { self.active_ns },
                    cause: if is_own { cause } else { Cause::Training },
                    is_own,
                    place: if is_own { place.into() } else { String::new() },
                    source: (self.steps > 0).into(),
                    step: (self.steps > 0).then(|| self.steps as i64 - 1),
                    first_step: (self.steps > 0).then_some(0),
                    unseen_steps: self.unseen_steps,
                    started,
                    ..Look::default()
                };
                rank.meter.look(look, self.stall_after);
            }
            self.looks += 1;
            self.next_look_ns += 20 * MS + self.looks * 618_034 % 1_000_000 * 40;
            if self.next_look_ns / TICK_NS != at_ns / TICK_NS && !self.is_cut_off {
                self.tick();
            }
        }
        self.now = until;
    }

    pub fn end(&mut self, ranks: &[u32], kind: EndKind) {
        for rank in self.ranks.iter_mut().filter(|it| ranks.contains(&it.rank)) {
            rank.end = Some((kind, self.now));
        }
    }

    pub fn status(&self) -> JobStatus {
        self.ledger.status(self.now, RefInstant(0), self.stall_after)
    }

    fn tick(&mut self) {
        for Rank { meter, rank, size, process, began, end } in &mut self.ranks {
            let (rank, size, waits_in) = (*rank, *size, Some("initialize".into()));
            let report = Report {
                process: *process,
                age: self.now.since(*began),
                stage: if self.is_joining {
                    Stage::Joining { rank, size, waits_in }
                } else {
                    Stage::Rank { rank, size }
                },
                reading: meter.reading(Duration::ZERO),
                laps: meter.take_laps(),
                pauses: meter.take_pauses(Duration::ZERO),
                end: end.map(|(kind, at)| End {
                    kind,
                    what: "ended".into(),
                    age: self.now.since(at),
                    is_own_word: true,
                }),
                slow_steps: Some(SlowStepRule::with_factor(2.0)),
                ..Report::default()
            };
            let host = format!("host-{rank}");
            self.slowdowns +=
                u32::from(self.ledger.report(self.now, &host, &host, report).slowdown.is_some());
        }
        self.stacks_asked += u32::from(self.ledger.tick(self.now, self.stall_after).is_some());
    }
}
