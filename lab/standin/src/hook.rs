//! A stand-in for the hook of one rank, which speaks to a real agent as `python/sliceprof/hook/link.py` does.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, interval};

/// It is also how often a real hook speaks when it has nothing to say.
const STEP_TIME: Duration = Duration::from_millis(500);

pub struct Rank {
    pub rank: u32,
    pub size: u32,
    pub port: u16,
    /// In a hang, this rank blocks in a read and the others wait for it.
    pub culprit: u32,
    pub is_hung: watch::Receiver<bool>,
}

impl Rank {
    pub async fn run(self, stream: UnixStream) -> anyhow::Result<()> {
        let (reader, mut writer) = stream.into_split();
        let (mut requests, mut ticks) = (BufReader::new(reader).lines(), interval(STEP_TIME));
        let (began, mut active, mut step) = (Instant::now(), Instant::now(), 0);
        let Self { rank, size, port, .. } = self;
        let mut message = json!({ "pid": std::process::id(), "rank": rank, "size": size, "port": port, "is_helper": false });
        loop {
            writer.write_all(format!("{message}\n").as_bytes()).await?;
            message = tokio::select! {
                now = ticks.tick() => {
                    let mut steps = Vec::new();
                    if !*self.is_hung.borrow() {
                        steps.push((step, nanos(now - began), nanos(STEP_TIME)));
                        (active, step) = (now, step + 1);
                    }
                    json!({ "notice": "progress", "source": 1, "steps": steps, "idle_ns": nanos(active.elapsed()), "queued": 0 })
                }
                request = requests.next_line() => {
                    let Some(request) = request? else { return Ok(()) };
                    let request: Value = serde_json::from_str(&request)?;
                    let reply = if request["ask"] == "stacks" { self.stacks() } else { Value::Null };
                    json!({ "id": request["id"], "reply": reply })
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

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}
