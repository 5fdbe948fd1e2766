//! What the analysis finds, in the shape that every kind shares.

use serde::{Deserialize, Serialize};

use super::Side;
use super::cpu_delay::CpuDelay;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FindingKind {
    #[default]
    Hang,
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
    /// The part of the job's time that mending this would gain.
    pub share: f64,
    pub lost_ms_per_step: f64,
    pub cause: String,
    pub advice: String,
    /// All of it in a sentence or two.
    pub summary: String,
    /// The number of a step that shows it.
    pub step: Option<i64>,
    /// How long a pause lasts, or a hang has lasted.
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Straggler {
    pub host: String,
    pub lost_ms_per_step: f64,
    /// The name of an event, or what is known when no event explains the time.
    pub cause: String,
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
            Some(FindingKind::Hang) => Self::Stalled,
            Some(FindingKind::SlowHost | FindingKind::Pause | FindingKind::SlowLink) => Self::Straggler,
            Some(FindingKind::UnevenStages | FindingKind::RotatingPauses | FindingKind::HostBound) => {
                Self::Bottleneck
            }
            None if has_evidence => Self::Healthy,
            None => Self::Inconclusive,
        }
    }
}
