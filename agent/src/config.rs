//! How an agent is set up, and all that follows from where it runs.

use std::net::SocketAddr;
use std::path::PathBuf;

use sliceprof_core::link::Declared;
use sliceprof_net::Dialer;

use crate::backend::{self, Locality};
use crate::spool::SpoolLimits;

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub coordinator: Dialer,
    pub state_dir: PathBuf,
    pub targets: Vec<Declared>,
    pub placement: Placement,
    /// Send traces through the coordinator even when the logdir is a bucket.
    pub always_relay: bool,
    pub spool: SpoolLimits,
    pub backends: backend::Settings,
    /// Where the job's own processes reach it.
    pub listen: Option<SocketAddr>,
}

/// Where the agent runs, relative to its targets and its coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Beside the targets that it declares, and dials no others.
    Host,
    /// On a Kubernetes node or in a pod, serving the pods that the coordinator finds there.
    Kubernetes,
    /// In the coordinator's process, with its clock and its disk, far from the targets: direct mode.
    BuiltIn,
}

/// What differs between placements. Nothing else asks which one this is.
#[derive(Clone, Copy)]
pub struct Behavior {
    pub locality: Locality,
    pub route: Route,
    /// One spool serves every host and no restart will want it, so a stored trace need not wait for its release.
    pub frees_spool_at_once: bool,
    pub shares_coordinator_clock: bool,
}

/// How a trace reaches the logdir.
#[derive(Clone, Copy)]
pub enum Route {
    Direct,
    Relay,
    /// Straight to a bucket if that works, and otherwise through the coordinator.
    Either,
}

impl Config {
    pub(crate) fn behavior(&self) -> Behavior {
        let beside_targets = |locality| Behavior {
            locality,
            route: if self.always_relay { Route::Relay } else { Route::Either },
            frees_spool_at_once: false,
            shares_coordinator_clock: false,
        };
        match self.placement {
            Placement::Host => beside_targets(Locality::Declared),
            Placement::Kubernetes => beside_targets(Locality::NodePods),
            Placement::BuiltIn => Behavior {
                locality: Locality::Remote,
                route: Route::Direct,
                frees_spool_at_once: true,
                shares_coordinator_clock: true,
            },
        }
    }
}
