//! The coordinator's process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_coordinator::{Policy, rig};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::bucket::Bucket;
use super::health::Switch;
use super::network::Link;
use super::store::StateStore;
use super::time::{Clock, SECOND};

#[derive(Clone)]
pub struct Coordinator {
    pub clock: Clock,
    pub bucket_path: Switch,
    policy: Policy,
    store: StateStore,
    bucket: Bucket,
    port: Arc<watch::Sender<Option<mpsc::Sender<DuplexStream>>>>,
    killed: Arc<Mutex<Option<CancellationToken>>>,
}

impl Coordinator {
    pub fn new(policy: Policy, store: StateStore, bucket: Bucket) -> Self {
        let (clock, bucket_path, port, killed) = Default::default();
        Self { clock, bucket_path, policy, store, bucket, port, killed }
    }

    pub fn link(&self, latency: Duration) -> Link {
        Link::new(self.port.subscribe(), latency)
    }

    /// Does nothing if it is running.
    pub fn start(&self) {
        self.killed.lock().get_or_insert_with(|| {
            let killed = CancellationToken::new();
            tokio::spawn(killed.clone().run_until_cancelled_owned(self.clone().serve(killed.clone())));
            killed
        });
    }

    pub fn kill(&self) {
        self.killed.lock().take().inspect(|killed| killed.cancel());
        self.port.send_replace(None);
    }

    /// One term after another, as the real process does when a save fails.
    async fn serve(self, killed: CancellationToken) {
        while !killed.is_cancelled() {
            let (ended, (port, connections)) = (killed.child_token(), mpsc::channel(64));
            let store = self.store.open(ended.clone());
            let logdir = self.bucket.reached_by(self.bucket_path.clone(), ended.clone());
            self.port.send_replace(Some(port));
            let served = rig::serve(self.policy.clone(), store, logdir, self.clock.wall(), connections).await;
            tracing::info!("the term ended: {served:?}");
            ended.cancel();
            self.port.send_replace(None);
            tokio::time::sleep(SECOND).await;
        }
    }
}
