//! One hook's connection: lines of JSON, which python/sliceprof/hook/link.py describes.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::Deserialize;
use serde_json::Value;
use sliceprof_core::monitor::Pause;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::hook::{AskError, End, Hook};
use super::steps::Report;
use super::{own_trace, step_reports};
use crate::agent::Agent;

const MAX_LINE: u64 = 16 << 20;
const MAX_REQUESTS: usize = 32;
const LIFE_POLL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(tag = "notice", rename_all = "snake_case")]
enum Notice {
    Progress(Report),
    Pause {
        age_ns: u64,
        duration_ns: u64,
        place: String,
        #[serde(default)]
        is_wait: bool,
    },
    /// Its profiler server has left its port to the job.
    Moved {
        port: u16,
    },
    /// It begins or ends a trace of its own.
    Tracing {
        is_on: bool,
    },
    Exit {
        error: Option<String>,
    },
}

#[derive(Deserialize)]
struct Reply {
    id: u64,
    #[serde(default)]
    reply: Value,
    error: Option<String>,
}

pub async fn serve(agent: Arc<Agent>, stream: UnixStream) {
    // The process may be in a PID namespace of its own, and the kernel knows its number in ours.
    let peer = stream.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let Some(Ok(hello)) = read_line(&mut reader).await.map(|line| serde_json::from_slice(&line)) else {
        return;
    };
    let (requests, mut unsent) = mpsc::channel::<String>(MAX_REQUESTS);
    let mut hook = Hook::new(hello, requests);
    hook.pid = peer.map_or(hook.pid, |pid| pid.as_raw_nonzero().get().unsigned_abs());
    let hook = Arc::new(hook);
    crate::backend::stacks::allow_reading(&hook);
    agent.hooks.all.lock().push(hook.clone());
    agent.hooks.changed.notify_one();

    let write = async {
        while let Some(request) = unsent.recv().await {
            // What the process said before it went is still to be read.
            let _ = writer.write_all(request.as_bytes()).await;
        }
    };
    let read = async {
        while let Some(line) = read_line(&mut reader).await {
            hook.state.lock().heard = Instant::now();
            if let Err(cause) = take(&agent, &hook, &line) {
                tracing::debug!("ignored a line from the hook of process {}: {cause}", hook.pid);
            }
        }
    };
    // A child that C code forked keeps the connection open after its parent's death.
    let died = async {
        while peer.is_none_or(|pid| test_kill_process(pid) != Err(Errno::SRCH)) {
            sleep(LIFE_POLL).await;
        }
        sleep(LIFE_POLL).await;
    };
    tokio::select! {
        () = write => {}
        () = read => {}
        () = died => {}
        () = own_trace::serve_forever(&agent, &hook) => {}
        () = step_reports::send_forever(&agent, &hook) => {}
    }
    drop(unsent);
    hook.mark_ended();
    agent.hooks.changed.notify_one();
}

async fn read_line(reader: &mut BufReader<OwnedReadHalf>) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    (reader.take(MAX_LINE).read_until(b'\n', &mut line).await.ok()? > 0).then_some(line)
}

fn take(agent: &Agent, hook: &Hook, line: &[u8]) -> serde_json::Result<()> {
    if line.starts_with(b"{\"id\"") {
        let Reply { id, reply, error } = serde_json::from_slice(line)?;
        if let Some(waiter) = hook.state.lock().waiting.remove(&id) {
            let _ = waiter.send(error.map_or(Ok(reply), |error| Err(AskError::Failed(error))));
        }
        return Ok(());
    }
    match serde_json::from_slice(line)? {
        Notice::Progress(report) => {
            let pace = hook.steps.lock().take(report);
            hook.has_steps.notify_one();
            if let Some(pace) = pace {
                hook.tell("pace", pace);
            }
        }
        Notice::Pause { age_ns, duration_ns, place, is_wait } => {
            let (age, duration) = (Duration::from_nanos(age_ns), Duration::from_nanos(duration_ns));
            hook.add_pause(Pause { age, duration, place, is_wait });
        }
        Notice::Moved { port } => {
            hook.state.lock().port = Some(port);
            agent.hooks.changed.notify_one();
        }
        Notice::Tracing { is_on } => drop(hook.tracing.send_replace(is_on)),
        Notice::Exit { error } => hook.state.lock().exit = Some(error.map_or(End::Orderly, End::Failed)),
    }
    Ok(())
}
