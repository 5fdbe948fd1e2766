//! One host of the job: a profiler, a clock, and the agent's process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sliceprof_agent::{Config, Placement, SpoolLimits, rig};
use sliceprof_core::link::Declared;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::bucket::Bucket;
use super::health::Switch;
use super::network::Link;
use super::profiler::Profiler;
use super::time::{Clock, DAY, MILLISECOND};
use super::{JOB, Setup};

pub struct Host {
    pub name: String,
    pub profiler: Arc<Profiler>,
    pub clock: Clock,
    pub link: Link,
    pub bucket_path: Switch,
    pub state_dir: PathBuf,
    target: Declared,
    relay: bool,
    bucket: Bucket,
    agent: Mutex<Option<JoinHandle<()>>>,
}

impl Host {
    pub fn new(rank: u32, setup: &Setup, folder: &Path, link: Link, bucket: Bucket) -> Self {
        let (name, clock) = (format!("worker-{rank}"), Clock::default());
        let address = "localhost:9012".parse().unwrap();
        Self {
            profiler: Arc::new(Profiler::new(name.clone(), clock.clone())),
            state_dir: folder.join(&name),
            target: Declared {
                job: JOB.parse().unwrap(),
                has_ended: false,
                rank,
                size: setup.hosts,
                slice: None,
                address,
                name: None,
            },
            relay: setup.relay,
            bucket_path: Switch::default(),
            agent: Mutex::default(),
            name,
            clock,
            link,
            bucket,
        }
    }

    /// Starts the agent, unless it is running.
    pub async fn start(&self) {
        if self.agent.lock().as_ref().is_some_and(|agent| !agent.is_finished()) {
            return;
        }
        // The tasks of a killed agent let go of the spool when they are next polled.
        tokio::time::sleep(MILLISECOND).await;
        let config = Config {
            name: self.name.clone(),
            coordinator: self.link.dialer(),
            state_dir: self.state_dir.clone(),
            targets: vec![self.target.clone()],
            placement: Placement::Host,
            always_relay: self.relay,
            spool: SpoolLimits { retention: 30 * DAY, min_free_bytes: 0, ..SpoolLimits::default() },
            backends: Default::default(),
            listen: None,
        };
        let logdir = self.bucket.reached_by(self.bucket_path.clone(), CancellationToken::new());
        let agent = rig::open(config, self.profiler.clone(), logdir, self.clock.wall()).unwrap();
        let run = async move { agent.run(std::future::pending()).await.unwrap() };
        *self.agent.lock() = Some(tokio::spawn(run));
    }

    pub async fn kill(&self) {
        let agent = self.agent.lock().take();
        if let Some(agent) = agent {
            agent.abort();
            assert!(agent.await.is_err_and(|ended| ended.is_cancelled()), "the agent had ended by itself");
        }
    }

    pub async fn restart(&self) {
        self.kill().await;
        self.start().await;
    }

    /// The traces in the spool.
    pub fn spooled(&self) -> Vec<PathBuf> {
        let files = std::fs::read_dir(self.state_dir.join("spool")).unwrap().map(|file| file.unwrap().path());
        files.filter(|file| file.extension().is_some_and(|kind| kind == "trace")).collect()
    }
}
