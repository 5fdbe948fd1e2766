//! The hooks that `sliceprof run` puts in the job's processes. They make this agent's targets.
//!
//! A hook and its agent come from one binary, so what they say to each other may change freely.

mod connection;
mod election;
mod hook;
mod own_trace;
mod progress;
mod step_reports;

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::Address;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::hook::{AskError, End, Hook};
pub(crate) use self::progress::send_forever as send_progress;
use crate::agent::Agent;

const MAX_CONNECTIONS: usize = 1024;
/// JAX aborts the other ranks about 100 s after one has died. Until then their stacks may be taken.
const MAX_LINGER: Duration = Duration::from_secs(120);
/// With no coordinator for this long, there is nobody to linger for.
const MAX_DETACHED: Duration = Duration::from_secs(5);
/// Enough to attach again and say that the processes have ended.
const LAST_REPORT: Duration = Duration::from_millis(700);
/// Less than the Python package waits for a lease.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(800);
const POLL: Duration = Duration::from_millis(50);

/// What an agent under `sliceprof run` knows of its job.
#[derive(Clone, Debug)]
pub struct RunSettings {
    pub job: JobRef,
    /// Its targets are named after this and their ranks.
    pub host: String,
    /// Unset turns the slow-step trigger off.
    pub slow_step_factor: Option<f64>,
    pub has_coordinator: bool,
}

#[derive(Default)]
pub(crate) struct Hooks {
    settings: OnceLock<RunSettings>,
    /// Those that are connected, and the targets that have ended, oldest first.
    all: Mutex<Vec<Arc<Hook>>>,
    changed: Notify,
    /// The targets that the coordinator has accepted.
    pub announced: watch::Sender<Vec<Declared>>,
    said: Mutex<HashSet<&'static str>>,
}

impl Hooks {
    /// The hook of the target at `address`, even if its process has ended.
    pub fn get(&self, address: &Address) -> Option<Arc<Hook>> {
        self.targets().into_iter().rfind(|hook| hook.address().as_ref() == Some(address))
    }

    /// Unset for an agent that `sliceprof run` did not start.
    pub fn settings(&self) -> Option<&RunSettings> {
        self.settings.get()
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

    fn targets(&self) -> Vec<Arc<Hook>> {
        self.all.lock().iter().filter(|hook| hook.is_target()).cloned().collect()
    }

    /// Whether ranks on other hosts may now be waiting for one that has died here.
    fn has_left_peers_waiting(&self) -> bool {
        let targets = self.targets();
        targets.iter().any(|hook| hook.end() != Some(End::Orderly) && hook.size as usize > targets.len())
    }
}

/// One write, so that the line does not mix with the job's.
pub fn say(text: &str) {
    let line = format!("sliceprof: {}\n", text.replace(char::is_control, " "));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

impl Agent {
    /// Serves the hooks that connect to `hooks`, and the Python package on `api`, until `shutdown`.
    pub async fn run_beside_job(
        self: &Arc<Self>,
        settings: RunSettings,
        hooks: UnixListener,
        api: Option<TcpListener>,
        shutdown: impl Future<Output = ()>,
    ) {
        let settings = self.hooks.settings.get_or_init(|| settings);
        let serve = async {
            if settings.has_coordinator {
                // It retries whatever the coordinator says, so only the job's API can fail.
                if let Err(error) = self.run_with(api, shutdown).await {
                    say(&format!("{error}; the job runs on"));
                }
            } else {
                shutdown.await;
            }
        };
        tokio::select! {
            () = serve => {}
            () = self.accept_forever(hooks) => {}
            () = election::run_forever(self, settings) => {}
        }
    }

    async fn accept_forever(self: &Arc<Self>, listener: UnixListener) {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, _)) if connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(connection::serve(self.clone(), stream));
                }
                _ => sleep(POLL).await,
            }
        }
    }

    /// The processes whose hooks are connected.
    pub fn hooked_pids(&self) -> Vec<u32> {
        self.hooks.all.lock().iter().filter(|hook| hook.end().is_none()).map(|hook| hook.pid).collect()
    }

    pub fn has_spooled_traces(&self) -> bool {
        !self.spool.entries().borrow().is_empty()
    }

    /// Call once the job has ended here. Completes when the coordinator has no more use for this agent.
    pub async fn linger(&self) {
        if self.hooks.targets().is_empty() || self.hooks.settings().is_none_or(|run| !run.has_coordinator) {
            return;
        }
        let (began, mut attached) = (Instant::now(), Instant::now());
        sleep(LAST_REPORT).await;
        while (self.hooks.has_left_peers_waiting() || self.has_spooled_traces())
            && began.elapsed() < MAX_LINGER
            && attached.elapsed() < MAX_DETACHED
        {
            sleep(POLL).await;
            if self.uplink.is_attached() {
                attached = Instant::now();
            }
        }
    }
}
