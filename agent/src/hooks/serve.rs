//! The life of an agent under `sliceprof run`: it accepts hooks, and lingers after the job.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{MAX_DETACHED, RunSettings, Watched, connection, election, say};
use crate::agent::Agent;

const MAX_CONNECTIONS: usize = 1024;
/// JAX aborts the other ranks about 100 s after one has died. Until then their stacks may be taken.
const MAX_LINGER: Duration = Duration::from_secs(120);
/// Enough to attach again and say that the processes have ended.
const LAST_REPORT: Duration = Duration::from_millis(700);
const POLL: Duration = Duration::from_millis(50);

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
            () = self.watch_command(settings.command) => {}
            () = self.accept_forever(hooks) => {}
            () = election::run_forever(self, settings) => {}
        }
    }

    /// A job that fails before it has imported its framework has no hook to say so.
    async fn watch_command(&self, pid: Option<u32>) {
        if pid.is_some() {
            let command = self.hooks.command.get_or_init(|| Arc::new(Watched::new(pid)));
            command.outlive(Some(POLL * 4)).await;
            command.find_end().await;
            self.hooks.has_news.notify_one();
        }
        std::future::pending().await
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
        self.hooks.all.lock().iter().filter(|hook| !hook.has_ended()).map(|hook| hook.pid).collect()
    }

    pub fn has_spooled_traces(&self) -> bool {
        !self.spool.entries().borrow().is_empty()
    }

    /// Call once the job has ended here. Completes when its profilers' callers have their traces.
    pub async fn finish_calls(&self) {
        self.hooks.callers.close();
        let _ = timeout(MAX_LINGER, self.hooks.callers.wait()).await;
    }

    /// The same, and then until a coordinator elsewhere has no more use for this agent.
    pub async fn linger(&self) {
        self.finish_calls().await;
        if self.hooks.settings().is_none_or(|run| !run.has_coordinator) {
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
