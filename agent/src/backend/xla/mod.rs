//! XLA's profiler server, which JAX, PyTorch/XLA and TensorFlow all embed.

mod errors;
mod freeze;
mod monitor;
mod preflight;
mod rate;
mod readers;
mod reply;
mod request;
mod rpc;
mod transfer;
mod window;

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::spec::Tracer;
use sliceprof_core::{Address, ClockOffset, Exchange};
use sliceprof_logdir::Location;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use self::errors::{no_shared_dir, not_listening};
pub use self::monitor::monitor;
use self::preflight::{Preflight, preflight};
use self::readers::Readers;
pub(crate) use self::reply::XSPACE;
pub(crate) use self::request::probe_request;
use self::request::session_id;
pub(crate) use self::rpc::{Body, CUT_BY_HEADER, Client, GATEWAY_HEADER, GRPC_PREFIX, NOWHERE, RpcError};
use self::transfer::{SharedDir, Transfer};
use self::window::Server;
use super::settings::Settings;
use super::{Locality, Prepared, REPLY_TIMEOUT, Result, no_answer};
use crate::sampler::{CROWD, Sampler};

/// What all targets' replies together may buffer while they wait for a reader.
const BUFFER_BUDGET: usize = 32 << 20;

pub struct Xla {
    locality: Locality,
    receive_window: u32,
    is_in_a_crowd: bool,
    readers: Arc<Readers>,
    /// Only for a server on this host.
    temporary: Option<SharedDir>,
    shared: Option<SharedDir>,
    /// A direct capture's logdir: the last resort for a server that can only write files.
    logdir: Option<SharedDir>,
    cleanup: TaskTracker,
    pub immune: freeze::Immune,
}

impl Xla {
    pub fn new(settings: &Settings, cleanup: TaskTracker) -> Self {
        let Settings { shared_dir, logdir, .. } = settings;
        let temporary = std::path::absolute(std::env::temp_dir()).ok().filter(|_| shared_dir.is_none());
        let share = (BUFFER_BUDGET / settings.target_count.max(1)).clamp(4 << 10, 4 << 20);
        Self {
            locality: settings.locality,
            receive_window: share as u32,
            is_in_a_crowd: settings.target_count >= CROWD as usize,
            readers: Arc::default(),
            temporary: temporary.map(Location::Disk).map(SharedDir::new),
            shared: shared_dir.clone().map(SharedDir::new),
            logdir: logdir.clone().filter(|_| shared_dir.is_none()).map(SharedDir::new),
            cleanup,
            immune: freeze::Immune::default(),
        }
    }

    /// `window` is unset for a check that records nothing.
    pub async fn prepare(
        &self,
        address: &Address,
        tracer: &Tracer,
        window: Option<Duration>,
    ) -> Result<Prepared> {
        let client = connect(address, self.receive_window).await?;
        let may_share_clock = match self.locality {
            Locality::Declared => client.is_local,
            Locality::NodePods => true,
            Locality::Remote => false,
        };

        let (mut latest, transfer) = match preflight(&client, None).await? {
            Preflight::Free(exchange) => (exchange, None),
            Preflight::NoFile(_) => self.find_transfer(&client).await?,
        };

        let mut sampler = Sampler::new(self.is_in_a_crowd, None);
        let clock = loop {
            let Some(exchange) = latest else { break ClockOffset::default() };
            sampler.add(exchange);
            let estimate = sampler.estimate();
            if may_share_clock && estimate.is_some_and(ClockOffset::may_be_zero) {
                break ClockOffset::default();
            } else if !sampler.wants_more() || transfer.as_ref().is_some_and(Transfer::is_in_a_bucket) {
                break estimate.unwrap_or_default().or_trust_host();
            }
            latest = match preflight(&client, transfer.as_ref()).await? {
                Preflight::Free(exchange) => exchange,
                Preflight::NoFile(cause) => return Err(no_shared_dir(address, &[cause.to_string()])),
            };
        };
        let is_unmeasured = !may_share_clock && sampler.estimate().is_none();
        let is_immune = !tracer.needs_gil()
            || tracer.freeze_immune
            || client.is_gateway()
            || self.immune.contains(address);
        let may_freeze = !is_immune && freeze::may_freeze(&client, transfer.as_ref()).await?;

        // The gateway takes the file route by itself.
        let window_by_reply = window.filter(|_| transfer.is_none() && !client.is_gateway());
        let transfer =
            if window_by_reply.is_some() { self.find_common_disk(&client).await } else { transfer };
        let readers = self.readers.clone();
        let mut server = Server { client, transfer, readers, is_unmeasured, may_freeze, bound: None };
        if let Some(window) = window_by_reply.filter(|_| server.transfer.is_none()) {
            server.measure_bound(tracer, window).await?;
        }
        Ok(Prepared { profiler: Box::new(server), clock, round_trip: sampler.round_trip(), may_freeze })
    }

    /// A place on a disk where the server's file was seen to reach us. Trying one that is not shared leaves a tiny
    /// file on the job's disk, so only the likely ones are tried.
    async fn find_common_disk(&self, client: &Client) -> Option<Transfer> {
        let is_beside_us = client.is_local && self.locality != Locality::NodePods;
        let dir = self.temporary.as_ref().filter(|_| is_beside_us).or(self.shared.as_ref());
        let dir = dir.filter(|dir| matches!(dir.location, Location::Disk(_)))?;
        let transfer = dir.reserve(session_id(), self.cleanup.clone()).await.ok()?;
        matches!(preflight(client, Some(&transfer)).await, Ok(Preflight::Free(Some(_)))).then_some(transfer)
    }

    /// Proves, before the window, that a file which the server writes will reach us.
    async fn find_transfer(&self, client: &Client) -> Result<(Option<Exchange>, Option<Transfer>)> {
        let mut causes = Vec::new();
        for dir in self.temporary.iter().filter(|_| client.is_local).chain(&self.shared).chain(&self.logdir) {
            let cause = match dir.reserve(session_id(), self.cleanup.clone()).await {
                Ok(transfer) => match preflight(client, Some(&transfer)).await? {
                    Preflight::Free(exchange) => return Ok((exchange, Some(transfer))),
                    Preflight::NoFile(cause) => cause,
                },
                Err(cause) => cause,
            };
            causes.push(format!("{}: {cause}", dir.location));
        }
        Err(no_shared_dir(&client.address, &causes))
    }
}

async fn connect(address: &Address, receive_window: u32) -> Result<Client> {
    let connected = timeout(REPLY_TIMEOUT, Client::connect(address, receive_window)).await;
    connected.map_err(|_| no_answer(address))?.map_err(|cause| not_listening(address, &cause))
}
