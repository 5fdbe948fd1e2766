//! One host's part of a capture: it dials the coordinator, drives the local profilers, spools and delivers.
//!
//! The coordinator sends [`Assignment`](sliceprof_core::link::Assignment)s. [`tasks`] keeps one task for each assigned
//! target, and that [`task`] goes from preparing to delivering on its own, link or no link.

mod agent;
pub mod backend;
mod clock;
mod clock_step;
mod config;
mod deliver;
mod error;
mod hooks;
mod injob;
mod inspect;
mod leases;
mod link;
mod outbox;
#[cfg(feature = "rig")]
pub mod rig;
mod round;
mod sampler;
mod spool;
mod stranded;
mod summary;
mod task;
mod tasks;
mod uplink;

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::ApiError;
use tokio::net::TcpListener;

pub use self::agent::Agent;
pub use self::config::{Config, Placement};
pub use self::error::TargetError;
pub use self::hooks::{Alternative, JobEvent, Rendezvous, RunSettings, numbered, say};
pub use self::spool::SpoolLimits;
pub use self::stranded::{Stranded, spool_dir};

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(20);

impl Agent {
    /// Serves until `shutdown`, or until the coordinator turns this agent away for good. Every profiler is
    /// released before it returns; spooled traces stay for the next start.
    pub async fn run(self: &Arc<Self>, shutdown: impl Future<Output = ()>) -> Result<(), ApiError> {
        self.run_with(None, shutdown).await
    }

    /// `api` takes the place of [`Config::listen`].
    async fn run_with(
        self: &Arc<Self>,
        api: Option<TcpListener>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ApiError> {
        let mut tasks = tasks::Tasks::new(self.clone());
        let result = tokio::select! {
            refusal = link::keep_attached(self, &mut tasks) => Err(refusal),
            refusal = injob::serve(self, api) => Err(refusal),
            () = self.spool.expire_forever(&self.clock.wall) => Ok(()),
            () = shutdown => Ok(()),
        };
        tasks.abandon_all().await;
        if tokio::time::timeout(CLEANUP_TIMEOUT, self.backends.cleaned_up()).await.is_err() {
            tracing::warn!("a profiler did not confirm that it stopped, and may still be running");
        }
        result
    }
}
