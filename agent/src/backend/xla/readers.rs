//! Turns to read a profiler's reply. Each takes two threads and some buffers, so only so many run at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::sleep;

const READERS: usize = 16;
/// A reply that trickles in costs next to no memory or CPU, so it gives its turn to the next.
const SLOW_READERS: usize = 240;
const SLOW_BYTES: u64 = 128 << 10;
const SLOW_PERIOD: Duration = Duration::from_millis(500);

pub struct Readers {
    turns: Semaphore,
    slow_turns: Semaphore,
}

impl Default for Readers {
    fn default() -> Self {
        Self { turns: Semaphore::new(READERS), slow_turns: Semaphore::new(SLOW_READERS) }
    }
}

impl Readers {
    /// Runs `read`, which counts its bytes in `received`.
    pub async fn in_turn<T>(&self, received: &AtomicU64, read: impl Future<Output = T>) -> T {
        let turn = self.turns.acquire().await;
        let make_way = async {
            loop {
                let before = received.load(Ordering::Relaxed);
                sleep(SLOW_PERIOD).await;
                if received.load(Ordering::Relaxed) < before + SLOW_BYTES {
                    break;
                }
            }
            let _slow_turn = self.slow_turns.acquire().await;
            drop(turn);
            std::future::pending().await
        };
        tokio::select! {
            read = read => read,
            never = make_way => never,
        }
    }
}
