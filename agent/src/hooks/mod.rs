//! The hooks that `sliceprof run` puts in the job's processes. They make this agent's targets.
//!
//! A hook and its agent come from one binary, so what they say to each other may change freely.

mod abort;
mod connection;
mod election;
mod events;
mod gateway;
mod hook;
mod kernel;
mod message;
mod name;
mod naming;
mod own_trace;
mod rendezvous;
mod reports;
mod serve;
mod sidecar;
mod watched;

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Address, printable};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

pub use self::events::JobEvent;
pub(crate) use self::hook::{AskError, Hook};
pub(crate) use self::message::{Ask, KinetoOrder};
pub use self::name::{Alternative, numbered};
pub use self::rendezvous::Rendezvous;
pub(crate) use self::reports::send_forever as send_reports;
use self::watched::Watched;

/// With no coordinator for this long, there is nobody to linger for.
const MAX_DETACHED: Duration = Duration::from_secs(5);
/// Less than the Python package waits for a lease.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(800);

/// What an agent under `sliceprof run` knows of its job.
#[derive(Clone, Debug)]
pub struct RunSettings {
    pub job: JobRef,
    /// Its targets are named after this and their ranks.
    pub host: String,
    /// Unset turns the slow-step trigger off.
    pub slow_step_factor: Option<f64>,
    pub has_coordinator: bool,
    /// Each process's profiler is served on the first free port from this one.
    pub first_port: u16,
    /// Profilers are served to anyone, and not only to this user and root on this host.
    pub is_exposed: bool,
    /// The process that `run` became.
    pub command: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Hooks {
    settings: OnceLock<RunSettings>,
    /// Those that are connected, and the targets that have ended, oldest first.
    all: Mutex<Vec<Arc<Hook>>>,
    changed: Notify,
    abort: abort::Abort,
    /// Processes that have called the job's rendezvous, and are no targets yet.
    joining: Mutex<Vec<Arc<Watched>>>,
    command: OnceLock<Arc<Watched>>,
    /// Something has happened that the ledger should hear of at once.
    has_news: Notify,
    stall_after: Mutex<Duration>,
    events: events::Events,
    pub name: name::Name,
    /// The gateways' connections. A trace may still be on its way when its process has gone.
    callers: TaskTracker,
    /// The targets that the coordinator has accepted.
    pub announced: watch::Sender<Vec<Declared>>,
    said: Mutex<HashSet<&'static str>>,
}

impl Hooks {
    /// The hook of the target at `address`, even if its process has ended.
    pub fn get(&self, address: &Address) -> Option<Arc<Hook>> {
        self.targets().into_iter().rfind(|hook| hook.address().as_ref() == Some(address))
    }

    /// The profiler's port of the living process that knows itself as `pid`.
    pub fn port_of(&self, pid: u32) -> Option<u16> {
        let all = self.all.lock();
        all.iter().rfind(|hook| hook.own_pid == pid && !hook.has_ended())?.state.lock().port
    }

    /// Unset for an agent that `sliceprof run` did not start.
    pub fn settings(&self) -> Option<&RunSettings> {
        self.settings.get()
    }

    /// The coordinator's. Zero until it has said, and if stalls are turned off.
    pub fn stall_after(&self) -> Duration {
        *self.stall_after.lock()
    }

    pub fn set_stall_after(&self, stall_after: Duration) {
        *self.stall_after.lock() = stall_after;
    }

    /// Writes one line on the job's stderr, the first time that this kind of fault occurs.
    pub fn say_once(&self, kind: &'static str, text: &str) {
        if self.said.lock().insert(kind) {
            say(text);
        }
    }

    /// A process may call the job's API the moment that its backend is up, before the coordinator knows of it.
    pub async fn wait_until_announced(&self, ports: &[u32]) {
        let is_it = |address: &Address| ports.contains(&address.port.into());
        let is_old = |hook: &Arc<Hook>| {
            hook.address().is_some_and(|address| is_it(&address)) && hook.connected.elapsed() > MAX_DETACHED
        };
        if self.settings().is_some() && !self.targets().iter().any(is_old) {
            let mut announced = self.announced.subscribe();
            let has_it =
                |all: &Vec<Declared>| all.iter().any(|target| !target.has_ended && is_it(&target.address));
            let _ = timeout(ANNOUNCE_TIMEOUT, announced.wait_for(has_it)).await;
        }
    }

    pub fn obey(&self, order: sliceprof_proto::link::Abort) {
        self.abort.obey(order, &self.targets());
    }

    fn targets(&self) -> Vec<Arc<Hook>> {
        self.all.lock().iter().filter(|hook| hook.is_target()).cloned().collect()
    }

    /// Whether ranks on other hosts may now be waiting for one that has died here.
    fn has_left_peers_waiting(&self) -> bool {
        let targets = self.targets();
        let has_finished = |hook: &Hook| hook.has_ended() && hook.exit().is_some_and(|end| end.is_orderly());
        targets.iter().any(|hook| !has_finished(hook) && hook.size as usize > targets.len())
    }
}

/// One write, so that the line does not mix with the job's.
pub fn say(text: &str) {
    let line = format!("sliceprof: {}\n", printable(text));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
