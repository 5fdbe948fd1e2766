//! What the analysis finds, in the shape that every kind shares.

use serde::{Deserialize, Serialize};
use sliceprof_trace::summary::Cost;

use super::cpu_delay::CpuDelay;
use crate::words::place;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Side {
    Host,
    Device,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FindingKind {
    /// Only stacks and Flight Recorder dumps show one.
    #[default]
    Hang,
    Stopped,
    SlowHost,
    Pause,
    SlowLink,
    UnevenStages,
    RotatingPauses,
    HostBound,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub kind: FindingKind,
    /// Those at fault, worst first.
    pub hosts: Vec<String>,
    pub ranks: Vec<u32>,
    /// What mending this alone would gain: as a part of the job's time, and in a step.
    pub share: f64,
    pub lost_ms_per_step: f64,
    pub cause: String,
    /// Empty unless the cause is an op.
    #[serde(flatten)]
    pub origin: OpOrigin,
    pub advice: String,
    /// All of it in a sentence or two.
    pub summary: String,
    /// The number of a step that shows it.
    pub step: Option<i64>,
    /// How long a pause lasts, or for how long there has been no step.
    pub duration_ms: Option<f64>,
    /// A few words that name it beside another finding.
    #[serde(skip)]
    pub title: String,
    /// Of `hosts` among all hosts, and of `step` in the grid.
    #[serde(skip)]
    pub indexes: Vec<usize>,
    #[serde(skip)]
    pub column: Option<usize>,
}

impl Finding {
    pub fn placed_cause(&self) -> String {
        self.origin.of_op(&self.cause)
    }
}

/// The innermost parts of an op's scope, and its line.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct OpOrigin {
    pub scope: Option<String>,
    pub source: Option<String>,
}

impl OpOrigin {
    pub fn of(cost: &Cost) -> Self {
        Self { scope: cost.scope.clone(), source: cost.source.clone() }
    }

    /// `fusion.3 in mlp/wi/dot_general (linears.py:97)`
    pub fn of_op(&self, op: &str) -> String {
        place(self.scope.as_deref(), self.source.as_deref())
            .map_or(op.into(), |place| format!("{op} in {place}"))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Straggler {
    pub host: String,
    /// What mending it would gain, once any slower host of its finding is mended.
    pub lost_ms_per_step: f64,
    /// How far behind its peers it is on a typical one of its slow steps.
    pub late_ms: Option<f64>,
    /// The name of an event, or what is known when no event explains the time.
    pub cause: String,
    #[serde(flatten)]
    pub origin: OpOrigin,
    pub cause_side: Side,
    /// Per step in that event, on this host and on a typical peer.
    pub cause_ms: Option<f64>,
    pub cause_peer_ms: Option<f64>,
    /// Only where it sets the host apart from its peers.
    #[serde(default)]
    pub cpu_delay: Option<CpuDelay>,
    pub slow_steps: usize,
    #[serde(skip)]
    pub index: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Stalled,
    Straggler,
    Bottleneck,
    Healthy,
    Inconclusive,
}

impl Verdict {
    pub fn of(findings: &[Finding], has_evidence: bool) -> Self {
        match findings.iter().map(|finding| finding.kind).min() {
            Some(FindingKind::Hang | FindingKind::Stopped) => Self::Stalled,
            Some(FindingKind::SlowHost | FindingKind::Pause | FindingKind::SlowLink) => Self::Straggler,
            Some(FindingKind::UnevenStages | FindingKind::RotatingPauses | FindingKind::HostBound) => {
                Self::Bottleneck
            }
            None if has_evidence => Self::Healthy,
            None => Self::Inconclusive,
        }
    }
}
