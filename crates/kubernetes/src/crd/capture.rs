//! ProfileCapture.

use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::request::{self, CaptureRequest};
use super::schema::{freeze, require};
use super::status::CaptureStatus;

/// What to capture. Only stop and ttlSecondsAfterFinished can be changed.
#[derive(Clone, Debug, CustomResource, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "sliceprof.dev",
    version = "v1alpha1",
    kind = "ProfileCapture",
    namespaced,
    shortname = "pcap",
    category = "sliceprof",
    status = "CaptureStatus",
    doc = "Profiles every host of a workload over the same instant, once. Deleting it cancels the capture if that still runs, and never deletes a trace.",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Captured", type_ = "integer", json_path = ".status.captured"),
    printcolumn(name = "Expected", type_ = "integer", json_path = ".status.expected"),
    printcolumn(name = "Skew-us", type_ = "integer", json_path = ".status.startSkewUs"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Finding", type_ = "string", json_path = ".status.finding"),
    printcolumn(name = "Path", type_ = "string", json_path = ".status.path", priority = "1"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = rules)]
pub struct ProfileCaptureSpec {
    #[serde(flatten)]
    pub request: CaptureRequest,
    /// Set this to end the window now and keep the data. Before the window it cancels.
    pub stop: Option<bool>,
    /// Delete this object so long after it has finished. Unset means never. The traces stay.
    #[schemars(range(max = i32::MAX))]
    pub ttl_seconds_after_finished: Option<u32>,
}

fn rules(schema: &mut Schema) {
    request::rules(schema);
    freeze(schema);
    require(
        schema,
        "!has(oldSelf.stop) || !oldSelf.stop || (has(self.stop) && self.stop)",
        "a stop cannot be undone",
    );
}
