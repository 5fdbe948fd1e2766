//! The service: it knows the agents, runs captures, and keeps their state.
//!
//! The [`engine`] is the one way in. Every entry point (gRPC, the CRDs, schedules, the job itself) builds a
//! [`Spec`](sliceprof_core::Spec), checks its caller's rights, and submits it there.

pub mod access;
mod clock;
mod cluster;
mod dashboard;
mod engine;
mod health;
mod http;
pub mod injob;
mod listen;
mod metrics;
mod oncall;
mod one_job;
mod pathways;
mod registry;
mod reloading;
#[cfg(feature = "etcd")]
mod replica;
#[cfg(feature = "rig")]
pub mod rig;
mod roots;
mod schedules;
mod server;
mod service;
mod startup;
mod store;
mod term;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use sliceprof_core::capture::Timing;
use sliceprof_core::spec::{JobRef, Limits};

use self::clock::now;
pub use self::cluster::{Cluster, Leader, LeaderTask};
pub use self::dashboard::serve_relay;
pub use self::engine::{Engine, NewCapture, Workloads};
pub use self::listen::TlsFiles;
pub use self::oncall::{OnCall, PublicUrl, Webhook, job_fragment};
pub use self::one_job::{JobCoordinator, Mode};
pub use self::registry::Registry;
pub use self::roots::Roots;
pub use self::schedules::{CreateScheduleError, Schedules};
pub use self::server::serve_built_in;
pub use self::startup::serve;
pub use self::store::Memory;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    /// Served on 127.0.0.1 without TLS, beside `listen`, with the same access rules.
    pub loopback_port: Option<u16>,
    pub metrics_listen: Option<SocketAddr>,
    pub state: State,
    pub policy: Policy,
    pub tls: Option<TlsFiles>,
    pub access_file: Option<PathBuf>,
    /// Beyond loopback, take tokens in plain text; or if no authority is set up, serve anyone.
    pub insecure: bool,
    /// Serve Pathways' `POST /profiling`, and capture this job for it.
    pub pathways_endpoint_job: Option<JobRef>,
}

impl Config {
    /// Whether it serves only its own user and root, with no credentials.
    fn is_private(&self) -> bool {
        self.listen.ip().is_loopback() && self.access_file.is_none() && !self.insecure
    }
}

/// What captures may do, and for how long they are remembered.
#[derive(Clone, Debug)]
pub struct Policy {
    pub roots: Roots,
    pub limits: Limits,
    pub timing: Timing,
    pub retention: Duration,
    /// The most ended captures to remember, however young.
    pub history: usize,
    /// How long a monitored job may be idle before its stacks are taken. Zero means for ever.
    pub stall_after: Duration,
    pub on_call: OnCall,
}

#[derive(Clone, Debug)]
pub enum State {
    Dir(PathBuf),
    Etcd(Etcd),
}

#[derive(Clone, Debug)]
pub struct Etcd {
    pub endpoints: Vec<String>,
    pub prefix: String,
    /// Where the other replicas reach this one, as `HOST:PORT`.
    pub advertise: String,
    pub lease: Duration,
    pub ca_file: Option<PathBuf>,
    pub identity_files: Option<(PathBuf, PathBuf)>,
    /// A user's name, and the file that holds the password.
    pub user: Option<(String, PathBuf)>,
}
