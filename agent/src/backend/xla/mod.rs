//! XLA's profiler server, which JAX, PyTorch/XLA and TensorFlow all embed.

mod monitor;
mod reply;
mod rpc;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::spec::{Setting, Tracer};
use sliceprof_core::time::{human, millis};
use sliceprof_core::{Address, ClockOffset, Exchange, Outcome};
use sliceprof_proto::xla::profile_options::{self, DeviceType, setting};
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest, TerminateRequest};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use self::monitor::monitor;
use self::rpc::{Client, RpcError};
use super::{Prepared, Profiler, Recorded, Take};
use crate::clock::{Sampler, host_now};
use crate::{Config, Fault, Placement};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A session that we have just cancelled, or another client's clock probe, lets go within this.
const BUSY_PATIENCE: Duration = Duration::from_millis(250);
const BUSY_RETRY: Duration = Duration::from_millis(50);
/// An export may take minutes, but its server goes on answering pings. One that stops is frozen or gone.
const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(40);
/// What all targets' replies together may buffer while they wait for a reader.
const BUFFER_BUDGET: usize = 32 << 20;
const READERS_AT_ONCE: usize = 32;

pub struct Xla {
    placement: Placement,
    receive_window: u32,
    readers: Arc<Semaphore>,
}

impl Xla {
    pub fn new(config: &Config) -> Self {
        let share = (BUFFER_BUDGET / config.targets.len().max(1)).clamp(64 << 10, 4 << 20);
        Self {
            placement: config.placement,
            receive_window: share as u32,
            readers: Arc::new(Semaphore::new(READERS_AT_ONCE)),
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

        let mut sampler = Sampler::new();
        let clock = loop {
            let Some(exchange) = probe(&client).await? else { break ClockOffset::default() };
            sampler.add(exchange);
            let estimate = sampler.estimate();
            if may_share_clock && estimate.is_some_and(ClockOffset::may_be_zero) {
                break ClockOffset::default();
            } else if !sampler.wants_more() {
                break estimate.unwrap_or_default().or_trust_host();
            }
        };
        let is_unmeasured = !may_share_clock && sampler.estimate().is_none();
        let profiler = Box::new(Server { client, readers: self.readers.clone(), is_unmeasured });
        Ok(Prepared { profiler, clock, round_trip: sampler.round_trip() })
    }
}

/// A zero-length session with every tracer off: it shows that the profiler is free, and carries its clock.
async fn probe(client: &Client) -> Result<Option<Exchange>, Fault> {
    let options =
        ProfileOptions { version: 1, device_type: DeviceType::Cpu.into(), ..ProfileOptions::default() };
    let give_up = Instant::now() + BUSY_PATIENCE;
    loop {
        let request = request(options.clone());
        let sent = host_now().0;
        let answer = timeout(ANSWER_TIMEOUT, client.call("Profile", &request)).await;
        let received = host_now().0;
        let address = client.address();
        match answer.map_err(|_| silent(address))? {
            Ok(body) => {
                let (start, stop) = reply::times(&body);
                return Ok(start.map(|start| Exchange {
                    sent,
                    arrived: start.0,
                    left: stop.unwrap_or(start).0,
                    received,
                }));
            }
            Err(error) if error.is_busy() && Instant::now() < give_up => sleep(BUSY_RETRY).await,
            Err(error) if error.is_busy() => return Err(busy(address)),
            // Older servers report a session with no events as an error.
            Err(RpcError::Status { code: tonic::Code::Unavailable, .. }) => return Ok(None),
            Err(RpcError::Status { code, message }) if code != tonic::Code::Unimplemented => {
                return Err(Fault::failed(format!(
                    "the profiler at {address} refused a session: {message}; see the job's log"
                )));
            }
            Err(error) => {
                let message = format!(
                    "{address} answers, but not as a profiler server ({error}); check the port, or for a Pathways job use --backend pathways"
                );
                return Err(Fault::new(Outcome::Unreachable, message));
            }
        }
    }
}

struct Server {
    /// The connection that was prepared. It is never reopened: a new one might lead to a restarted process.
    client: Client,
    readers: Arc<Semaphore>,
    is_unmeasured: bool,
}

#[async_trait::async_trait]
impl Profiler for Server {
    async fn record(self: Box<Self>, take: Take<'_>) -> Result<(Recorded, Vec<String>), Fault> {
        let Take { order, start, starts, duration, stopped, spool, received, .. } = take;
        let request = request(ProfileOptions {
            start_timestamp_ns: start.0.max(0).unsigned_abs(),
            duration_ms: millis(duration),
            ..options(&order.tracer)
        });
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
            reply::receive(body, spool.clone(), received, address).await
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

fn request(options: ProfileOptions) -> ProfileRequest {
    // Always a fresh id: a Terminate that comes too late would empty the next session with the same one.
    let session_id = format!("sliceprof-{:016x}", rand::random::<u64>());
    ProfileRequest { duration_ms: options.duration_ms, opts: Some(options), session_id, emit_xspace: true }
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
