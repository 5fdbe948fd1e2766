//! XLA's profiler server, which JAX, PyTorch/XLA and TensorFlow all embed.

mod handover;
mod monitor;
mod probe;
mod reply;
mod rpc;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::spec::{Setting, Tracer};
use sliceprof_core::time::{human, millis};
use sliceprof_core::{Address, ClockOffset, Exchange, Outcome};
use sliceprof_logdir::Location;
use sliceprof_proto::xla::profile_options::{self, setting};
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest, TerminateRequest};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::TaskTracker;

use self::handover::{Handover, Place};
pub use self::monitor::monitor;
use self::probe::{Probed, probe};
use self::rpc::{Client, RpcError};
use super::{Prepared, Profiler, Recorded, Settings, Take};
use crate::clock::Sampler;
use crate::{Config, Fault, Placement};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const BUSY_RETRY: Duration = Duration::from_millis(50);
/// An export may take minutes, but its server goes on answering pings. One that stops is frozen or gone.
const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(40);
/// What all targets' replies together may buffer while they wait for a reader.
const BUFFER_BUDGET: usize = 32 << 20;
const READERS_AT_ONCE: usize = 32;
/// Where a server is told to write until it is known to need a [`Handover`]. One that replies with its trace ignores
/// this. Any other gives itself away by failing, where with no folder named it would litter the job's own.
const NOWHERE: &str = "/dev/null";

pub struct Xla {
    placement: Placement,
    receive_window: u32,
    readers: Arc<Semaphore>,
    /// Only for a server on this host.
    temporary: Option<Place>,
    shared: Option<Place>,
    cleanup: TaskTracker,
}

impl Xla {
    pub fn new(config: &Config, cleanup: TaskTracker) -> Self {
        let Settings { shared_dir, logdir, .. } = &config.backends;
        let temporary = std::path::absolute(std::env::temp_dir()).ok().filter(|_| shared_dir.is_none());
        let share = (BUFFER_BUDGET / config.targets.len().max(1)).clamp(64 << 10, 4 << 20);
        Self {
            placement: config.placement,
            receive_window: share as u32,
            readers: Arc::new(Semaphore::new(READERS_AT_ONCE)),
            temporary: temporary.map(Location::Disk).map(Place::new),
            shared: shared_dir.clone().or(logdir.clone()).map(Place::new),
            cleanup,
        }
    }

    pub async fn prepare(&self, address: &Address) -> Result<Prepared, Fault> {
        let connected = timeout(ANSWER_TIMEOUT, Client::connect(address, self.receive_window)).await;
        let client =
            connected.map_err(|_| silent(address))?.map_err(|cause| not_listening(address, &cause))?;
        let may_share_clock = match self.placement {
            Placement::Host => client.is_local(),
            Placement::Kubernetes => true,
            Placement::BuiltIn => false,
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
        let profiler = Box::new(Server { client, handover, readers: self.readers.clone(), is_unmeasured });
        Ok(Prepared { profiler, clock, round_trip: sampler.round_trip() })
    }

    /// Proves, before the window, that a file which the server writes will reach us.
    async fn find_handover(&self, client: &Client) -> Result<(Option<Exchange>, Option<Handover>), Fault> {
        let mut causes = Vec::new();
        for place in self.temporary.iter().filter(|_| client.is_local()).chain(&self.shared) {
            let cause = match place.reserve(session_id(), &self.cleanup) {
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

struct Server {
    /// The connection that was prepared. It is never reopened: a new one might lead to a restarted process.
    client: Client,
    handover: Option<Handover>,
    readers: Arc<Semaphore>,
    is_unmeasured: bool,
}

#[async_trait::async_trait]
impl Profiler for Server {
    async fn record(self: Box<Self>, take: Take<'_>) -> Result<(Recorded, Vec<String>), Fault> {
        let Take { order, start, starts, duration, stopped, spool, received, .. } = take;
        let options = ProfileOptions {
            start_timestamp_ns: start.0.max(0).unsigned_abs(),
            duration_ms: millis(duration),
            ..options(&order.tracer)
        };
        let request = request(options, self.handover.as_ref());
        let address = self.client.address();
        let record = async {
            let body = loop {
                match self.client.start("Profile", &request).await {
                    // Nothing was recorded, so asking again before the start is still one attempt.
                    Err(error) if error.is_busy() && Instant::now() < starts => sleep(BUSY_RETRY / 10).await,
                    started => break started.map_err(|error| broken(address, &error))?,
                }
            };
            let _turn = self.readers.acquire().await;
            match &self.handover {
                None => reply::receive(body, spool.clone(), received, address).await,
                Some(handover) => reply::pick_up(body, handover, spool.clone(), received, address).await,
            }
        };
        let watch = async {
            let ends = starts.max(Instant::now()) + duration;
            tokio::select! {
                () = stopped => self.terminate(&request.session_id).await,
                () = sleep_until(ends) => {}
            }
            self.silence().await
        };
        let unmeasured =
            "the server does not tell its time, so the host's clock is trusted and the skew may be wrong";
        tokio::select! {
            recorded = record => Ok((recorded?, Vec::from_iter(self.is_unmeasured.then(|| unmeasured.into())))),
            fault = watch => Err(fault),
        }
    }
}

impl Server {
    async fn terminate(&self, session_id: &str) {
        let request = TerminateRequest { session_id: session_id.into() };
        if !matches!(timeout(ANSWER_TIMEOUT, self.client.call("Terminate", &request)).await, Ok(Ok(_))) {
            tracing::warn!(
                "{} did not confirm an early stop; it ends at the window's full length",
                self.client.address()
            );
        }
    }

    /// Completes if the server stops answering. Pings use new connections: gRPC hangs up on one that pings often.
    async fn silence(&self) -> Fault {
        let address = self.client.address();
        let mut last_answer = Instant::now();
        while last_answer.elapsed() < SILENCE_LIMIT {
            sleep(PING_EVERY).await;
            if let Ok(true) = timeout(ANSWER_TIMEOUT, Client::ping(address)).await {
                last_answer = Instant::now();
            }
        }
        let silence = human(SILENCE_LIMIT);
        let message = format!(
            "{address} gave no trace and has not answered for {silence}; its process is frozen or its host is cut off"
        );
        Fault::new(Outcome::TimedOut, message)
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

fn options(tracer: &Tracer) -> ProfileOptions {
    let setting = |(key, setting): (&String, &Setting)| {
        let value = match setting {
            Setting::Text(text) => setting::Value::StringValue(text.clone()),
            Setting::Bool(flag) => setting::Value::BoolValue(*flag),
            Setting::Int(number) => setting::Value::Int64Value(*number),
        };
        (key.clone(), profile_options::Setting { value: Some(value) })
    };
    ProfileOptions {
        version: 1,
        host_tracer_level: tracer.host_level(),
        device_tracer_level: tracer.device_level(),
        python_tracer_level: tracer.python_level(),
        enable_hlo_proto: tracer.hlo_protos(),
        include_dataset_ops: tracer.dataset_ops(),
        advanced_configuration: tracer.advanced.iter().map(setting).collect(),
        ..ProfileOptions::default()
    }
}

fn not_listening(address: &Address, cause: &io::Error) -> Fault {
    let port = address.port;
    let message = match cause.kind() {
        io::ErrorKind::ConnectionRefused => format!(
            "nothing listens on {address}; call jax.profiler.start_server({port}) in the job \
             (PyTorch/XLA: server = xp.start_server({port}))"
        ),
        _ => format!("cannot connect to {address}: {cause}; check the name and the network"),
    };
    Fault::new(Outcome::Unreachable, message)
}

fn no_handover(address: &Address, causes: &[String]) -> Fault {
    let tried = if causes.is_empty() { String::new() } else { format!(" ({})", causes.join("; ")) };
    Fault::failed(format!(
        "the server at {address} can only write its trace to a file, as PyTorch/XLA's does, and shares no folder \
         with us{tried}; run an agent on its host, or give --shared-dir a folder or gs:// prefix that both reach"
    ))
}

fn silent(address: &Address) -> Fault {
    let waited = human(ANSWER_TIMEOUT);
    Fault::new(
        Outcome::Unreachable,
        format!(
            "{address} did not answer in {waited}; check the firewall, and that the process is not frozen"
        ),
    )
}

fn busy(address: &Address) -> Fault {
    let message = format!(
        "another session holds the profiler at {address}: the job's own start_trace, XProf, or another sliceprof; \
         capture again when it ends"
    );
    Fault::new(Outcome::Busy, message)
}

/// A Profile call that failed after the profiler had been found ready.
fn broken(address: &Address, error: &RpcError) -> Fault {
    match error {
        _ if error.is_busy() => busy(address),
        RpcError::Status { message, .. } if message.contains("No trace event") => {
            Fault::new(Outcome::Empty, crate::inspect::EMPTY)
        }
        RpcError::Status { code, message }
            if *code == tonic::Code::ResourceExhausted
                || message.to_ascii_lowercase().contains("serializ") =>
        {
            reply::too_large(message)
        }
        RpcError::Status { code: tonic::Code::Unavailable | tonic::Code::Cancelled, .. }
        | RpcError::Transport(_) => Fault::new(
            Outcome::Lost,
            format!(
                "{address} went away before it gave its trace ({error}); the process exited, restarted or was preempted"
            ),
        ),
        RpcError::Status { message, .. } => Fault::failed(format!(
            "the profiler at {address} failed: {message}; check the tracer options and the job's log"
        )),
    }
}
