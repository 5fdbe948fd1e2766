//! One process's entry in the ledger, from its start to its end.

use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::ledger::{End, EndKind, Look, MemoryKind, Meter, Reading, Report, Stage};
use tokio::time::{Instant, sleep};

use super::kernel::{self, Handle, Life};

const LIFE_POLL: Duration = Duration::from_secs(1);
const EXIT_POLL: Duration = Duration::from_millis(5);
/// Most processes are gone so soon after they have closed their files.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const MEMORY_POLL: Duration = Duration::from_secs(5);

pub struct Watched {
    id: u64,
    pub pid: Option<u32>,
    handle: Option<Handle>,
    /// When it was first seen, and how old it was then.
    seen: Instant,
    age: Duration,
    state: Mutex<State>,
}

struct State {
    stage: Stage,
    meter: Meter,
    looked: Instant,
    /// How its program ended, and when. The process may take long to follow.
    exit: Option<(End, Instant)>,
    is_over: bool,
    memory_kills: Option<i64>,
}

impl Watched {
    pub fn new(pid: Option<u32>) -> Self {
        let (handle, now) = (pid.and_then(Handle::open), Instant::now());
        let age = handle.as_ref().and_then(Handle::age).unwrap_or_default();
        let (stage, meter, memory_kills) = (Stage::Command, Meter::new(age), kernel::memory_kills());
        let state = State { stage, meter, looked: now, exit: None, is_over: false, memory_kills };
        Self { id: rand::random(), pid, handle, seen: now, age, state: Mutex::new(state) }
    }

    pub fn set_stage(&self, stage: Stage) {
        self.state.lock().stage = stage;
    }

    /// Its hook begins to look.
    pub fn start_meter(&self) {
        let mut state = self.state.lock();
        (state.meter, state.looked) = (Meter::new(self.age + self.seen.elapsed()), Instant::now());
    }

    pub fn look(&self, looks: Vec<Look>, stall_after: Duration) {
        let mut state = self.state.lock();
        looks.into_iter().for_each(|look| state.meter.look(look, stall_after));
        state.looked = Instant::now();
    }

    pub fn reading(&self) -> Reading {
        let state = self.state.lock();
        state.meter.reading(state.looked.elapsed())
    }

    /// Without laps and pauses. `None` if the process lives on without its hook: nothing is known of it then.
    pub fn report(&self) -> Option<Report> {
        let (reading, end, state) = (self.reading(), self.exit(), self.state.lock());
        (!state.is_over || end.is_some()).then(|| Report {
            process: self.id,
            age: self.age + self.seen.elapsed(),
            stage: state.stage.clone(),
            reading,
            end,
            ..Report::default()
        })
    }

    pub fn take_report(&self) -> Option<Report> {
        let (report, state) = (self.report()?, &mut *self.state.lock());
        Some(Report {
            laps: state.meter.take_laps(),
            pauses: state.meter.take_pauses(state.looked.elapsed()),
            ..report
        })
    }

    /// How its program ended, even if the process is still shutting down.
    pub fn exit(&self) -> Option<End> {
        self.state.lock().exit.clone().map(|(end, at)| End { age: at.elapsed(), ..end })
    }

    pub fn note_exit(&self, kind: EndKind, what: String) {
        self.state.lock().exit =
            Some((End { kind, what, age: Duration::ZERO, is_own_word: true }, Instant::now()));
    }

    /// The process has gone, or has closed its hook's connection. Its pid and port may then be another's.
    pub fn is_over(&self) -> bool {
        self.state.lock().is_over
    }

    /// Completes once the process has gone. Until then it follows its memory.
    pub async fn outlive(&self, poll: Option<Duration>) {
        let Some(handle) = &self.handle else { return std::future::pending().await };
        let mut measured = Instant::now();
        while matches!(handle.life(), Life::Alive) {
            if measured.elapsed() >= MEMORY_POLL {
                measured = Instant::now();
                let (memory, kills, mut state) = (handle.memory(), kernel::memory_kills(), self.state.lock());
                if let Some(memory) = memory.filter(|memory| memory.used > 0) {
                    state.meter.note_memory(MemoryKind::Host, self.seen.elapsed(), memory);
                    state.memory_kills = kills;
                }
            }
            sleep(poll.unwrap_or(LIFE_POLL)).await;
        }
    }

    /// Call as soon as the process seems to have gone.
    pub async fn find_end(&self) {
        let began = Instant::now();
        let life = || self.handle.as_ref().map_or(Life::Ended(None), Handle::life);
        // On its way out a process passes from one source of its status to the other.
        while !matches!(life(), Life::Ended(Some(_))) && began.elapsed() < EXIT_TIMEOUT {
            sleep(EXIT_POLL).await;
        }
        let exiting = self.handle.as_ref().and_then(Handle::exiting);
        let (life, mut state) = (life(), self.state.lock());
        state.is_over = true;
        let status = match life {
            Life::Alive if exiting.is_none() => return,
            Life::Alive => exiting,
            Life::Ended(status) => status.or(exiting),
        };
        let (kind, what) = kernel::interpret(status, kernel::memory_kills() > state.memory_kills);
        let has_failed = status.and_then(|status| status.code()).is_some_and(|code| code != 0);
        state.exit = match state.exit.take() {
            // As after `raise SystemExit(1)`, which no hook can see.
            Some((end, at)) if end.kind == EndKind::Finished && has_failed => {
                Some((End { kind: EndKind::Failed, what, ..end }, at))
            }
            None if status.is_none() && state.stage == Stage::Command => None,
            said => said.or(Some((End { kind, what, age: Duration::ZERO, is_own_word: false }, began))),
        };
    }
}
