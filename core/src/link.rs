//! What coordinator and agent tell each other: desired state one way, what is held the other.
//!
//! Both are idempotent, so after any reconnect or restart each side simply says everything again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Backend, Tracer};
use crate::steps::Runs;
use crate::{Address, ClockOffset, RefInstant, TargetResult, Window};

/// A target as its agent declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declared {
    pub job: String,
    pub rank: u32,
    /// How many targets the whole job has.
    pub size: u32,
    pub slice: Option<u32>,
    pub address: Address,
    /// The name of its trace, where the agent's own name will not do.
    pub name: Option<String>,
}

/// What one agent should be doing for one capture.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub capture: String,
    /// Grows with every probe, attempt and fresh preparation. A round records at most once on each target.
    pub round: u32,
    pub stage: Stage,
    pub targets: Vec<OrderedTarget>,
    pub backend: Backend,
    pub tracer: Tracer,
    pub logdir: String,
    pub session: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OrderedTarget {
    pub name: String,
    /// Where the profiler may listen; the first that answers is the one.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Check the profiler and measure clocks, beginning at a random moment within `spread`.
    Prepare {
        spread: Duration,
    },
    Record(Recording),
    /// Stop recording and discard what is not delivered yet.
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recording {
    /// A stop shortens this.
    pub window: Window,
    pub export_deadline: RefInstant,
    pub delivery_deadline: RefInstant,
    /// While this is true the trace stays in the spool: its steps are still to be judged.
    pub hold: bool,
}

/// Where one target of one round stands.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub capture: String,
    pub round: u32,
    pub target: String,
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Preparing,
    Ready(Readiness),
    /// The profiler has the request; `bytes` of its reply have arrived.
    Armed {
        bytes: u64,
    },
    /// The whole trace is on the host's disk. `problem` says why the last delivery failed.
    Spooled {
        bytes: u64,
        evidence: Evidence,
        problem: Option<String>,
    },
    Settled {
        result: Box<TargetResult>,
        evidence: Evidence,
    },
}

impl Status {
    pub fn settled(result: TargetResult) -> Self {
        Self::Settled { result: Box::new(result), evidence: Evidence::default() }
    }

    /// A target only moves forward, so a report from further back is a stale one.
    pub fn progress(&self) -> u8 {
        match self {
            Self::Preparing => 0,
            Self::Ready(_) => 1,
            Self::Armed { .. } => 2,
            Self::Spooled { .. } => 3,
            Self::Settled { .. } => 4,
        }
    }

    pub fn result(&self) -> Option<&TargetResult> {
        if let Self::Settled { result, .. } = self { Some(result) } else { None }
    }

    pub fn evidence(&self) -> Option<&Evidence> {
        match self {
            Self::Spooled { evidence, .. } | Self::Settled { evidence, .. } => Some(evidence),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Readiness {
    pub address: Address,
    /// The profiler's clock minus the coordinator's.
    pub clock: ClockOffset,
    /// From the coordinator to the profiler and back, at the slowest seen.
    pub round_trip: Duration,
}

/// What the coordinator needs to know of a trace that it never reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub events: u64,
    /// Device planes that hold events.
    pub device_planes: u32,
    pub whole_steps: Runs,
    pub step_period: Option<Duration>,
}

/// What an agent does about an ordered target that none of its tasks is working on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pickup {
    Prepare,
    /// The spool holds this round's trace: carry on delivering it.
    Resume,
    ReportLost,
    ReportCancelled,
}

impl Pickup {
    /// Only the process that prepared a round may record it. That is what keeps recording at most once:
    /// an agent that restarts cannot know whether it had armed the profiler, so it never tries again.
    pub fn decide(stage: &Stage, spooled: bool) -> Self {
        match (stage, spooled) {
            (Stage::Record(_) | Stage::Cancel, true) => Self::Resume,
            (Stage::Prepare { .. }, _) => Self::Prepare,
            (Stage::Record(_), false) => Self::ReportLost,
            (Stage::Cancel, false) => Self::ReportCancelled,
        }
    }
}
