//! Says in the job's log where a trace is that the coordinator has not taken.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use sliceprof_agent::{Agent, SpoolLimits, say, spool_dir};
use tokio::time::{sleep, timeout};

use super::folder;

const POLL: Duration = Duration::from_millis(50);
/// How long the log stays open after the job's end, for a trace that is on its way.
const DELIVERY_GRACE: Duration = Duration::from_secs(2);

pub struct Undelivered<'a> {
    agent: &'a Agent,
    folder: &'a Path,
    announced: RefCell<HashSet<String>>,
}

impl<'a> Undelivered<'a> {
    pub fn new(agent: &'a Agent, folder: &'a Path) -> Self {
        Self { agent, folder, announced: RefCell::default() }
    }

    /// Does not wait for the job's end: in a container that is the agent's end too.
    pub async fn watch(&self) {
        loop {
            if !self.agent.is_attached() {
                self.announce();
            }
            sleep(POLL).await;
        }
    }

    /// Call when the job has ended, before its log is closed.
    pub async fn announce_last(&self) {
        let settled = async {
            while self.agent.is_attached() && !self.agent.spooled_captures().is_empty() {
                sleep(POLL).await;
            }
        };
        let _ = timeout(DELIVERY_GRACE, settled).await;
        self.announce();
    }

    /// Once for each capture.
    pub fn announce(&self) {
        for capture in self.agent.spooled_captures() {
            if self.announced.borrow_mut().insert(capture.clone()) {
                say(&format!(
                    "the coordinator has not confirmed the trace of capture {capture}. Until it does, for up to {} hours, \
                     that is in {}, and `sliceprof fetch {capture} --logdir DIR` on this host gets it",
                    SpoolLimits::default().retention.as_secs() / 3600,
                    spool_dir(&folder::state_dir(self.folder)).display(),
                ));
            }
        }
    }
}
