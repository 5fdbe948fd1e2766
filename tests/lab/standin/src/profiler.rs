//! A profiler server that behaves as XLA's does, until it is told to misbehave.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use prost::Message;
use serde_json::json;
use sliceprof_core::HostInstant;
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest};
use sliceprof_trace::wire;
use sliceprof_trace::xspace::MAX_BYTES;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;

use crate::trace::{self, Shape};

const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;

#[derive(Clone, clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 1)]
    count: usize,
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    #[arg(long)]
    fault: Option<Fault>,
    /// Write traces where they are asked for. Otherwise it acts as a server on another host's disk
    #[arg(long)]
    shares_disk: bool,
    /// How long the export takes
    #[arg(long, default_value_t = 0)]
    export_ms: u64,
    /// The rate of its events. Only a sample is sent at that size; a window is too large if it would be
    #[arg(long, default_value_t = 0)]
    mib_per_second: u64,
    /// Start this long after the time asked for
    #[arg(long, default_value_t = 0)]
    late_ms: u64,
    #[command(flatten)]
    shape: Shape,
}

/// Faults spare the sessions that come before a window: the zero-length probe, and the sample of its rate.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Fault {
    Empty,
    /// Only the first window comes back empty
    EmptyOnce,
    /// Windows under 400 ms come back empty, as if they fell between two bursts of steps
    EmptyIfShort,
    /// Never gives the trace
    Hang,
    Corrupt,
    /// The trace is over 2 GiB. As XLA's does, the server aborts in its reply, or writes an empty file
    Oversize,
    IgnoreStart,
}

struct Server {
    args: Args,
    /// The session lock. It counts the windows recorded.
    session: Mutex<u32>,
    terminated: Notify,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut listeners = Vec::new();
    for _ in 0..args.count {
        listeners.push(TcpListener::bind((args.host.as_str(), 0)).await?);
    }
    let addresses: Vec<_> = listeners
        .iter()
        .map(|listener| Ok(listener.local_addr()?.to_string()))
        .collect::<anyhow::Result<_>>()?;
    println!("{}", addresses.join(","));
    let accept = async |listener: TcpListener| -> anyhow::Result<()> {
        let server =
            Arc::new(Server { args: args.clone(), session: Mutex::new(0), terminated: Notify::new() });
        loop {
            tokio::spawn(serve(server.clone(), listener.accept().await?.0));
        }
    };
    futures::future::try_join_all(listeners.into_iter().map(accept)).await.map(drop)
}

async fn serve(server: Arc<Server>, socket: TcpStream) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let mut connection = h2::server::handshake(socket).await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(answer(server.clone(), request, respond));
    }
    Ok(())
}

async fn answer(
    server: Arc<Server>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> anyhow::Result<()> {
    let (head, mut body) = request.into_parts();
    let mut message = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        message.extend(chunk);
    }
    let response = || Response::builder().header("content-type", "application/grpc");
    let answered = match head.uri.path().rsplit('/').next() {
        // As JAX 0.9 answers the malformed call by which sliceprof dates a server.
        Some("GetSnapshot") => Err((INTERNAL, "")),
        Some("Terminate") => {
            server.terminated.notify_waiters();
            Ok(Vec::new())
        }
        Some("Profile") => {
            let request = ProfileRequest::decode(message.get(5..).context("no message")?)?;
            tokio::select! {
                answered = server.profile(&request) => answered,
                _ = std::future::poll_fn(|cx| respond.poll_reset(cx)) => {
                    log("cancelled", &request.opts.clone().unwrap_or_default());
                    return Ok(());
                }
            }
        }
        _ => Err((UNIMPLEMENTED, "")),
    };
    match answered {
        Ok(message) => send(respond.send_response(response().body(())?, false)?, framed(message)),
        Err((code, text)) => {
            let failed = response().header("grpc-status", code).header("grpc-message", text);
            Ok(respond.send_response(failed.body(())?, true).map(drop)?)
        }
    }
}

impl Server {
    /// The reply's message, or a gRPC status.
    async fn profile(&self, request: &ProfileRequest) -> Result<Vec<Bytes>, (u16, &'static str)> {
        let unwritable = (INTERNAL, "No such file or directory");
        if !request.emit_xspace && !self.args.shares_disk {
            return Err(unwritable);
        }
        let mut windows =
            self.session.try_lock().map_err(|_| (INTERNAL, "Another profiling session active."))?;
        let xspace = self.record(&request.opts.clone().unwrap_or_default(), &mut windows).await;
        let xspace = xspace.filter(|xspace| size(xspace) <= MAX_BYTES);
        if request.emit_xspace {
            return Ok(xspace_field(xspace.unwrap_or_else(|| std::process::abort())));
        }
        let folder = Path::new(&request.repository_root).join(&request.session_id);
        let write = || {
            fs::create_dir_all(&folder)?;
            let mut file = File::create(folder.join(format!("{}.xplane.pb", request.host_name)))?;
            xspace.iter().flatten().try_for_each(|piece| file.write_all(piece))
        };
        write().map(|()| Vec::new()).map_err(|_| unwritable)
    }

    /// `None` for a trace that is too large.
    async fn record(&self, options: &ProfileOptions, windows: &mut u32) -> Option<Vec<Bytes>> {
        let notional_bytes = self.args.mib_per_second * options.duration_ms * (1 << 20) / 1000;
        if options.duration_ms == 0 || options.start_timestamp_ns == 0 {
            let now = now_ns();
            if self.args.count == 1 {
                log(if options.duration_ms == 0 { "probe" } else { "sample" }, options);
            }
            return Some([trace::bare(now, now)].into_iter().chain(trace::filler(notional_bytes)).collect());
        }
        *windows += 1;
        log("window", options);
        let (fault, terminated) = (self.args.fault, self.terminated.notified());
        if fault != Some(Fault::IgnoreStart) {
            sleep(Duration::from_nanos(
                options.start_timestamp_ns.saturating_sub(now_ns()) + self.args.late_ms * 1_000_000,
            ))
            .await;
        }
        let start = now_ns();
        let _ = tokio::time::timeout(Duration::from_millis(options.duration_ms), terminated).await;
        let stop = now_ns();
        sleep(Duration::from_millis(self.args.export_ms)).await;

        let mut xspace = self.args.shape.xspace(start, stop);
        match fault {
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Empty) => xspace = vec![trace::bare(start, stop)],
            Some(Fault::EmptyOnce) if *windows == 1 => xspace = vec![trace::bare(start, stop)],
            Some(Fault::EmptyIfShort) if options.duration_ms < 400 => xspace = vec![trace::bare(start, stop)],
            Some(Fault::Corrupt) => xspace.push(Bytes::from_static(b"\x0a\xef\xbf\xbd\x01")),
            Some(Fault::Oversize) => return None,
            _ => {}
        }
        (notional_bytes <= MAX_BYTES).then_some(xspace)
    }
}

fn size(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

fn xspace_field(mut xspace: Vec<Bytes>) -> Vec<Bytes> {
    xspace.insert(0, wire::header(8, size(&xspace)).into());
    xspace
}

fn framed(mut message: Vec<Bytes>) -> Vec<Bytes> {
    message.insert(0, [&[0][..], &(size(&message) as u32).to_be_bytes()].concat().into());
    message
}

fn send(mut stream: SendStream<Bytes>, pieces: Vec<Bytes>) -> anyhow::Result<()> {
    // The pieces share their memory, so queueing them all costs nothing.
    for piece in pieces {
        stream.send_data(piece, false)?;
    }
    Ok(stream.send_trailers(HeaderMap::from_iter([("grpc-status".try_into()?, 0.into())]))?)
}

fn now_ns() -> u64 {
    HostInstant::from(SystemTime::now()).0.unsigned_abs()
}

fn log(call: &str, options: &ProfileOptions) {
    let advanced = options
        .advanced_configuration
        .iter()
        .map(|(key, setting)| (key.clone(), json!(format!("{:?}", setting.value))));
    let line = json!({
        "call": call,
        "at_ns": now_ns(),
        "version": options.version,
        "start_ns": options.start_timestamp_ns,
        "duration_ms": options.duration_ms,
        "levels": [options.host_tracer_level, options.device_tracer_level, options.python_tracer_level],
        "hlo_protos": options.enable_hlo_proto,
        "dataset_ops": options.include_dataset_ops,
        "advanced": serde_json::Map::from_iter(advanced),
    });
    println!("{line}");
}
