//! ProfileSchedule.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use sliceprof_core::ApiError;
use sliceprof_core::schedule::{Every, ScheduleSpec};

use super::request::{self, CaptureRequest};
use super::schema::{Span, conditions, duration, freeze, require, require_span};

/// What to capture, and when. Only suspend can be changed.
#[derive(Clone, Debug, CustomResource, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "sliceprof.dev",
    version = "v1alpha1",
    kind = "ProfileSchedule",
    namespaced,
    shortname = "psched",
    category = "sliceprof",
    status = "ScheduleStatus",
    doc = "Captures a workload again and again, by time or by steps. Deleting it ends the schedule and cancels a run that is going, and never deletes a trace.",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Every", type_ = "string", json_path = ".spec.every"),
    printcolumn(name = "Every-steps", type_ = "integer", json_path = ".spec.everySteps"),
    printcolumn(name = "Started", type_ = "integer", json_path = ".status.started"),
    printcolumn(name = "Skipped", type_ = "integer", json_path = ".status.skipped"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules)]
pub struct ProfileScheduleSpec {
    /// What each run captures: the spec of a ProfileCapture, without stop and ttlSecondsAfterFinished.
    #[schemars(transform = request::rules)]
    capture: CaptureRequest,
    /// The time between runs, such as 30m. The first comes after one interval.
    every: Option<Span>,
    /// The steps between runs, in place of every. The job must run under `sliceprof run`, or use the Python package.
    #[schemars(range(min = 1, max = i32::MAX))]
    every_steps: Option<u32>,
    /// How many captures to start. Unset means no end.
    #[schemars(range(min = 1, max = i32::MAX))]
    count: Option<u32>,
    /// How many started runs, and how many skipped ones, to keep. Unset means 10.
    #[schemars(range(max = 100))]
    history_limit: Option<u32>,
    /// The least time from one run's start to the next. Unset means 10s.
    min_gap: Option<Span>,
    /// Start no runs while this is true.
    pub suspend: Option<bool>,
}

fn rules(schema: &mut Schema) {
    require(schema, "has(self.every) != has(self.everySteps)", "give exactly one of every and everySteps");
    require_span(schema, "every", "1s", "720h");
    require_span(schema, "minGap", "0s", "720h");
    let is_open_ended = "has(self.capture.openEnded) && self.capture.openEnded";
    require(
        schema,
        &format!("!({is_open_ended})"),
        "nobody would stop an openEnded run; give a duration or steps",
    );
    freeze(schema);
}

impl ProfileScheduleSpec {
    pub fn to_spec(&self, namespace: &str) -> Result<ScheduleSpec, ApiError> {
        Ok(ScheduleSpec {
            capture: self.capture.to_spec(namespace)?,
            every: Every::from_fields(duration(&self.every)?, self.every_steps)?,
            count: self.count,
            history_limit: self.history_limit,
            min_gap: duration(&self.min_gap)?,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// Pending, Active, Suspended, Finished or Failed.
    pub phase: Option<String>,
    /// Why it is Pending or Failed, as a stable word.
    pub reason: Option<String>,
    /// The cause and the remedy.
    pub message: Option<String>,
    /// Complete once count runs have started and ended; Failed if the schedule was refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "conditions")]
    pub conditions: Vec<Condition>,
    /// The id that `sliceprof schedule` knows it by.
    pub schedule_id: Option<String>,
    /// When the next run is due.
    pub next_time: Option<Time>,
    /// The step at which the next run is due.
    pub next_step: Option<i64>,
    /// How many runs started a capture.
    pub started: Option<u32>,
    /// How many started none.
    pub skipped: Option<u32>,
    /// The latest runs, oldest first, as many as fit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// When it was due.
    pub time: Option<Time>,
    /// The job's step then, for a schedule by steps.
    pub step: Option<i64>,
    /// Skipped, or the phase of its capture.
    pub phase: Option<String>,
    /// Why it was skipped, or did not succeed.
    pub message: Option<String>,
    /// The id that `sliceprof show` and `sliceprof fetch` take.
    pub capture_id: Option<String>,
    /// The session's folder or URL.
    pub path: Option<String>,
    /// The report's one-line answer.
    pub finding: Option<String>,
}
