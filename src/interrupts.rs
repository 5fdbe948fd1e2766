//! Ctrl-C and SIGTERM, counted.

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

#[derive(Clone)]
pub struct Interrupts(watch::Receiver<u32>);

impl Interrupts {
    /// From here on a signal no longer ends the process by itself.
    pub fn catch() -> std::io::Result<Self> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (count, counted) = watch::channel(0);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                count.send_modify(|count| *count += 1);
            }
        });
        Ok(Self(counted))
    }

    pub fn any(&self) -> bool {
        *self.0.borrow() > 0
    }

    /// Completes once there have been `count` in all.
    pub async fn reached(&self, count: u32) {
        let _ = self.0.clone().wait_for(|seen| *seen >= count).await;
    }

    /// `None` if the signals reach `count` first.
    pub async fn unless<T>(&self, count: u32, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.reached(count) => None,
            done = work => Some(done),
        }
    }
}
