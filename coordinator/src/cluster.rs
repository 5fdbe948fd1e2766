//! What a cluster manager such as Kubernetes plugs into the coordinator.

use std::sync::Arc;

use crate::access::Authority;
use crate::engine::{Engine, Workloads};
use crate::schedules::Schedules;

#[derive(Clone)]
pub struct Cluster {
    pub workloads: Arc<dyn Workloads>,
    pub authority: Arc<dyn Authority>,
    pub controllers: Arc<dyn LeaderTask>,
}

/// Work that only the leading replica may do.
#[async_trait::async_trait]
pub trait LeaderTask: Send + Sync {
    /// Starts with each term and is dropped when the term ends. Returning shuts the coordinator down.
    async fn run(&self, leader: Leader);
}

/// The state of one term.
#[derive(Clone)]
pub struct Leader {
    pub engine: Arc<Engine>,
    pub schedules: Arc<Schedules>,
}
