//! Limits how many agents relay a trace at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_proto::link::{Turn, to_agent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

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
    /// Ends once the agent has been told, since its link counts only so many that wait. A turn that no relay takes
    /// up soon is passed on.
    pub async fn grant(self, agent: Outbound) {
        let Ok(permit) = self.free.acquire_owned().await else { return };
        let number = rand::random();
        self.granted.lock().insert(number, permit);
        let told = timeout(TURN_LIFETIME, send(&agent, to_agent::Message::Turn(Turn { number }))).await;
        tokio::spawn(async move {
            if let Ok(Some(())) = told {
                sleep(TURN_LIFETIME).await;
            }
            self.granted.lock().remove(&number);
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_granted_turn_waits_no_longer_and_is_passed_on_if_unused() {
        let (turns, (agent, _told), began) = (Turns::default(), mpsc::channel(TURNS + 1), Instant::now());

        for _ in 0..TURNS {
            turns.clone().grant(agent.clone()).await;
        }
        assert_eq!(began.elapsed(), Duration::ZERO);

        turns.grant(agent).await;
        assert_eq!(began.elapsed(), TURN_LIFETIME);
    }
}
