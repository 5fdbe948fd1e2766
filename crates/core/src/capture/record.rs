//! What is stored of a capture. Changing these types changes the coordinator's state format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::expected::ExpectedTarget;
use crate::ledger::Diagnosis;
use crate::link::{Readiness, Status};
use crate::steps::Runs;
use crate::{Manifest, Reason, RefInstant, Spec, State, Window};

/// An accepted request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    pub session: String,
    pub caller: String,
    pub request_id: Option<String>,
    pub trigger: Option<String>,
    pub spec: Spec,
    /// Where the session goes: the spec's logdir or the coordinator's, in its canonical form.
    pub logdir: String,
    pub created: RefInstant,
    /// Stop after preparing, and say whether a capture would work.
    pub dry_run: bool,
    #[serde(default)]
    pub kind: Kind,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Requested,
    /// The slow-step trigger asked for it, out of its budget.
    Triggered,
    /// The job recorded the traces itself. All processes that traced the same steps give the same label.
    Submitted { label: String },
}

impl Request {
    /// A request with no caller and no logdir, whose session is named as its id.
    pub fn new(id: String, spec: Spec, created: RefInstant) -> Self {
        let (caller, logdir) = Default::default();
        Self {
            session: id.clone(),
            id,
            caller,
            request_id: None,
            trigger: None,
            spec,
            logdir,
            created,
            dry_run: false,
            kind: Kind::Requested,
        }
    }
}

/// Everything about a capture that does not grow with the number of targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub request: Request,
    pub phase: Phase,
    pub round: u32,
    pub probes: u32,
    pub attempts: u32,
    pub plan: Plan,
    /// When the present phase gives up on those it waits for.
    pub deadline: Option<RefInstant>,
    pub window: Option<Window>,
    /// As [`Recording::steps`](crate::link::Recording::steps).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<crate::steps::StepRange>,
    /// The traces wait in the spools until their steps have been judged.
    pub hold: bool,
    pub stopped: bool,
    /// What the capture is waiting for, where that is not plain from the phase.
    pub note: Option<String>,
    pub tally: Tally,
    pub verdict: Option<Conclusion>,
    pub finding: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diagnosis: Option<Diagnosis>,
    /// The coordinator had lost the capture, and knows only what the agents' spools say of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rebuilt: bool,
}

impl Record {
    pub(super) fn new(request: Request) -> Self {
        Self {
            plan: Plan::first(request.spec.length),
            request,
            phase: Phase::Pending,
            round: 0,
            probes: 0,
            attempts: 0,
            deadline: None,
            window: None,
            steps: None,
            hold: false,
            stopped: false,
            note: None,
            tally: Tally::default(),
            verdict: None,
            finding: None,
            diagnosis: None,
            rebuilt: false,
        }
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Pending,
    Preparing,
    /// One target records a window that is thrown away, to learn the step time.
    Probing,
    Recording,
    /// The window is over; traces are being exported and stored.
    Delivering,
    Cancelling,
    Finalizing,
    Done,
}

/// What the next committed round records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Plan {
    Probe(Duration),
    Record(Duration),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub expected: ExpectedTarget,
    pub readiness: Option<Readiness>,
    pub status: Status,
    /// The length of the trace that its process submitted. It tells that trace from a later run's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Duration>,
}

impl Target {
    pub fn new(expected: ExpectedTarget) -> Self {
        Self { expected, readiness: None, status: Status::Preparing, submitted: None }
    }
}

/// How many targets have come how far in the present round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub expected: u32,
    pub preparing: u32,
    pub ready: u32,
    pub armed: u32,
    pub spooled: u32,
    pub captured: u32,
    pub failed: u32,
    /// Received from the profilers so far.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureError {
    pub reason: Reason,
    pub message: String,
    /// As [`ExpectedTarget::stays_missing`].
    #[serde(skip)]
    pub is_final: bool,
}

impl CaptureError {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), is_final: false }
    }

    pub(super) fn cancelled() -> Self {
        Self::new(Reason::Cancelled, "the caller cancelled the capture")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conclusion {
    pub state: State,
    pub failure: Option<CaptureError>,
    pub finished: RefInstant,
    pub start_skew_us: Option<i64>,
    pub start_skew_uncertainty_us: Option<i64>,
    pub common_steps: Runs,
    pub warnings: Vec<String>,
}

/// A capture as callers see it, running or ended.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub manifest: Manifest,
    pub phase: Phase,
    pub tally: Tally,
    /// The session's folder or URL, once it holds a trace.
    pub path: Option<String>,
    pub spec: Spec,
    pub request_id: Option<String>,
}
