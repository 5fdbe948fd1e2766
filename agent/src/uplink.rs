//! The way to the coordinator, while there is one.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_proto::link::{FromAgent, TurnWanted, from_agent};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

/// How long work waits for a coordinator that is restarting before it counts as a failed try.
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Uplink {
    current: watch::Sender<Option<mpsc::Sender<FromAgent>>>,
    awaiting_turns: Mutex<VecDeque<oneshot::Sender<u64>>>,
}

impl Uplink {
    pub fn set(&self, link: Option<mpsc::Sender<FromAgent>>) {
        self.current.send_replace(link);
        self.awaiting_turns.lock().clear();
    }

    pub fn is_attached(&self) -> bool {
        self.current.borrow().is_some()
    }

    /// Waits for a link.
    pub async fn attached(&self) -> Option<mpsc::Sender<FromAgent>> {
        self.current.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits for a link that is not there now.
    pub async fn reattached(&self) {
        let mut links = self.current.subscribe();
        while links.changed().await.is_ok() && links.borrow().is_none() {}
    }

    /// Waits for a turn to relay. `None` if no link comes soon, or it breaks first.
    pub async fn turn(&self) -> Option<u64> {
        let (waiter, turn) = oneshot::channel();
        let link = timeout(FAILOVER_TIMEOUT, self.attached()).await.ok()??;
        self.awaiting_turns.lock().push_back(waiter);
        link.send(FromAgent { message: Some(from_agent::Message::TurnWanted(TurnWanted {})) }).await.ok()?;
        turn.await.ok()
    }

    pub fn granted(&self, number: u64) {
        let mut waiters = self.awaiting_turns.lock();
        while waiters.pop_front().is_some_and(|waiter| waiter.send(number).is_err()) {}
    }
}
