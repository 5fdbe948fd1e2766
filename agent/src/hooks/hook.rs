//! One hooked process, as the agent knows it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sliceprof_core::Address;
use sliceprof_core::ledger::{End, Reading};
use tokio::sync::{RwLock, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::message::{Ask, Hello, Request};
use super::watched::Watched;

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("the hook did not answer in time")]
    Silent,
    #[error("the process has ended")]
    Ended,
    #[error("the hook failed: {0}")]
    Failed(String),
}

pub(super) type Answer = Result<Value, AskError>;

pub struct Hook {
    /// In the agent's PID namespace, and in its own.
    pub pid: u32,
    pub(super) own_pid: u32,
    pub rank: u32,
    pub size: u32,
    pub(super) slice: Option<u32>,
    pub platform: String,
    pub has_server: bool,
    pub has_kineto: bool,
    pub(super) is_helper: bool,
    pub(super) has_store: bool,
    /// Cancelled once its profiler should be served. A helper's is served only if it turns out to be the job.
    pub(super) needs_port: CancellationToken,
    /// Read by each call that may hold its profiler, and written while the job has that itself.
    pub(super) profiler: RwLock<()>,
    pub(super) connected: Instant,
    pub(super) state: Mutex<State>,
    pub(super) watched: Arc<Watched>,
    pub(super) is_target: AtomicBool,
    /// Another process had its rank, so it is no part of the job.
    pub(super) was_passed_over: AtomicBool,
    /// It is taking a trace of its own, or waiting to.
    pub(super) tracing: watch::Sender<bool>,
    requests: mpsc::Sender<Request>,
    next_id: AtomicU64,
}

pub(super) struct State {
    pub port: Option<u16>,
    /// The connection to its profiler server, until the gateway takes it.
    pub server: Option<OwnedFd>,
    pub heard: Instant,
    pub waiting: HashMap<u64, oneshot::Sender<Answer>>,
}

impl Hook {
    pub(super) fn new(hello: Hello, watched: Arc<Watched>, requests: mpsc::Sender<Request>) -> Self {
        let Hello { pid, rank, size, slice, platform, is_helper, has_store, has_server, has_kineto } = hello;
        let now = Instant::now();
        Self {
            pid,
            own_pid: pid,
            rank,
            size,
            slice,
            platform,
            is_helper,
            has_store,
            has_server,
            has_kineto,
            needs_port: CancellationToken::new(),
            profiler: RwLock::default(),
            connected: now,
            state: Mutex::new(State { port: None, server: None, heard: now, waiting: HashMap::new() }),
            watched,
            is_target: AtomicBool::new(false),
            was_passed_over: AtomicBool::new(false),
            tracing: watch::Sender::new(false),
            requests,
            next_id: AtomicU64::new(0),
        }
    }

    /// Waits for the result of the hook's handler.
    pub async fn ask<T: DeserializeOwned>(&self, ask: Ask, limit: Duration) -> Result<T, AskError> {
        let (id, (waiter, answer)) = (self.next_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        {
            let waiting = &mut self.state.lock().waiting;
            waiting.retain(|_, waiter| !waiter.is_closed());
            waiting.insert(id, waiter);
        }
        let asked = async {
            self.requests.send(Request { id, ask }).await.map_err(|_| AskError::Ended)?;
            answer.await.map_err(|_| AskError::Ended)?
        };
        let reply = timeout(limit, asked).await.map_err(|_| AskError::Silent)??;
        serde_json::from_value(reply).map_err(|cause| AskError::Failed(cause.to_string()))
    }

    /// Asks, and waits for nothing. A hook that is far behind with its requests misses this one.
    pub fn tell(&self, ask: Ask) {
        let _ = self.requests.try_send(Request { id: self.next_id.fetch_add(1, Ordering::Relaxed), ask });
    }

    pub fn is_pathways(&self) -> bool {
        self.platform == "pathways"
    }

    pub fn reading(&self) -> Reading {
        self.watched.reading()
    }

    /// A hook that can take the GIL speaks several times a second.
    pub fn silent_for(&self) -> Duration {
        self.state.lock().heard.elapsed()
    }

    /// How its program ended, even if the process is still shutting down.
    pub fn exit(&self) -> Option<End> {
        self.watched.exit()
    }

    /// Once the process has ended, its `pid` and its port may be another's.
    pub fn has_ended(&self) -> bool {
        self.watched.is_over()
    }

    /// Completes when the process wants its profiler back, and says why.
    pub async fn wants_profiler(&self) -> &'static str {
        let _ = self.tracing.subscribe().wait_for(|is_tracing| *is_tracing).await;
        if self.exit().is_some() { "the job is exiting" } else { "the job began a trace of its own" }
    }

    pub(super) fn address(&self) -> Option<Address> {
        Some(Address { host: "127.0.0.1".into(), port: self.state.lock().port? })
    }

    pub(super) fn is_target(&self) -> bool {
        self.is_target.load(Ordering::Relaxed)
    }
}
