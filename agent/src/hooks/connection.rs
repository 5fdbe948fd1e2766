//! One hook's connection, from its hello to its process's end.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, test_kill_process};
use sliceprof_core::ledger::Pause;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::hook::{AskError, End, Hook};
use super::message::{Notice, Request};
use super::{gateway, own_trace, step_reports};
use crate::agent::Agent;

const MAX_LINE: usize = 16 << 20;
const READ_BYTES: usize = 16 << 10;
const MAX_REQUESTS: usize = 32;
const LIFE_POLL: Duration = Duration::from_secs(1);

pub async fn serve(agent: Arc<Agent>, stream: UnixStream) {
    // The process may be in a PID namespace of its own, and the kernel knows its number in ours.
    let peer = stream.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
    let (reader, mut writer) = stream.into_split();
    let mut lines = Lines { socket: reader.as_ref(), unread: Vec::new(), descriptor: None };
    let Some(Ok(hello)) = lines.next().await.map(|line| serde_json::from_slice(&line)) else { return };
    let (requests, mut unsent) = mpsc::channel::<Request>(MAX_REQUESTS);
    let mut hook = Hook::new(hello, requests);
    hook.pid = peer.map_or(hook.pid, |pid| pid.as_raw_nonzero().get().unsigned_abs());
    let hook = Arc::new(hook);
    crate::backend::stacks::allow_reading(&hook);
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
                Ok(notice) => take(&hook, notice, &mut lines.descriptor),
                Err(cause) => {
                    tracing::debug!("ignored a line from the hook of process {}: {cause}", hook.pid)
                }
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
        () = gateway::serve_forever(&agent, &hook) => {}
        () = own_trace::serve_forever(&agent, &hook) => {}
        () = step_reports::send_forever(&agent, &hook) => {}
    }
    drop(unsent);
    hook.mark_ended();
    agent.hooks.changed.notify_one();
}

fn take(hook: &Hook, notice: Notice, descriptor: &mut Option<OwnedFd>) {
    match notice {
        Notice::Reply { id, reply, error } => {
            if let Some(waiter) = hook.state.lock().waiting.remove(&id) {
                let _ = waiter.send(error.map_or(Ok(reply), |error| Err(AskError::Failed(error))));
            }
        }
        Notice::Progress(report) => {
            let pace = hook.steps.lock().take(report);
            hook.has_steps.notify_one();
            if let Some(pace) = pace {
                hook.tell(pace);
            }
        }
        Notice::Pause { age_ns, duration_ns, place, is_wait } => {
            let (age, duration) = (Duration::from_nanos(age_ns), Duration::from_nanos(duration_ns));
            hook.add_pause(Pause { age, duration, place, is_wait });
        }
        Notice::Server => hook.state.lock().server = descriptor.take(),
        Notice::Tracing { is_on } => drop(hook.tracing.send_replace(is_on)),
        Notice::Exit { error } => hook.state.lock().exit = Some(error.map_or(End::Orderly, End::Failed)),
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
