//! What an agent under `sliceprof run` shows to whoever finds its coordinator.

use std::time::Duration;

use sliceprof_core::ledger::Report;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use super::{Hooks, Rendezvous};
use crate::agent::Agent;

/// A process's last words come on another connection than its leave.
const LAST_WORDS: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(2);

pub enum JobEvent {
    /// A process has come through the job's rendezvous.
    Met(Rendezvous),
    /// A process has become a rank with no rendezvous.
    Alone { size: u32 },
    /// A rank's process is about to go. It waits a few seconds for this to be dropped.
    Leaving(UnixStream),
}

pub struct Events(mpsc::Sender<JobEvent>, Mutex<mpsc::Receiver<JobEvent>>);

impl Default for Events {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(1024);
        Self(sender, Mutex::new(receiver))
    }
}

impl Events {
    pub fn send(&self, event: JobEvent) {
        let _ = self.0.try_send(event);
    }
}

impl Hooks {
    pub(super) async fn see_off(&self, pid: Option<u32>, connection: UnixStream) {
        let Some((watched, _)) = self.reported().into_iter().find(|(watched, _)| watched.pid == pid) else {
            return;
        };
        let has_spoken = async {
            while watched.exit().is_none() {
                sleep(POLL).await;
            }
        };
        if self.command.get().is_none_or(|command| !std::sync::Arc::ptr_eq(command, &watched)) {
            let _ = timeout(LAST_WORDS, has_spoken).await;
            self.events.send(JobEvent::Leaving(connection));
        }
    }
}

impl Agent {
    pub async fn next_event(&self) -> JobEvent {
        match self.hooks.events.1.lock().await.recv().await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    /// What it would tell the ledger now.
    pub fn reports(&self) -> Vec<Report> {
        self.hooks.reported().iter().filter_map(|(watched, _)| watched.report()).collect()
    }

    /// Drops its link, because its dialer now leads elsewhere.
    pub fn attach_again(&self) {
        self.targets.send_modify(|_| {});
    }

    /// Somebody else says in the job's log why there is no link.
    pub fn keep_quiet_about_link(&self) {
        self.hooks.said.lock().insert("link");
    }
}
