//! The path from an agent or a caller to the coordinator.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_net::Dialer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::health::{Health, Switch};
use super::time::{MINUTE, SECOND};

const BUFFER: usize = 16 << 10;
/// When the pings of a real dialer find a connection dead.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the coordinator takes connections, while it runs.
pub type Port = watch::Receiver<Option<mpsc::Sender<DuplexStream>>>;

/// Any health but `Up` and `Stalled` resets its connections.
#[derive(Clone)]
pub struct Link {
    pub health: Switch,
    redial: Arc<Mutex<Duration>>,
    latency: Duration,
    port: Port,
}

impl Link {
    pub fn new(port: Port, latency: Duration) -> Self {
        Self { health: Switch::default(), redial: Arc::new(Mutex::new(SECOND)), latency, port }
    }

    /// How long after an outage the first connection gets through.
    pub fn set_redial(&self, delay: Duration) {
        *self.redial.lock() = delay;
    }

    /// While there is no way through, its connections hang, so that a long outage costs no CPU.
    pub fn dialer(&self) -> Dialer {
        let ((dialer, mut dialled), mut link) = (Dialer::in_process(), self.clone());
        tokio::spawn(async move {
            while let Some(near) = dialled.recv().await {
                if timeout(Duration::ZERO, link.way_through()).await.is_err() {
                    link.way_through().await;
                    let redial = *link.redial.lock();
                    sleep(redial).await;
                }
                let (far, accepted) = tokio::io::duplex(BUFFER);
                if link.way_through().await.send(accepted).await.is_ok() {
                    tokio::spawn(link.clone().carry(near, far));
                }
            }
        });
        dialer
    }

    async fn way_through(&mut self) -> mpsc::Sender<DuplexStream> {
        self.health.until(|health| health == Health::Up).await;
        match self.port.wait_for(Option::is_some).await.ok().and_then(|port| port.clone()) {
            Some(port) => port,
            None => std::future::pending().await,
        }
    }

    async fn carry(self, near: DuplexStream, mut far: DuplexStream) {
        let (mut port, is_silent) = (self.port.clone(), async {
            loop {
                self.health.until(|health| health == Health::Stalled).await;
                if timeout(PING_TIMEOUT, self.health.not_stalled()).await.is_err() {
                    return;
                }
            }
        });
        let ((from_near, to_near), (from_far, to_far)) = (tokio::io::split(near), tokio::io::split(&mut far));
        tokio::select! {
            _ = self.forward(from_near, to_far) => return,
            _ = self.forward(from_far, to_near) => return,
            _ = port.changed() => return,
            _ = self.health.until(|health| !matches!(health, Health::Up | Health::Stalled)) => return,
            () = is_silent => {}
        }
        // The coordinator is not told: its own pings must find out.
        sleep(MINUTE).await;
    }

    async fn forward(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> std::io::Result<()> {
        let mut buffer = Vec::with_capacity(BUFFER);
        loop {
            let count = from.read_buf(&mut buffer).await?;
            if !self.latency.is_zero() {
                sleep(self.latency).await;
            }
            self.health.not_stalled().await;
            if count == 0 {
                return Ok(());
            }
            to.write_all(&buffer).await?;
            buffer.clear();
        }
    }
}
