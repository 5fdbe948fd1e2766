//! Ctrl-C and SIGTERM, counted, and for some commands a terminal that closes.

use std::io::IsTerminal;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

#[derive(Clone)]
pub struct Interrupts(watch::Sender<u32>);

impl Interrupts {
    /// From here on a signal no longer ends the process by itself.
    pub fn catch() -> std::io::Result<Self> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let count = watch::Sender::new(0);
        let counted = count.clone();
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

    /// Takes SIGHUP for a first Ctrl-C, however often it comes: both the shell and the kernel send one.
    pub fn catch_hangup(&self) -> std::io::Result<()> {
        if !hangup_is_ignored() {
            let (mut hangup, count) = (signal(SignalKind::hangup())?, self.0.clone());
            tokio::spawn(async move {
                hangup.recv().await;
                count.send_modify(|count| *count = 1.max(*count));
            });
        }
        Ok(())
    }

    pub fn any(&self) -> bool {
        *self.0.borrow() > 0
    }

    /// Completes once there have been `count` in all.
    pub async fn reached(&self, count: u32) {
        let _ = self.0.subscribe().wait_for(|seen| *seen >= count).await;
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

/// As under `nohup`. Where the system does not say, the sign is that `nohup` leaves no output on the terminal.
fn hangup_is_ignored() -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.map_or_else(|_| !std::io::stderr().is_terminal(), |status| status.sigign & 1 == 1)
}
