//! The gRPC services: the public API, and the link that agents use.

mod api;
mod download;
mod link;
mod paging;
mod relay;
mod tickets;
mod turns;

use std::sync::Arc;

use futures::stream::BoxStream;
use sliceprof_proto::link::link_server::LinkServer;
use sliceprof_proto::v1::coordinator_server::CoordinatorServer;
use tokio::sync::Semaphore;
use tonic::Status;
use tonic::service::Routes;

use crate::access::Access;
use crate::engine::Engine;
use crate::schedules::Schedules;

/// No sound request comes near this.
const MAX_REQUEST: usize = 256 << 10;
/// Decoding can make a message 45 times larger.
const MAX_AGENT_MESSAGE: usize = 1 << 20;
/// In direct mode one agent declares every host.
const MAX_BUILT_IN_MESSAGE: usize = 32 << 20;
/// For what relays hold on its way to the store.
const RELAY_BUFFER_MIB: usize = 32;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// What all of the coordinator's APIs share.
#[derive(Clone)]
pub struct Service {
    pub engine: Arc<Engine>,
    pub schedules: Arc<Schedules>,
    pub access: Access,
    /// The room, in MiB, to write a trace to a logdir for an agent.
    pub relays: Arc<Semaphore>,
    downloads: tickets::Downloads,
    turns: turns::Turns,
}

impl Service {
    pub fn new(engine: Arc<Engine>, schedules: Arc<Schedules>, access: Access) -> Self {
        Self {
            engine,
            schedules,
            access,
            relays: Arc::new(Semaphore::new(RELAY_BUFFER_MIB)),
            downloads: tickets::Downloads::default(),
            turns: turns::Turns::default(),
        }
    }

    pub fn routes(&self) -> Routes {
        self.routes_for(MAX_AGENT_MESSAGE)
    }

    pub fn routes_in_process(&self) -> Routes {
        self.routes_for(MAX_BUILT_IN_MESSAGE)
    }

    fn routes_for(&self, largest_agent_message: usize) -> Routes {
        Routes::new(CoordinatorServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST))
            .add_service(LinkServer::new(self.clone()).max_decoding_message_size(largest_agent_message))
    }
}
