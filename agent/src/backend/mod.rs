//! The profilers that an agent can drive, behind one small interface.
//!
//! What each can honour is stated in [`sliceprof_core::spec::Abilities`], where requests are checked against it.

mod dispatch;
mod kineto;
mod nsys;
mod pathways;
pub(crate) mod pathways_hook;
mod settings;
pub(crate) mod stacks;
pub(crate) mod xla;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use sliceprof_core::artifact::{Artifact, Format};
use sliceprof_core::link::Assignment;
use sliceprof_core::spec::Backend;
use sliceprof_core::steps::StepRange;
use sliceprof_core::time::human;
use sliceprof_core::{Address, ClockOffset, HostInstant, Outcome, RefInstant};
use sliceprof_trace::xspace::{Offsets, TraceInfo};
use tokio::time::Instant;

pub(crate) use self::dispatch::Backends;
pub use self::nsys::Settings as NsysSettings;
pub use self::pathways::Token as PathwaysToken;
pub use self::settings::Settings;
pub use self::xla::monitor;
use crate::error::TargetError;
use crate::spool::{Draft, Spool};

/// How long a profiler, a name server or a shared folder may take over a trivial request.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const NO_EVENTS: &str = "the profiler answered with no events: the process was idle, compiling or waiting \
    for input throughout the window, or the tracer levels are 0; capture a longer window while it is stepping, \
    or if it hangs, take its stacks with --backend stacks";

type Result<T, E = TargetError> = std::result::Result<T, E>;

pub(crate) const NO_HOOK: &str = "stacks come from sliceprof's hook, and this process has none; start the job with `sliceprof run --coordinator URL --job NAME -- COMMAND`, and capture through that coordinator";

/// One profiler, found free and ready to record one window.
#[async_trait::async_trait]
pub(crate) trait Profiler: Send {
    /// Also gives warnings for the manifest. Dropping the future must leave no profiler running.
    async fn record(self: Box<Self>, request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)>;

    /// Causes other than a slow export, to append to the message that the trace did not come in time.
    fn timeout_hint(&self, _: &Assignment) -> String {
        String::new()
    }

    /// Its backend, if it is one that stands in for the default.
    fn stands_in(&self) -> Option<Backend> {
        None
    }

    /// The step under way and the step time, if it can be told which steps to record.
    fn pace(&self) -> Option<(i64, Duration)> {
        None
    }
}

pub(crate) struct Prepared {
    pub profiler: Box<dyn Profiler>,
    /// The profiler's clock minus the agent's.
    pub clock: ClockOffset,
    pub round_trip: Duration,
    pub may_freeze: bool,
}

impl Prepared {
    /// For a profiler that takes no start time, and whose clock therefore does not matter.
    fn unscheduled(profiler: Box<dyn Profiler>, round_trip: Duration) -> Self {
        Self { profiler, clock: ClockOffset::default(), round_trip, may_freeze: false }
    }
}

/// One window on one profiler.
pub(crate) struct RecordRequest<'a> {
    pub assignment: &'a Assignment,
    pub target: &'a str,
    /// The window's start on the profiler's clock, for one that takes a start time.
    pub start: HostInstant,
    /// The same instant for our own timers. It lies in the past if the assignment came late.
    pub starts: Instant,
    /// From the start, or from now if that is later, to the window's end.
    pub duration: Duration,
    pub steps: Option<StepRange>,
    /// The profiler's clock minus the coordinator's.
    pub offset_ns: i64,
    /// Completes at the window's new end if the caller stops it early, and otherwise never.
    pub stopped: BoxFuture<'a, ()>,
    /// Set by whoever ends the window early on this host alone, to say why.
    pub cut_by: &'a OnceLock<String>,
    pub spool: &'a Spool,
    /// How many bytes of the trace have arrived.
    pub received: Arc<AtomicU64>,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each target, and it is moved once")]
pub(crate) enum Recorded {
    /// A whole file for the agent to deliver. An XSpace was scanned as it arrived.
    Spooled { draft: Draft, format: Format, scanned: Option<(TraceInfo, Offsets)> },
    /// A whole file that is on the coordinator's clock already, and when its first event began.
    Corrected { draft: Draft, start: RefInstant },
    /// Files that the profiler stored itself.
    Stored(Vec<Artifact>),
}

fn task_failed(cause: tokio::task::JoinError) -> TargetError {
    TargetError::failed(cause.to_string())
}

fn no_answer(address: &Address) -> TargetError {
    let waited = human(REPLY_TIMEOUT);
    let advice = "check the firewall, and that the process is not frozen";
    TargetError::new(Outcome::Unreachable, format!("{address} did not answer in {waited}; {advice}"))
}

fn went_away(address: &Address, cause: &str) -> TargetError {
    let advice = "the process exited, restarted or was preempted";
    TargetError::new(
        Outcome::Lost,
        format!("{address} went away before it gave its trace ({cause}); {advice}"),
    )
}

/// Whether `address` is one of this host's or this pod's own. Only those can be bound, and nothing is sent.
async fn is_this_host(address: &Address) -> bool {
    let bind = tokio::net::UdpSocket::bind((address.host.as_str(), 0));
    matches!(tokio::time::timeout(REPLY_TIMEOUT, bind).await, Ok(Ok(_)))
}

/// Where the profilers are, seen from this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Locality {
    /// At addresses that the operator declared, usually this host's.
    #[default]
    Declared,
    /// In pods on this Kubernetes node. They share its clock, and may be any tenant's.
    NodePods,
    /// On other hosts, as in a direct capture.
    Remote,
}
