//! What an agent and a hook say to each other, as lines of JSON. python/sliceprof/hook/link.py is the other end.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A hook's first line.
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
    Progress(Report),
    Pause {
        age_ns: u64,
        duration_ns: u64,
        place: String,
        #[serde(default)]
        is_wait: bool,
    },
    /// A connection to the process's profiler server comes with this line.
    Server,
    /// It begins or ends a trace of its own.
    Tracing {
        is_on: bool,
    },
    Exit {
        error: Option<String>,
    },
}

/// What a hook says of its loop.
#[derive(Deserialize)]
pub struct Report {
    /// Changes when the hook begins to count other markers, or another program.
    pub source: u64,
    /// Each step that has begun: its number, when, and the longest idle time in the step before.
    pub steps: Vec<(i64, u64, u64)>,
    pub idle_ns: u64,
    pub queued: usize,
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
    Pace {
        step_time_ns: Option<u64>,
        usual_idle_ns: u64,
    },
    Stacks,
    /// Let this process read yours.
    AllowReader {
        pid: u32,
    },
}
