use std::time::Duration;

use sliceprof_core::link::{
    AssignedTarget, Assignment, Declared, Readiness, Recording, Stage, Status, StatusReport, TraceStats,
};
use sliceprof_core::steps::{StepClock, StepRange};
use sliceprof_core::time::nanos;
use sliceprof_core::{ApiError, ClockOffset, Outcome, RefInstant, TargetResult, Window, check_name};

use crate::link::{self, assignment, status_report};
use crate::v1;

/// Bounds on what one target may add to the coordinator's state.
const MAX_TEXT: usize = 1000;
const MAX_WARNINGS: usize = 12;
const MAX_FILES: usize = 1000;
const MAX_STEP_RUNS: usize = 256;

pub(super) fn wire_nanos(duration: Duration) -> u64 {
    nanos(duration).unsigned_abs()
}

impl From<Declared> for link::Declared {
    fn from(Declared { job, rank, size, slice, address, name, has_ended }: Declared) -> Self {
        Self { job: job.to_string(), rank, size, slice, address: address.to_string(), name, has_ended }
    }
}

impl TryFrom<link::Declared> for Declared {
    type Error = ApiError;

    fn try_from(
        link::Declared { job, rank, size, slice, address, name, has_ended }: link::Declared,
    ) -> Result<Self, ApiError> {
        Self { job: job.parse()?, rank, size, slice, address: address.parse()?, name, has_ended }.checked()
    }
}

impl From<Assignment> for link::Assignment {
    fn from(assignment: Assignment) -> Self {
        let stage = match assignment.stage {
            Stage::Prepare { spread, window } => assignment::Stage::Prepare(assignment::Prepare {
                spread_ns: wire_nanos(spread),
                window_ns: wire_nanos(window),
            }),
            Stage::Record(recording) => assignment::Stage::Record(assignment::Record {
                start: recording.window.start.0,
                duration_ns: wire_nanos(recording.window.duration),
                export_deadline: recording.export_deadline.0,
                delivery_deadline: recording.delivery_deadline.0,
                hold: recording.hold,
                probe: recording.probe,
                first_step: recording.steps.map(|steps| steps.first),
                last_step: recording.steps.map_or(0, |steps| steps.last),
            }),
            Stage::Cancel => assignment::Stage::Cancel(assignment::Cancel {}),
        };
        let target = |AssignedTarget { name, addresses, index, rank, slice }| assignment::Target {
            name,
            index,
            rank,
            slice,
            addresses: addresses.into_iter().map(String::from).collect(),
        };
        Self {
            capture: assignment.capture,
            round: assignment.round,
            stage: Some(stage),
            targets: assignment.targets.into_iter().map(target).collect(),
            backend: v1::Backend::from(assignment.backend).into(),
            tracer: Some(assignment.tracer.into()),
            job: assignment.job,
            size: assignment.size,
            logdir: assignment.logdir,
            session: assignment.session,
            dry_run: assignment.dry_run,
        }
    }
}

impl TryFrom<link::Assignment> for Assignment {
    type Error = ApiError;

    fn try_from(wire: link::Assignment) -> Result<Self, ApiError> {
        let stage = match wire.stage.ok_or_else(|| ApiError::invalid("the assignment has no stage"))? {
            assignment::Stage::Prepare(prepare) => Stage::Prepare {
                spread: Duration::from_nanos(prepare.spread_ns),
                window: Duration::from_nanos(prepare.window_ns),
            },
            assignment::Stage::Record(record) => Stage::Record(Recording {
                window: Window {
                    start: RefInstant(record.start),
                    duration: Duration::from_nanos(record.duration_ns),
                },
                export_deadline: RefInstant(record.export_deadline),
                delivery_deadline: RefInstant(record.delivery_deadline),
                hold: record.hold,
                probe: record.probe,
                steps: record.first_step.map(|first| StepRange { first, last: record.last_step }),
            }),
            assignment::Stage::Cancel(_) => Stage::Cancel,
        };
        // These three become file names on the agent's host.
        check_name("capture", &wire.capture)?;
        check_name("session", &wire.session)?;
        let target = |assignment::Target { name, addresses, index, rank, slice }| {
            check_name("target", &name)?;
            Ok(AssignedTarget {
                name,
                index,
                rank,
                slice,
                addresses: addresses.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
            })
        };
        Ok(Self {
            capture: wire.capture,
            round: wire.round,
            stage,
            targets: wire.targets.into_iter().map(target).collect::<Result<_, ApiError>>()?,
            backend: super::spec::backend(wire.backend)?,
            tracer: wire.tracer.unwrap_or_default().try_into()?,
            job: wire.job,
            size: wire.size,
            logdir: wire.logdir,
            session: wire.session,
            dry_run: wire.dry_run,
        })
    }
}

impl From<StatusReport> for link::StatusReport {
    fn from(StatusReport { capture, round, target, status }: StatusReport) -> Self {
        let evidence = status.evidence().map(|evidence| link::TraceStats {
            events: evidence.events,
            device_planes: evidence.device_planes,
            whole_steps: (evidence.whole_steps.iter())
                .map(|run| link::trace_stats::Run { first: *run.start(), last: *run.end() })
                .collect(),
            step_period_ns: evidence.step_period.map(wire_nanos),
            start_delay_ns: evidence.start_delay_ns,
            stopped_on_host: evidence.stopped_on_host,
        });
        let status =
            match status {
                Status::Preparing => None,
                Status::Ready(ready) => Some(status_report::Status::Ready(status_report::Ready {
                    address: ready.address.into(),
                    clock_offset_ns: ready.clock.nanos,
                    clock_uncertainty_ns: ready.clock.uncertainty_nanos,
                    round_trip_ns: wire_nanos(ready.round_trip),
                    may_freeze: ready.may_freeze,
                    backend: ready.backend.map(|backend| v1::Backend::from(backend).into()),
                    step_clock: ready.step_clock.map(|StepClock { step, at, period }| {
                        status_report::StepClock { step, at: at.0, period_ns: wire_nanos(period) }
                    }),
                })),
                Status::Armed { bytes } => Some(status_report::Status::Armed(status_report::Armed { bytes })),
                Status::Spooled { bytes, problem, .. } => {
                    Some(status_report::Status::Spooled(status_report::Spooled { bytes, problem }))
                }
                Status::Settled { result, .. } => Some(status_report::Status::Settled((*result).into())),
            };
        Self { capture, round, target, status, evidence, summary: bytes::Bytes::new() }
    }
}

impl TryFrom<link::StatusReport> for StatusReport {
    type Error = ApiError;

    fn try_from(wire: link::StatusReport) -> Result<Self, ApiError> {
        let evidence = wire.evidence.unwrap_or_default();
        let evidence = TraceStats {
            events: evidence.events,
            device_planes: evidence.device_planes,
            whole_steps: evidence
                .whole_steps
                .iter()
                .take(MAX_STEP_RUNS)
                .map(|run| run.first..=run.last)
                .collect(),
            step_period: evidence.step_period_ns.map(Duration::from_nanos),
            start_delay_ns: evidence.start_delay_ns,
            stopped_on_host: evidence.stopped_on_host,
        };
        let status = match wire.status {
            None => Status::Preparing,
            Some(status_report::Status::Ready(ready)) => Status::Ready(Readiness {
                may_freeze: ready.may_freeze,
                backend: ready.backend.map(super::spec::backend).transpose()?,
                step_clock: ready.step_clock.map(|clock| StepClock {
                    step: clock.step,
                    at: RefInstant(clock.at),
                    period: Duration::from_nanos(clock.period_ns),
                }),
                address: ready.address.parse()?,
                clock: ClockOffset {
                    nanos: ready.clock_offset_ns,
                    uncertainty_nanos: ready.clock_uncertainty_ns,
                },
                round_trip: Duration::from_nanos(ready.round_trip_ns),
            }),
            Some(status_report::Status::Armed(armed)) => Status::Armed { bytes: armed.bytes },
            Some(status_report::Status::Spooled(status_report::Spooled { bytes, problem })) => {
                Status::Spooled { bytes, evidence, problem: problem.map(clipped) }
            }
            Some(status_report::Status::Settled(result)) => {
                Status::Settled { result: Box::new(bounded(result)), evidence }
            }
        };
        Ok(Self { capture: wire.capture, round: wire.round, target: wire.target, status })
    }
}

fn bounded(mut wire: v1::Target) -> TargetResult {
    wire.files.truncate(MAX_FILES);
    wire.artifacts.truncate(MAX_FILES);
    wire.warnings.truncate(MAX_WARNINGS);
    let artifacts = wire.artifacts.iter_mut().flat_map(|artifact| {
        let path = artifact
            .path
            .as_mut()
            .map(|(v1::artifact::Path::File(text) | v1::artifact::Path::Url(text))| text);
        path.into_iter().chain(&mut artifact.sha256)
    });
    let texts = [&mut wire.message, &mut wire.file, &mut wire.sha256, &mut wire.original_hostname];
    for text in texts.into_iter().flatten().chain(&mut wire.files).chain(&mut wire.warnings).chain(artifacts)
    {
        *text = clipped(std::mem::take(text));
    }
    let result = TargetResult { name: String::new(), address: String::new(), ..wire.into() };
    TargetResult {
        outcome: if result.outcome.is_final() { result.outcome } else { Outcome::Failed },
        ..result
    }
}

pub(super) fn clipped(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}
