//! A ProfileCapture's status: the manifest, cut to a size that does not depend on the job's.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::{Outcome, Reason, State, TargetResult};

use super::schema::conditions;
use crate::text::clip;

/// In bytes of JSON, with room under 16 KiB for the API server's own way of escaping.
const MAX_STATUS: usize = 14 << 10;
pub const MAX_MESSAGE: usize = 900;
pub const MAX_LINE: usize = 400;
const MAX_FAILURES: usize = 16;
const MAX_WARNINGS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CaptureStatus {
    /// Pending, Preparing, Probing, Recording, Delivering, Cancelling or Finalizing, and at the end Succeeded,
    /// Partial, Failed or Cancelled.
    pub phase: Option<String>,
    /// Why it waits or did not succeed, as a stable word. Match on this, never on the message.
    pub reason: Option<String>,
    /// The cause and the remedy; while the capture runs, what it waits for.
    pub message: Option<String>,
    /// Complete and Failed, from the end on. Complete is true exactly when `sliceprof capture` would exit 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions")]
    pub conditions: Vec<Condition>,
    /// The id that `sliceprof show` and `sliceprof fetch` take.
    pub capture_id: Option<String>,
    /// The report's one-line answer: what holds the job up, and why.
    pub finding: Option<String>,
    /// The session's folder or URL, once it holds a trace. Its manifest.json has every target's outcome.
    pub path: Option<String>,
    /// How many targets were chosen. A target is one process.
    pub expected: Option<u32>,
    /// How many of them have a whole trace in the logdir.
    pub captured: Option<u32>,
    /// How many of them will have none.
    pub failed: Option<u32>,
    /// The size of the traces so far.
    pub bytes: Option<u64>,
    /// The start of the window, on the coordinator's clock.
    pub window_start: Option<String>,
    /// The length of the window.
    pub window_duration_ms: Option<u64>,
    /// The latest start minus the earliest, as read from the traces.
    pub start_skew_us: Option<i64>,
    /// The most that the clocks' error could change startSkewUs by.
    pub start_skew_uncertainty_us: Option<i64>,
    /// How many steps every captured target holds whole.
    pub common_step_count: Option<u64>,
    /// When it ended. ttlSecondsAfterFinished counts from here.
    pub completion_time: Option<Time>,
    /// How many targets had each outcome.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outcomes: BTreeMap<String, u32>,
    /// At most 16 of the targets that gave no trace, with each kind of outcome among the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<TargetFailure>,
    /// The first few of the manifest's warnings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct TargetFailure {
    name: String,
    rank: u32,
    /// As in the manifest: missing, unreachable, busy, empty, lost and so on.
    outcome: String,
    /// The cause, and what to do.
    message: String,
}

/// `status.reason`: the engine's reasons, and those that only an object can have.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum StatusReason {
    #[strum(transparent)]
    Capture(Reason),
    Waiting,
    LimitReached,
    Unavailable,
    NoStepReports,
    StateLost,
}

impl StatusReason {
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Waiting | Self::LimitReached | Self::Unavailable)
    }
}

/// Now, as exactly as the API server keeps it.
fn this_second() -> Time {
    whole_second(Timestamp::now())
}

pub fn whole_second(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// `Complete` and `Failed`, of which exactly one is true.
pub fn final_conditions(is_complete: bool, reason: &str, message: &str) -> Vec<Condition> {
    let condition = |(kind, holds): (&str, bool)| Condition {
        type_: kind.into(),
        status: if holds { "True" } else { "False" }.into(),
        reason: reason.into(),
        message: if holds { clip(message, MAX_MESSAGE) } else { String::new() },
        last_transition_time: this_second(),
        // It is final, whatever is edited later; and `kubectl wait` ignores a condition of an older generation.
        observed_generation: None,
    };
    [("Complete", is_complete), ("Failed", !is_complete)].map(condition).into()
}

/// Whether `status` must shed some of its list.
pub fn is_too_large(status: &impl Serialize) -> bool {
    let escaped = |byte: &u8| if b"<>&".contains(byte) { r"\u0000".len() } else { 1 };
    serde_json::to_vec(status).is_ok_and(|json| json.iter().map(escaped).sum::<usize>() > MAX_STATUS)
}

pub fn phase_name(view: &View) -> String {
    let name =
        if view.phase == Phase::Done { view.manifest.state.to_string() } else { view.phase.to_string() };
    name.char_indices()
        .map(|(at, letter)| if at == 0 { letter.to_ascii_uppercase() } else { letter })
        .collect()
}

impl CaptureStatus {
    pub fn waiting(reason: StatusReason, message: &str) -> Self {
        Self {
            phase: Some("Pending".into()),
            reason: Some(reason.to_string()),
            message: Some(clip(message, MAX_MESSAGE)),
            ..Self::default()
        }
    }

    /// Ends an object that has no capture to take its status from.
    pub fn failed(self, reason: StatusReason, message: &str) -> Self {
        let is_cancelled = reason == StatusReason::Capture(Reason::Cancelled);
        Self {
            phase: Some(if is_cancelled { "Cancelled" } else { "Failed" }.into()),
            reason: Some(reason.to_string()),
            message: Some(clip(message, MAX_MESSAGE)),
            conditions: final_conditions(false, &reason.to_string(), message),
            completion_time: Some(this_second()),
            ..self
        }
    }

    pub fn running(view: &View) -> Self {
        let View { manifest, tally, .. } = view;
        let counted = |count| (tally.expected > 0).then_some(count);
        let is_waiting = view.phase == Phase::Pending && manifest.message.is_some();
        Self {
            phase: Some(phase_name(view)),
            reason: is_waiting.then(|| StatusReason::Waiting.to_string()),
            message: manifest.message.as_deref().map(|text| clip(text, MAX_MESSAGE)),
            capture_id: Some(manifest.id.clone()),
            finding: manifest.finding.as_deref().map(|text| clip(text, MAX_MESSAGE)),
            path: view.path.clone(),
            expected: counted(tally.expected),
            captured: counted(tally.captured),
            failed: counted(tally.failed),
            bytes: Some(tally.bytes.min(i64::MAX.unsigned_abs())).filter(|bytes| *bytes > 0),
            window_start: manifest.window.as_ref().map(|window| window.start.clone()),
            window_duration_ms: manifest.window.as_ref().map(|window| window.duration_ms),
            start_skew_us: manifest.start_skew_us,
            start_skew_uncertainty_us: manifest.start_skew_uncertainty_us,
            ..Self::default()
        }
    }

    /// `disruptions` says, by target, what became of its pod.
    pub fn ended(view: &View, disruptions: &HashMap<String, String>) -> Self {
        let manifest = &view.manifest;
        let (outcomes, failures) = failures(&manifest.targets, disruptions);
        let count = || format!("{} of {} targets captured", view.tally.captured, view.tally.expected);
        let mut message = manifest.message.clone().unwrap_or_else(count);
        if let Some(first) =
            failures.first().filter(|first| manifest.state != State::Cancelled && first.message != message)
        {
            message += &format!("; {} is {}: {}", first.name, first.outcome, first.message);
        }
        let reason = manifest.reason.map(|reason| reason.to_string());
        let of_targets = manifest
            .targets
            .iter()
            .flat_map(|target| target.warnings.iter().map(|warning| format!("{}: {warning}", target.name)));
        let warnings = manifest.warnings.iter().cloned().chain(of_targets).take(MAX_WARNINGS);
        let mut status = Self {
            conditions: final_conditions(
                manifest.state == State::Succeeded,
                reason.as_deref().unwrap_or("Succeeded"),
                &message,
            ),
            reason,
            message: Some(clip(&message, MAX_MESSAGE)),
            common_step_count: Some(manifest.common_steps.len() as u64).filter(|count| *count > 0),
            completion_time: Some(this_second()),
            outcomes,
            failures,
            warnings: warnings.map(|warning| clip(&warning, MAX_LINE)).collect(),
            ..Self::running(view)
        };
        while is_too_large(&status) && (status.failures.pop().is_some() || status.warnings.pop().is_some()) {}
        status
    }
}

/// A thousand missing pods must not hide the one that was lost, so the list has the first of each outcome, then the second.
fn failures(
    targets: &[TargetResult],
    disruptions: &HashMap<String, String>,
) -> (BTreeMap<String, u32>, Vec<TargetFailure>) {
    let (mut outcomes, mut failed) = (BTreeMap::new(), Vec::new());
    for target in targets {
        let nth = outcomes.entry(target.outcome.to_string()).or_default();
        *nth += 1;
        if !target.outcome.is_good() {
            failed.push((*nth, target));
        }
    }
    failed.sort_by_key(|(nth, _)| *nth);
    let describe = |(_, target): (u32, &TargetResult)| {
        let disruption = disruptions.get(&target.name).filter(|_| target.outcome != Outcome::Missing);
        let parts: Vec<_> = disruption.into_iter().chain(&target.message).map(String::as_str).collect();
        TargetFailure {
            name: target.name.clone(),
            rank: target.rank,
            outcome: target.outcome.to_string(),
            message: clip(&parts.join(": "), MAX_LINE),
        }
    };
    (outcomes, failed.into_iter().take(MAX_FAILURES).map(describe).collect())
}

#[cfg(test)]
mod tests {
    use sliceprof_core::capture::Tally;
    use sliceprof_core::{Manifest, Spec};

    use super::*;

    #[test]
    fn the_status_of_the_largest_slice_stays_under_16_kib_and_shows_the_rare_failure() {
        let target = |rank| TargetResult {
            name: format!("{rank:0>116}"),
            rank,
            warnings: vec!["w".repeat(5000)],
            ..TargetResult::failure(
                if rank == 2000 { Outcome::Lost } else { Outcome::Missing },
                "é\"\n".repeat(5000),
            )
        };
        let view = View {
            manifest: Manifest {
                state: State::Failed,
                finding: Some("f".repeat(5000)),
                targets: (0..2304).map(target).collect(),
                ..Manifest::default()
            },
            phase: Phase::Done,
            tally: Tally::default(),
            path: Some("p".repeat(1100)),
            spec: Spec::new("ns/job/j".parse().unwrap()),
            request_id: None,
        };
        let status = CaptureStatus::ended(&view, &HashMap::new());
        assert!(serde_json::to_vec(&status).unwrap().len() < 16 << 10);
        assert_eq!((status.outcomes["missing"], status.failures[1].rank), (2303, 2000));
    }
}
