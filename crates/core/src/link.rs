//! What coordinator and agent tell each other: desired state one way, what is held the other.
//!
//! Both are idempotent, so after any reconnect or restart each side simply says everything again.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Backend, JobRef, Tracer};
use crate::steps::{Runs, StepClock, StepRange};
use crate::{Address, ApiError, ClockOffset, Outcome, RefInstant, TargetResult, Window, check_name};

pub const MAX_JOB_SIZE: u32 = 1 << 18;

/// A target as its agent declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declared {
    pub job: JobRef,
    pub rank: u32,
    /// How many targets the whole job has.
    pub size: u32,
    pub slice: Option<u32>,
    pub address: Address,
    /// The name of its trace, where the agent's own name will not do.
    pub name: Option<String>,
    /// Its process has ended. The agent stays to say so, until another process takes the rank.
    pub has_ended: bool,
}

impl Declared {
    /// Stands for a host whose ranks are not known yet, so that its rights can be checked as a target's are.
    pub fn for_host(job: JobRef, host: &str) -> Result<Self, ApiError> {
        let (address, name) = (Address { host: host.into(), port: 0 }, Some(crate::process_name(host, 0)));
        Self { job, rank: 0, size: 1, slice: None, address, name, has_ended: false }.checked()
    }

    pub fn checked(self) -> Result<Self, ApiError> {
        self.name.as_ref().map_or(Ok(()), |name| check_name("target name", name))?;
        if self.size > MAX_JOB_SIZE {
            return Err(ApiError::invalid(format!(
                "job {} has a size of {}; the most is {MAX_JOB_SIZE}",
                self.job, self.size
            )));
        }
        if self.rank >= self.size {
            let Self { job, rank, size, .. } = self;
            return Err(ApiError::invalid(format!(
                "rank {rank} is outside job {job} of size {size}; ranks count from 0"
            )));
        }
        Ok(self)
    }
}

impl FromStr for Declared {
    type Err = ApiError;

    /// Reads `job=J,rank=R,size=N,addr=HOST:PORT`, and optionally `slice=S` and `name=NAME`.
    fn from_str(text: &str) -> Result<Self, ApiError> {
        let refuse = |why: String| {
            ApiError::invalid(format!("target {text:?} {why}; write job=J,rank=R,size=N,addr=HOST:PORT"))
        };
        let mut fields = BTreeMap::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let pair = item.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
            let known =
                pair.filter(|(key, _)| ["job", "rank", "size", "addr", "slice", "name"].contains(key));
            let (key, value) = known.ok_or_else(|| refuse(format!("has the unknown part {item:?}")))?;
            if fields.insert(key, value).is_some() {
                return Err(refuse(format!("gives {key} twice")));
            }
        }
        let text = |key| fields.get(key).copied().ok_or_else(|| refuse(format!("has no {key}")));
        let number =
            |key| text(key)?.parse().map_err(|_| refuse(format!("has no whole number as its {key}")));
        Self {
            job: text("job")?.parse()?,
            has_ended: false,
            rank: number("rank")?,
            size: number("size")?,
            slice: fields.contains_key("slice").then(|| number("slice")).transpose()?,
            address: text("addr")?.parse()?,
            name: text("name").ok().map(String::from),
        }
        .checked()
    }
}

/// What one agent should be doing for one capture.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub capture: String,
    /// Grows with every probe, attempt and fresh preparation. A round records at most once on each target.
    pub round: u32,
    pub stage: Stage,
    pub targets: Vec<AssignedTarget>,
    pub backend: Backend,
    pub tracer: Tracer,
    pub logdir: String,
    pub session: String,
    /// No window will follow the preparation.
    pub dry_run: bool,
    /// The job, and how many targets the capture has in all: for the spool's [`Origin`].
    pub job: String,
    pub size: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignedTarget {
    pub name: String,
    /// Where the profiler may listen; the first that answers is the one.
    pub addresses: Vec<Address>,
    /// Its place among the capture's targets.
    pub index: u32,
    pub rank: u32,
    pub slice: Option<u32>,
}

/// A trace in an agent's spool that no assignment names any more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpoolEntry {
    pub capture: String,
    pub round: u32,
    pub target: String,
    pub origin: Option<Origin>,
}

/// What a spooled trace was recorded for: enough to offer it for `fetch` if the coordinator has lost the capture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub job: String,
    pub session: String,
    pub backend: Backend,
    pub window: Window,
    pub size: u32,
    pub index: u32,
    pub rank: u32,
    pub slice: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Check the profiler and measure clocks, beginning at a random moment within `spread`.
    Prepare {
        spread: Duration,
        /// How long the window is to be.
        window: Duration,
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
    /// The coordinator enforces this: only it knows whether it was there to take the trace.
    pub delivery_deadline: RefInstant,
    /// While this is true the trace stays in the spool: its steps are still to be judged.
    pub hold: bool,
    /// Only the trace's evidence is wanted; the trace itself is thrown away.
    pub probe: bool,
    /// For profilers that begin and end between steps: the steps that stand for the window.
    pub steps: Option<StepRange>,
}

/// Where one target of one round stands.
#[derive(Clone, Debug, PartialEq)]
pub struct StatusReport {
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
        evidence: TraceStats,
        problem: Option<String>,
    },
    Settled {
        result: Box<TargetResult>,
        evidence: TraceStats,
    },
}

impl Status {
    pub fn settled(result: TargetResult) -> Self {
        Self::Settled { result: Box::new(result), evidence: TraceStats::default() }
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

    pub fn outcome(&self) -> Option<Outcome> {
        self.result().map(|result| result.outcome)
    }

    pub fn evidence(&self) -> Option<&TraceStats> {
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
    #[serde(default)]
    pub may_freeze: bool,
    /// The backend that will record, if that is not the one that was assigned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<Backend>,
    /// From a profiler that can be told which steps to record, once the job has a pace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_clock: Option<StepClock>,
}

/// What the coordinator needs to know of a trace that it never reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceStats {
    pub events: u64,
    /// Device planes that hold events.
    pub device_planes: u32,
    pub whole_steps: Runs,
    pub step_period: Option<Duration>,
    /// [`TargetResult::start_delay_ns`], for a trace that has no result yet.
    pub start_delay_ns: i64,
    /// [`TargetResult::stopped_on_host`], likewise.
    pub stopped_on_host: bool,
}

/// What an agent does about an assigned target that none of its tasks is working on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Prepare,
    /// Taking a snapshot again does no harm, so any process may.
    Snapshot,
    /// The spool holds this round's trace: carry on delivering it.
    Resume,
    ReportLost,
    ReportCancelled,
}

impl Recovery {
    /// Only the process that prepared a round may record it. That is what keeps recording at most once:
    /// an agent that restarts cannot know whether it had armed the profiler, so it never tries again.
    pub fn decide(backend: Backend, stage: &Stage, spooled: bool) -> Self {
        match (stage, spooled) {
            (Stage::Record(_) | Stage::Cancel, true) => Self::Resume,
            (Stage::Prepare { .. }, _) => Self::Prepare,
            (Stage::Record(_), false) if !backend.abilities().window => Self::Snapshot,
            (Stage::Record(_), false) => Self::ReportLost,
            (Stage::Cancel, false) => Self::ReportCancelled,
        }
    }
}
