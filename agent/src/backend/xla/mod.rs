//! XLA's profiler server, which JAX, PyTorch/XLA and TensorFlow all embed.

mod faults;
mod freeze;
mod handover;
mod monitor;
mod probe;
mod readers;
mod reply;
mod rpc;
mod window;

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::spec::{FreezeRisk, Tracer};
use sliceprof_core::{Address, ClockOffset, Exchange};
use sliceprof_logdir::Location;
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use self::faults::{no_handover, not_listening, silent};
use self::handover::{Handover, Place};
pub use self::monitor::monitor;
use self::probe::{Probed, probe};
use self::readers::Readers;
use self::rpc::Client;
use self::window::Server;
use super::{Locality, Prepared, Settings};
use crate::error::TargetError;
use crate::sampler::Sampler;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const BUSY_RETRY: Duration = Duration::from_millis(50);
/// What all targets' replies together may buffer while they wait for a reader.
const BUFFER_BUDGET: usize = 32 << 20;
/// Where a server is told to write until it is known to need a [`Handover`]. One that replies with its trace ignores
/// this. Any other gives itself away by failing, where with no folder named it would litter the job's own.
const NOWHERE: &str = "/dev/null";

pub struct Xla {
    locality: Locality,
    receive_window: u32,
    readers: Arc<Readers>,
    /// Only for a server on this host.
    temporary: Option<Place>,
    shared: Option<Place>,
    cleanup: TaskTracker,
    pub immune: freeze::Immune,
}

impl Xla {
    pub fn new(settings: &Settings, cleanup: TaskTracker) -> Self {
        let Settings { shared_dir, logdir, .. } = settings;
        let temporary = std::path::absolute(std::env::temp_dir()).ok().filter(|_| shared_dir.is_none());
        let share = (BUFFER_BUDGET / settings.target_count.max(1)).clamp(64 << 10, 4 << 20);
        Self {
            locality: settings.locality,
            receive_window: share as u32,
            readers: Arc::default(),
            temporary: temporary.map(Location::Disk).map(Place::new),
            shared: shared_dir.clone().or(logdir.clone()).map(Place::new),
            cleanup,
            immune: freeze::Immune::default(),
        }
    }

    pub async fn prepare(&self, address: &Address, tracer: &Tracer) -> Result<Prepared, TargetError> {
        let connected = timeout(ANSWER_TIMEOUT, Client::connect(address, self.receive_window)).await;
        let client =
            connected.map_err(|_| silent(address))?.map_err(|cause| not_listening(address, &cause))?;
        let may_share_clock = match self.locality {
            Locality::Declared => client.is_local(),
            Locality::NodePods => true,
            Locality::Remote => false,
        };

        let (mut latest, handover) = match probe(&client, None).await? {
            Probed::Free(exchange) => (exchange, None),
            Probed::NotHandedOver(_) => self.find_handover(&client).await?,
        };

        let mut sampler = Sampler::new();
        let clock = loop {
            let Some(exchange) = latest else { break ClockOffset::default() };
            sampler.add(exchange);
            let estimate = sampler.estimate();
            if may_share_clock && estimate.is_some_and(ClockOffset::may_be_zero) {
                break ClockOffset::default();
            } else if !sampler.wants_more() || handover.as_ref().is_some_and(Handover::is_in_a_bucket) {
                break estimate.unwrap_or_default().or_trust_host();
            }
            latest = match probe(&client, handover.as_ref()).await? {
                Probed::Free(exchange) => exchange,
                Probed::NotHandedOver(cause) => return Err(no_handover(address, &[cause])),
            };
        };
        let is_unmeasured = !may_share_clock && sampler.estimate().is_none();
        let freeze_risk = if tracer.needs_gil() && !tracer.freeze_immune && !self.immune.contains(address) {
            freeze::assess(&client, handover.as_ref()).await?
        } else {
            FreezeRisk::None
        };
        let readers = self.readers.clone();
        let profiler = Box::new(Server { client, handover, readers, is_unmeasured, freeze_risk });
        Ok(Prepared { profiler, clock, round_trip: sampler.round_trip(), freeze_risk })
    }

    /// Proves, before the window, that a file which the server writes will reach us.
    async fn find_handover(
        &self,
        client: &Client,
    ) -> Result<(Option<Exchange>, Option<Handover>), TargetError> {
        let mut causes = Vec::new();
        for place in self.temporary.iter().filter(|_| client.is_local()).chain(&self.shared) {
            let cause = match place.reserve(session_id(), &self.cleanup).await {
                Ok(handover) => match probe(client, Some(&handover)).await? {
                    Probed::Free(exchange) => return Ok((exchange, Some(handover))),
                    Probed::NotHandedOver(cause) => cause,
                },
                Err(cause) => cause,
            };
            causes.push(format!("{}: {cause}", place.location));
        }
        Err(no_handover(client.address(), &causes))
    }
}

fn request(options: ProfileOptions, handover: Option<&Handover>) -> ProfileRequest {
    let request = ProfileRequest {
        duration_ms: options.duration_ms,
        opts: Some(options),
        session_id: session_id(),
        emit_xspace: true,
        repository_root: NOWHERE.into(),
        host_name: String::new(),
    };
    match handover {
        Some(handover) => handover.direct(request),
        None => request,
    }
}

/// Fresh for each window: a Terminate that comes too late would empty the next session with the same one.
fn session_id() -> String {
    format!("sliceprof-{:016x}", rand::random::<u64>())
}
