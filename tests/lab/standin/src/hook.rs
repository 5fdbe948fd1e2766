//! Stand-ins for the hooks of many ranks, which speak to real agents as `python/sliceprof/hook/link.py` does.
//!
//! They have a process of their own: among thousands of busy agents they would answer too late, and count as silent.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Map, Value, json};
use sliceprof_core::Address;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval};

/// A real hook speaks more often, but to an agent that has a host to itself.
const STEP_TIME: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// As for `standin swarm --hooked`, whose sockets must exist
    #[arg(long)]
    state_dir: PathBuf,
    #[arg(long)]
    addresses: String,
    #[arg(long, default_value_t = 0)]
    first_rank: u32,
    #[arg(long)]
    size: Option<u32>,
    /// The rank that hangs the job at SIGUSR1
    #[arg(long)]
    culprit: u32,
    /// The ranks have met, and lend their agents a store
    #[arg(long)]
    store: bool,
}

pub fn socket(state_dir: &Path, rank: u32) -> PathBuf {
    state_dir.join(format!("{rank}.sock"))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let addresses = Address::parse_list(&args.addresses)?;
    let size = args.size.unwrap_or(addresses.len().try_into()?);
    let (mut hang_signal, (hang, is_hung)) = (signal(SignalKind::user_defined1())?, watch::channel(false));
    tokio::spawn(async move { hang.send_replace(hang_signal.recv().await.is_some()) });

    let mut ranks = JoinSet::new();
    let store = Arc::default();
    for (rank, Address { port, .. }) in (args.first_rank..).zip(addresses) {
        if args.store {
            let agent = UnixStream::connect(socket(&args.state_dir, rank)).await?;
            ranks.spawn(lend_store(agent, rank, size, Arc::clone(&store)));
        }
        let stream = UnixStream::connect(socket(&args.state_dir, rank)).await?;
        ranks.spawn(
            Rank { rank, size, port, has_store: args.store, culprit: args.culprit, is_hung: is_hung.clone() }
                .run(stream),
        );
    }
    while let Some(ended) = ranks.join_next().await {
        ended??;
    }
    Ok(())
}

/// As `python/sliceprof/hook/rendezvous.py` does.
async fn lend_store(
    agent: UnixStream,
    rank: u32,
    size: u32,
    store: Arc<Mutex<Map<String, Value>>>,
) -> anyhow::Result<()> {
    let (reader, mut writer) = agent.into_split();
    let mut requests = BufReader::new(reader).lines();
    let mut message = json!({ "notice": "store", "rank": rank, "size": size, "host": "127.0.0.1" });
    while writer.write_all(format!("{message}\n").as_bytes()).await.is_ok()
        && let Some(request) = requests.next_line().await?
    {
        let (request, mut store): (Value, _) = (serde_json::from_str(&request)?, store.lock());
        store.extend(request["put"].as_str().map(|key| (key.into(), request["value"].clone())));
        let get = |key: &Value| store.get(key.as_str()?).cloned();
        message =
            json!({ "reply": request["get"].as_array().map(|keys| Vec::from_iter(keys.iter().map(get))) });
    }
    Ok(())
}

struct Rank {
    rank: u32,
    size: u32,
    port: u16,
    has_store: bool,
    /// In a hang, this rank blocks in a read and the others wait for it.
    culprit: u32,
    is_hung: watch::Receiver<bool>,
}

impl Rank {
    async fn run(self, stream: UnixStream) -> anyhow::Result<()> {
        let (reader, mut writer) = stream.into_split();
        let (mut requests, mut ticks) = (BufReader::new(reader).lines(), interval(STEP_TIME));
        let (began, mut active, mut step) = (Instant::now(), Instant::now(), 0);
        let Self { rank, size, port, .. } = self;
        let mut message = json!({ "pid": std::process::id(), "rank": rank, "size": size, "platform": "tpu", "is_helper": false, "has_store": self.has_store });
        loop {
            writer.write_all(format!("{message}\n").as_bytes()).await?;
            message = tokio::select! {
                now = ticks.tick() => {
                    let mut started = None;
                    if !*self.is_hung.borrow() {
                        (active, step, started) = (now, step + 1, Some((step + 1, nanos(now - began))));
                    }
                    let look = json!({
                        "at_ns": nanos(now - began), "active_ns": nanos(active - began), "source": 1, "step": step, "started": started
                    });
                    json!({ "notice": "looks", "looks": [look] })
                }
                request = requests.next_line() => {
                    let Some(request) = request? else { return Ok(()) };
                    let request: Value = serde_json::from_str(&request)?;
                    if request["ask"] == "serve" {
                        hand_over(writer.as_ref(), TcpStream::connect(("127.0.0.1", port)).await?)?;
                    }
                    let reply = if request["ask"] == "stacks" { self.stacks() } else { Value::Null };
                    json!({ "notice": "reply", "id": request["id"], "reply": reply })
                }
            };
        }
    }

    /// As many threads and frames as a trainer has, with its input, checkpoint and metrics threads.
    fn stacks(&self) -> Value {
        let frame = |function: &str, file: &str, line: u32| json!({ "function": function, "file": file, "line": line });
        let callers = |depth: u32| {
            (0..depth).map(move |n| {
                frame(&format!("caller_{n}"), "/usr/lib/python3/site-packages/trainer/loop.py", 100 + n)
            })
        };
        let (top, activity) = match self.rank == self.culprit {
            true => (frame("read_shard", "/app/input.py", 41), "outside_jax"),
            false => (frame("train_loop", "/app/train.py", 212), "waiting_on_jax"),
        };
        let frames = Vec::from_iter([top].into_iter().chain(callers(20)));
        let stepping =
            json!({ "name": "MainThread", "is_stepping": true, "activity": activity, "frames": frames });
        let helper = |n: u32| json!({ "name": format!("worker_{n}"), "activity": "waiting_on_thread", "frames": Vec::from_iter(callers(6)) });
        json!({ "platform": "tpu", "threads": Vec::from_iter([stepping].into_iter().chain((0..7).map(helper))) })
    }
}

fn hand_over(agent: &UnixStream, server: TcpStream) -> rustix::io::Result<usize> {
    let (descriptors, mut space) =
        ([server.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(agent, &[IoSlice::new(b"{\"notice\": \"server\"}\n")], &mut control, SendFlags::empty())
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}
