use sliceprof_core::capture::{Phase, Tally, View};
use sliceprof_core::{ApiError, Manifest, ManifestWindow, RefInstant, Spec, State, check_name};

use super::{given, instant, same_variants, timestamp};
use crate::v1;

same_variants!(
    Phase,
    v1::Phase,
    Pending,
    [Pending, Preparing, Probing, Recording, Delivering, Cancelling, Finalizing, Done]
);
same_variants!(State, v1::State, Failed, [Running, Succeeded, Partial, Failed, Cancelled]);

impl From<Tally> for v1::Progress {
    fn from(Tally { expected, preparing, ready, armed, spooled, captured, failed, bytes }: Tally) -> Self {
        Self { expected, preparing, ready, armed, spooled, captured, failed, bytes }
    }
}

impl From<v1::Progress> for Tally {
    fn from(wire: v1::Progress) -> Self {
        let v1::Progress { expected, preparing, ready, armed, spooled, captured, failed, bytes } = wire;
        Self { expected, preparing, ready, armed, spooled, captured, failed, bytes }
    }
}

impl From<View> for v1::Capture {
    fn from(view: View) -> Self {
        let manifest = view.manifest;
        let window = |window: ManifestWindow| v1::Window {
            start: RefInstant::from_rfc3339(&window.start).map(timestamp),
            duration_ms: window.duration_ms,
        };
        Self {
            id: manifest.id,
            request_id: view.request_id.unwrap_or_default(),
            spec: Some(view.spec.into()),
            phase: v1::Phase::from(view.phase).into(),
            state: v1::State::from(manifest.state).into(),
            reason: manifest.reason.map(|reason| reason.to_string()).unwrap_or_default(),
            message: manifest.message.unwrap_or_default(),
            finding: manifest.finding.unwrap_or_default(),
            session: manifest.session,
            path: view.path.unwrap_or_default(),
            requested_by: manifest.requested_by,
            trigger: manifest.trigger.unwrap_or_default(),
            create_time: RefInstant::from_rfc3339(&manifest.created).map(timestamp),
            window: manifest.window.map(window),
            attempts: manifest.attempts,
            start_skew_us: manifest.start_skew_us,
            start_skew_uncertainty_us: manifest.start_skew_uncertainty_us,
            common_steps: manifest.common_steps,
            warnings: manifest.warnings,
            progress: Some(view.tally.into()),
            targets: manifest.targets.into_iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<v1::Capture> for View {
    type Error = ApiError;

    fn try_from(wire: v1::Capture) -> Result<Self, ApiError> {
        let (phase, state) = (wire.phase().into(), wire.state().into());
        let spec = Spec::try_from(wire.spec.unwrap_or_default())?;
        // A client makes a folder of this name.
        check_name("session", &wire.session)?;
        let window = |window: v1::Window| ManifestWindow {
            start: instant(window.start).rfc3339(),
            duration_ms: window.duration_ms,
        };
        let manifest = Manifest {
            format: Manifest::FORMAT,
            id: wire.id,
            session: wire.session,
            state,
            reason: wire.reason.parse().ok(),
            message: given(wire.message),
            finding: given(wire.finding),
            job: spec.job.to_string(),
            backend: spec.backend,
            requested_by: wire.requested_by,
            trigger: given(wire.trigger),
            created: instant(wire.create_time).rfc3339(),
            window: wire.window.map(window),
            attempts: wire.attempts,
            start_skew_us: wire.start_skew_us,
            start_skew_uncertainty_us: wire.start_skew_uncertainty_us,
            common_steps: wire.common_steps,
            warnings: wire.warnings,
            targets: wire.targets.into_iter().map(Into::into).collect(),
        };
        let tally = wire.progress.unwrap_or_default().into();
        Ok(Self { manifest, phase, tally, path: given(wire.path), spec, request_id: given(wire.request_id) })
    }
}
