//! One hook's connection, from its hello to its process's end.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use sliceprof_core::ledger::Stage;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::hook::{AskError, Hook};
use super::message::{Hello, Notice, Request};
use super::watched::Watched;
use super::{Hooks, JobEvent, Rendezvous, gateway, own_trace};
use crate::agent::Agent;

const MAX_LINE: usize = 16 << 20;
/// How long to wait for a process's `Exit` notice, which comes on another connection than `Leaving`.
const LAST_WORDS: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(2);
const READ_BYTES: usize = 16 << 10;
const MAX_REQUESTS: usize = 32;

pub async fn serve(agent: Arc<Agent>, stream: UnixStream) {
    // The process may be in a PID namespace of its own, and the kernel knows its number in ours.
    let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()?.try_into().ok()).filter(|pid| *pid > 0);
    let mut lines = Lines { socket: &stream, unread: Vec::new(), descriptor: None };
    let Some(first) = lines.next().await else { return };
    let Lines { unread, .. } = lines;
    match serde_json::from_slice(&first) {
        Ok(Notice::Store { rank, size, host }) => {
            return agent.hooks.events.send(JobEvent::Met(Rendezvous::new(rank, size, host, stream)));
        }
        Ok(Notice::Leaving) => return agent.hooks.see_off(pid, stream).await,
        _ => {}
    }
    let (watched, (reader, writer)) = (Arc::new(Watched::new(pid)), stream.into_split());
    let mut lines = Lines { socket: reader.as_ref(), unread: [first, unread].concat(), descriptor: None };
    let mut hook = None;
    let converse = async {
        let (hello, is_tracing) = wait_for_hello(&agent, &watched, &mut lines).await?;
        watched.start_meter();
        let (requests, unsent) = mpsc::channel(MAX_REQUESTS);
        let mut new = Hook::new(hello, watched.clone(), requests);
        new.pid = pid.unwrap_or(new.pid);
        new.tracing.send_replace(is_tracing);
        serve_hook(&agent, hook.insert(Arc::new(new)), &mut lines, writer, unsent).await;
        Some(())
    };
    // A child that C code forked keeps the connection open after its parent's death.
    tokio::select! {
        biased;
        _ = converse => {}
        () = watched.outlive(None) => {}
    }
    watched.find_end().await;
    hook.inspect(|hook| hook.state.lock().waiting.clear());
    agent.hooks.changed.notify_one();
    agent.hooks.has_news.notify_one();
}

/// Also says whether the job has begun a trace of its own by then.
async fn wait_for_hello(
    agent: &Agent,
    watched: &Arc<Watched>,
    lines: &mut Lines<'_>,
) -> Option<(Hello, bool)> {
    let mut is_tracing = false;
    loop {
        let line = lines.next().await?;
        match serde_json::from_slice(&line) {
            Ok(Notice::Joining { rank, size, waits_in }) => {
                watched.set_stage(Stage::Joining { rank, size, waits_in });
                let mut joining = agent.hooks.joining.lock();
                joining.retain(|other| !other.is_over() && !Arc::ptr_eq(other, watched));
                joining.push(watched.clone());
            }
            Ok(Notice::Exit { kind, what }) => watched.note_exit(kind, what),
            Ok(Notice::Tracing { is_on }) => is_tracing = is_on,
            _ => match serde_json::from_slice(&line) {
                Ok(hello) => return Some((hello, is_tracing)),
                // Each part of the hook speaks from the moment that it is installed.
                Err(_) => continue,
            },
        }
        agent.hooks.has_news.notify_one();
    }
}

async fn serve_hook(
    agent: &Agent,
    hook: &Arc<Hook>,
    lines: &mut Lines<'_>,
    mut writer: OwnedWriteHalf,
    mut unsent: mpsc::Receiver<Request>,
) {
    crate::backend::stacks::allow_reading(hook);
    agent.hooks.all.lock().push(hook.clone());
    agent.hooks.changed.notify_one();
    let write = async {
        while let Some(Ok(request)) = unsent.recv().await.map(|request| serde_json::to_string(&request)) {
            // What the process said before it went is still to be read.
            let _ = writer.write_all((request + "\n").as_bytes()).await;
        }
    };
    let read = async {
        while let Some(line) = lines.next().await {
            hook.state.lock().heard = Instant::now();
            match serde_json::from_slice(&line) {
                Ok(notice) => take(agent, hook, notice, &mut lines.descriptor),
                Err(cause) => {
                    tracing::debug!("ignored a line from the hook of process {}: {cause}", hook.pid)
                }
            }
        }
    };
    tokio::select! {
        () = write => {}
        () = read => {}
        () = gateway::serve_forever(agent, hook) => {}
        () = own_trace::serve_forever(agent, hook) => {}
    }
}

fn take(agent: &Agent, hook: &Hook, notice: Notice, descriptor: &mut Option<OwnedFd>) {
    match notice {
        Notice::Reply { id, reply, error } => {
            if let Some(waiter) = hook.state.lock().waiting.remove(&id) {
                let _ = waiter.send(error.map_or(Ok(reply), |error| Err(AskError::Failed(error))));
            }
        }
        Notice::Joining { .. } | Notice::Store { .. } | Notice::Leaving => {}
        Notice::Looks { looks } => hook.watched.look(looks, agent.hooks.stall_after()),
        Notice::Server => hook.state.lock().server = descriptor.take(),
        Notice::Tracing { is_on } => drop(hook.tracing.send_replace(is_on)),
        Notice::Exit { kind, what } => {
            hook.watched.note_exit(kind, what);
            agent.hooks.has_news.notify_one();
        }
    }
}

/// A buffered reader would drop a descriptor that comes with a line.
struct Lines<'a> {
    socket: &'a UnixStream,
    unread: Vec<u8>,
    descriptor: Option<OwnedFd>,
}

impl Lines<'_> {
    async fn next(&mut self) -> Option<Vec<u8>> {
        let (socket, mut searched) = (self.socket, 0);
        while self.unread.len() < MAX_LINE {
            if let Some(end) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                return Some(self.unread.drain(..=searched + end).collect());
            }
            searched = self.unread.len();
            socket.async_io(Interest::READABLE, || self.receive()).await.ok().filter(|count| *count > 0)?;
        }
        None
    }

    fn receive(&mut self) -> io::Result<usize> {
        let (mut bytes, mut space) =
            ([0; READ_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
            self.descriptor = descriptors.next();
        }
        self.unread.extend(&bytes[..received.bytes]);
        Ok(received.bytes)
    }
}

impl Hooks {
    async fn see_off(&self, pid: Option<u32>, connection: UnixStream) {
        let Some((watched, _)) = self.reported().into_iter().find(|(watched, _)| watched.pid == pid) else {
            return;
        };
        let has_spoken = async {
            while watched.exit().is_none() {
                sleep(POLL).await;
            }
        };
        if self.command.get().is_none_or(|command| !Arc::ptr_eq(command, &watched)) {
            let _ = timeout(LAST_WORDS, has_spoken).await;
            self.events.send(JobEvent::Leaving(connection));
        }
    }
}
