//! Limits how many agents relay a trace at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_proto::link::{Turn, to_agent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::registry::{Outbound, send};

const TURNS: usize = 32;
const TURN_LIFETIME: Duration = Duration::from_secs(5);

/// Paces the agents that want to relay: only so many have a connection open for it.
#[derive(Clone)]
pub struct Turns {
    free: Arc<Semaphore>,
    pub granted: Arc<Mutex<HashMap<u64, OwnedSemaphorePermit>>>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { free: Arc::new(Semaphore::new(TURNS)), granted: Arc::default() }
    }
}

impl Turns {
    /// A turn that no relay takes up soon is passed on.
    pub async fn grant(self, agent: Outbound) {
        let Ok(permit) = self.free.acquire_owned().await else { return };
        let number = rand::random();
        self.granted.lock().insert(number, permit);
        if let Ok(Some(())) =
            timeout(TURN_LIFETIME, send(&agent, to_agent::Message::Turn(Turn { number }))).await
        {
            tokio::time::sleep(TURN_LIFETIME).await;
        }
        self.granted.lock().remove(&number);
    }
}
