//! Pairs a caller who fetches a trace with the agent that sends it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sliceprof_proto::link::relay_part::Part;
use tokio::sync::{Semaphore, mpsc};

pub(super) const MAX_DOWNLOADS: usize = 512;

/// A random number, and the one agent that may present it.
type Ticket = (u64, String);

#[derive(Clone)]
pub struct Downloads {
    pub slots: Arc<Semaphore>,
    /// Callers who wait for an agent to send a spooled trace.
    waiting: Arc<Mutex<HashMap<Ticket, mpsc::Sender<Part>>>>,
}

impl Default for Downloads {
    fn default() -> Self {
        Self { slots: Arc::new(Semaphore::new(MAX_DOWNLOADS)), waiting: Arc::default() }
    }
}

impl Downloads {
    pub(super) fn issue(&self, agent: &str) -> (u64, mpsc::Receiver<Part>) {
        let (ticket, (sender, receiver)) = (rand::random(), mpsc::channel(2));
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, caller| !caller.is_closed());
        waiting.insert((ticket, agent.into()), sender);
        (ticket, receiver)
    }

    pub fn redeem(&self, ticket: u64, agent: &str) -> Option<mpsc::Sender<Part>> {
        self.waiting.lock().remove(&(ticket, agent.into()))
    }
}
