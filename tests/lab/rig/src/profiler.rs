//! A profiler that keeps time as XLA's server does, by its host's wall clock, and remembers what it was asked.

use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use sliceprof_agent::rig::{Failure, SimulatedProfiler};
use sliceprof_core::link::Assignment;
use sliceprof_core::time::nanos;
use sliceprof_core::{HostInstant, Outcome};
use sliceprof_trace::xspace::build;

use super::time::{Clock, elapsed};

const STEP: Duration = Duration::from_millis(200);
const MAX_STEPS: usize = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Behaviour {
    #[default]
    Healthy,
    /// Its traces hold no events.
    Idle,
    Busy,
    Dead,
    /// It fails after the window.
    Broken,
    /// It never gives its trace.
    Hung,
}

/// One window that the profiler was asked to record.
#[derive(Clone, Debug)]
pub struct Session {
    pub round: u32,
    /// In true time, if it came to that.
    pub began: Option<Duration>,
    /// The agent was given a trace with events, which holds [`Profiler::mark`].
    pub gave_trace: bool,
}

pub struct Profiler {
    host: String,
    clock: Clock,
    state: Mutex<State>,
    lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    export_time: Duration,
    sessions: Vec<Session>,
}

impl Profiler {
    pub fn new(host: String, clock: Clock) -> Self {
        Self { host, clock, state: Mutex::default(), lock: Default::default() }
    }

    pub fn behave(&self, behaviour: Behaviour) {
        self.state.lock().behaviour = behaviour;
    }

    pub fn export_in(&self, time: Duration) {
        self.state.lock().export_time = time;
    }

    pub fn sessions(&self) -> Vec<Session> {
        self.state.lock().sessions.clone()
    }

    pub fn is_locked(&self) -> bool {
        self.lock.try_lock().is_err()
    }

    /// The name of an event that only this host's trace of that round has.
    pub fn mark(&self, capture: &str, round: u32) -> String {
        format!("<{} {capture} {round}>", self.host)
    }

    fn note(&self, change: impl FnOnce(&mut Session)) {
        change(self.state.lock().sessions.last_mut().unwrap());
    }
}

#[async_trait::async_trait]
impl SimulatedProfiler for Profiler {
    fn prepare(&self) -> Result<(), Failure> {
        match self.state.lock().behaviour {
            Behaviour::Dead => Err((Outcome::Unreachable, "nothing listens")),
            behaviour if behaviour == Behaviour::Busy || self.is_locked() => {
                Err((Outcome::Busy, "it is in use"))
            }
            _ => Ok(()),
        }
    }

    async fn record(
        &self,
        assignment: &Assignment,
        start: HostInstant,
        duration: Duration,
        stopped: BoxFuture<'_, ()>,
    ) -> Result<Vec<u8>, Failure> {
        let _lock = self.lock.try_lock().map_err(|_| (Outcome::Busy, "it is in use"))?;
        let session = Session { round: assignment.round, began: None, gave_trace: false };
        self.state.lock().sessions.push(session);

        tokio::time::sleep(Duration::from_nanos((start.0 - self.clock.now().0).max(0).unsigned_abs())).await;
        let (start, began) = (self.clock.now(), elapsed());
        self.note(|session| session.began = Some(began));
        tokio::select! {
            () = self.clock.reads(HostInstant(start.0 + nanos(duration))) => {}
            () = stopped => {}
        }
        let (stop, ended) = (self.clock.now(), elapsed());
        let (behaviour, export_time) = {
            let state = self.state.lock();
            (state.behaviour, state.export_time)
        };
        tokio::time::sleep(export_time).await;

        let times = build::task_environment(start.0.unsigned_abs(), stop.0.unsigned_abs());
        match behaviour {
            Behaviour::Hung => std::future::pending().await,
            Behaviour::Broken => Err((Outcome::Failed, "the export failed")),
            Behaviour::Idle => Ok(times),
            _ => {
                self.note(|session| session.gave_trace = true);
                Ok([steps(began, ended, &self.mark(&assignment.capture, assignment.round)), times].concat())
            }
        }
    }
}

/// Steps are numbered by true time, so all hosts agree on them.
fn steps(began: Duration, ended: Duration, mark: &str) -> Vec<u8> {
    let [began, ended, step] = [began, ended, STEP].map(|time| nanos(time).unsigned_abs());
    let event =
        |number: u64| build::event(1, (number * step - began) * 1000, step * 999, &[(1, 1), (2, number)]);
    let whole = (began.div_ceil(step)..ended / step).take(MAX_STEPS);
    let events: Vec<_> = whole.flat_map(event).chain(build::event(2, 0, 1000, &[])).collect();
    build::plane("/host:CPU", &build::line("python", 0, &events), &["train", mark], &["_r", "step_num"])
}
