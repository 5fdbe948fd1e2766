//! What an agent and a hook say to each other, as lines of JSON. python/sliceprof/hook/link.py is the other end.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sliceprof_core::ledger::{EndKind, Look};

/// A hook sends it once its process has devices. Any notice may come before.
#[derive(Deserialize)]
pub struct Hello {
    /// In the process's own PID namespace.
    pub pid: u32,
    pub rank: u32,
    pub size: u32,
    pub slice: Option<u32>,
    /// As the framework names its devices. Empty if that is not known.
    pub platform: String,
    /// It looks like a data loader or a script's one-liner.
    pub is_helper: bool,
    /// It has offered its job's [`Notice::Store`].
    #[serde(default)]
    pub has_store: bool,
    /// It has XLA's profiler server.
    #[serde(default = "yes")]
    pub has_server: bool,
    /// It has PyTorch's profiler.
    #[serde(default)]
    pub has_kineto: bool,
}

fn yes() -> bool {
    true
}

#[derive(Deserialize)]
#[serde(tag = "notice", rename_all = "snake_case")]
pub enum Notice {
    /// The answer to a [`Request`].
    Reply {
        id: u64,
        #[serde(default)]
        reply: Value,
        error: Option<String>,
    },
    /// It has called the job's rendezvous, or has come through it.
    Joining {
        rank: u32,
        size: u32,
        waits_in: Option<String>,
    },
    /// Opens a connection of its own, on which the agent may use the store of the job's rendezvous.
    Store {
        rank: u32,
        size: u32,
        host: String,
    },
    /// Opens a connection of its own. The process is about to go, and waits until the agent closes that.
    Leaving,
    Looks {
        looks: Vec<Look>,
    },
    /// A connection to the process's profiler server comes with this line.
    Server,
    /// It begins or ends a trace of its own.
    Tracing {
        is_on: bool,
    },
    Exit {
        kind: EndKind,
        what: String,
    },
}

#[derive(Serialize)]
pub struct Request {
    pub id: u64,
    #[serde(flatten)]
    pub ask: Ask,
}

#[derive(Serialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Ask {
    /// Start a profiler server, and hand over the connection to it.
    Serve,
    /// The profiler's port is open, or will never be.
    Served,
    /// The answer to [`Notice::Tracing`]: at once, and again when no capture has the profiler.
    Profiler {
        is_free: bool,
    },
    Stacks,
    /// Have a Pathways client trace so many of its workers, or all.
    TraceWorkers {
        folder: String,
        seconds: f64,
        hosts: Option<i64>,
    },
    /// How that trace stands. `stop` ends it.
    WorkerTrace {
        stop: bool,
    },
    /// Say where PyTorch's profiler stands, after taking any order.
    Kineto {
        order: Option<KinetoOrder>,
    },
    /// Let this process read yours.
    AllowReader {
        pid: u32,
    },
}

#[derive(Clone, Serialize)]
pub struct KinetoOrder {
    /// For the trace. It also tells one window from the next.
    pub folder: PathBuf,
    /// The steps to record. Unset means from the next one, and until the window is over.
    pub first: Option<i64>,
    pub last: Option<i64>,
    pub has_devices: bool,
    pub has_shapes: bool,
    pub has_python: bool,
    /// End with the step that is under way.
    pub is_over: bool,
    /// End even within it.
    pub is_overdue: bool,
}
