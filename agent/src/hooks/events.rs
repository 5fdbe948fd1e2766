//! What the job's processes do that matters to whoever finds the agent's coordinator.

use tokio::net::UnixStream;
use tokio::sync::{Mutex, mpsc};

use super::Rendezvous;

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

    pub async fn next(&self) -> JobEvent {
        match self.1.lock().await.recv().await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }
}
