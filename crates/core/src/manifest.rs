//! `manifest.json`: what a capture achieved, target by target.

use serde::{Deserialize, Serialize};

use crate::artifact::Artifacts;
use crate::error::Reason;
use crate::spec::Backend;
use crate::{ClockOffset, Outcome};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub format: u32,
    pub id: String,
    pub session: String,
    pub state: State,
    /// Why the state is not `succeeded`. Scripts match on this, never on the message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The report's one-line answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finding: Option<String>,
    pub job: String,
    pub backend: Backend,
    pub requested_by: String,
    /// Why the capture was taken, where no person asked for this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<String>,
    pub created: String,
    pub window: Option<ManifestWindow>,
    /// How many windows were recorded, probes aside. Only the last one's traces are kept.
    pub attempts: u32,
    /// The latest start minus the earliest, as read from the traces.
    pub start_skew_us: Option<i64>,
    pub start_skew_uncertainty_us: Option<i64>,
    pub common_steps: Vec<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub targets: Vec<TargetResult>,
}

impl Manifest {
    pub const FORMAT: u32 = 1;

    pub fn captured(&self) -> impl Iterator<Item = &TargetResult> {
        self.targets.iter().filter(|target| target.outcome == Outcome::Captured)
    }

    /// The manifest of a new session that also holds `recovered`, traces that came from spools after the end.
    pub fn with_recovered(mut self, session: String, recovered: Vec<TargetResult>) -> Self {
        self.warnings.push(format!(
            "a copy of session {} with {} more traces from spools",
            self.session,
            recovered.len()
        ));
        for result in recovered {
            if let Some(target) = self.targets.iter_mut().find(|target| target.name == result.name) {
                *target = result;
            }
        }
        let (captured, expected) = (self.captured().count(), self.targets.len());
        if captured == expected {
            (self.state, self.reason, self.message) = (State::Succeeded, None, None);
        } else if self.state != State::Succeeded {
            let message = format!("{captured} of {expected} targets captured");
            (self.state, self.reason, self.message) = (State::Partial, Some(Reason::Partial), Some(message));
        }
        (self.start_skew_us, self.start_skew_uncertainty_us) = start_skew(self.captured().cloned()).unzip();
        // Both were worked out without the recovered traces.
        Self { session, common_steps: Vec::new(), finding: None, ..self }
    }
}

/// A session's folder or URL.
pub fn session_path(logdir: &str, session: &str) -> String {
    format!("{}/plugins/profile/{session}", logdir.trim_end_matches('/'))
}

/// The spread of the measured starts, and the most that the two worst clocks could change it by.
pub fn start_skew(captured: impl Iterator<Item = TargetResult>) -> Option<(i64, i64)> {
    let measured = captured.filter_map(|result| result.start_delay_us.zip(result.clock_uncertainty_us));
    let (starts, mut uncertainties): (Vec<_>, Vec<_>) = measured.unzip();
    let skew = starts.iter().max()?.saturating_sub(*starts.iter().min()?);
    uncertainties.sort_unstable();
    Some((skew, if let [.., second, worst] = uncertainties[..] { second.saturating_add(worst) } else { 0 }))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManifestWindow {
    /// RFC 3339, on the coordinator's clock. Time zero of every shifted trace.
    pub start: String,
    pub duration_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Only in answers about a capture that has not ended; never in a logdir.
    #[default]
    Running,
    Succeeded,
    Partial,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TargetResult {
    pub name: String,
    pub address: String,
    pub rank: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slice: Option<u32>,
    pub outcome: Outcome,
    /// The cause, and what to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(flatten)]
    pub artifacts: Artifacts,
    /// The host's clock minus the coordinator's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_offset_us: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_uncertainty_us: Option<i64>,
    /// The trace's own start minus the window's, on the coordinator's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_delay_us: Option<i64>,
    /// What was added to every line's timestamp.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift_ns: Option<i64>,
    /// The host name that the trace carried before it was replaced by `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub original_hostname: Option<String>,
    /// How many constants over 1 KiB were taken out of the trace's programs. Unset if the trace keeps its constants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blanked_constants: Option<u32>,
    /// From the window's end to the trace's last byte.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub export_ms: Option<u64>,
    /// The job or its agent ended the trace, and not the window. So a silence at its end shows no hang.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped_on_host: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl TargetResult {
    pub fn failure(outcome: Outcome, message: impl Into<String>) -> Self {
        Self { outcome, message: Some(message.into()), ..Self::default() }
    }

    /// What to add to the times of the trace, as its profiler gave it, to count them from the window's start.
    pub fn start_delay_ns(&self) -> i64 {
        let unshifted = || self.start_delay_us?.checked_mul(1000);
        self.shift_ns.filter(|shift| *shift != 0).or_else(unshifted).unwrap_or(0)
    }

    pub fn with_clock(self, clock: ClockOffset) -> Self {
        let uncertainty_us = clock.uncertainty_nanos.saturating_add(999) / 1000;
        Self { clock_offset_us: Some(clock.nanos / 1000), clock_uncertainty_us: Some(uncertainty_us), ..self }
    }

    pub fn cancelled() -> Self {
        Self::failure(Outcome::Cancelled, "the caller cancelled the capture")
    }
}
