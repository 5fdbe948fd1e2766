use sliceprof_core::artifact::{Artifact, ArtifactFields, ArtifactPath, Format};
use sliceprof_core::{Outcome, TargetResult};

use super::same_variants;
use crate::v1::{self, artifact};

same_variants!(
    Outcome,
    v1::Outcome,
    Failed,
    [
        Pending,
        Ready,
        Captured,
        Empty,
        Busy,
        Unreachable,
        Missing,
        Late,
        Lost,
        TimedOut,
        Undelivered,
        Cancelled,
        Failed
    ]
);

/// Writes both conversions from one list of the fields that are the same on either side.
macro_rules! convert_target {
    ($($field:ident),+) => {
        impl From<TargetResult> for v1::Target {
            fn from(from: TargetResult) -> Self {
                let ArtifactFields { file, bytes, sha256, files, artifacts } = from.artifacts.into();
                let artifacts = artifacts.into_iter().map(Into::into).collect();
                let outcome = v1::Outcome::from(from.outcome).into();
                Self { outcome, file, bytes, sha256, files, artifacts, $($field: from.$field),+ }
            }
        }
        impl From<v1::Target> for TargetResult {
            fn from(from: v1::Target) -> Self {
                let outcome = from.outcome().into();
                let v1::Target { file, bytes, sha256, files, artifacts, .. } = from;
                let artifacts = artifacts.into_iter().filter_map(artifact_from).collect();
                let artifacts = ArtifactFields { file, bytes, sha256, files, artifacts }.into();
                Self { outcome, artifacts, $($field: from.$field),+ }
            }
        }
    };
}
convert_target! {
    name, address, rank, slice, message, clock_offset_us, clock_uncertainty_us, start_delay_us, shift_ns,
    original_hostname, blanked_constants, export_ms, stopped_on_host, warnings
}

impl From<Artifact> for v1::Artifact {
    fn from(Artifact { format, path, bytes, sha256 }: Artifact) -> Self {
        let path = match path {
            ArtifactPath::File(name) => artifact::Path::File(name),
            ArtifactPath::Url(url) => artifact::Path::Url(url),
        };
        Self { format: format.to_string(), path: Some(path), bytes, sha256 }
    }
}

fn artifact_from(v1::Artifact { format, path, bytes, sha256 }: v1::Artifact) -> Option<Artifact> {
    let path = match path? {
        artifact::Path::File(name) => ArtifactPath::File(name),
        artifact::Path::Url(url) => ArtifactPath::Url(url),
    };
    Some(Artifact { format: format.parse().unwrap_or(Format::Other), path, bytes, sha256 })
}
