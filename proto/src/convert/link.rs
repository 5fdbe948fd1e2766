use std::time::Duration;

use sliceprof_core::link::{
    Declared, Evidence, Order, OrderedTarget, Readiness, Recording, Report, Stage, Status,
};
use sliceprof_core::spec::FreezeRisk;
use sliceprof_core::time::nanos;
use sliceprof_core::{ClockOffset, Outcome, RefInstant, Refusal, TargetResult, Window, check_name};

use crate::link::{self, order, report};
use crate::v1;

/// Bounds on what one target may add to the coordinator's state.
const MAX_TEXT: usize = 1000;
const MAX_WARNINGS: usize = 12;
const MAX_FILES: usize = 1000;
const MAX_STEP_RUNS: usize = 256;

pub(super) fn wire_nanos(duration: Duration) -> u64 {
    nanos(duration).unsigned_abs()
}

impl From<FreezeRisk> for link::FreezeRisk {
    fn from(risk: FreezeRisk) -> Self {
        match risk {
            FreezeRisk::None => Self::None,
            FreezeRisk::Possible => Self::Possible,
            FreezeRisk::Likely => Self::Likely,
        }
    }
}

impl From<link::FreezeRisk> for FreezeRisk {
    fn from(risk: link::FreezeRisk) -> Self {
        match risk {
            link::FreezeRisk::None => Self::None,
            link::FreezeRisk::Possible => Self::Possible,
            link::FreezeRisk::Likely => Self::Likely,
        }
    }
}

impl From<Declared> for link::Declared {
    fn from(Declared { job, rank, size, slice, address, name }: Declared) -> Self {
        Self { job, rank, size, slice, address: address.to_string(), name }
    }
}

impl TryFrom<link::Declared> for Declared {
    type Error = Refusal;

    fn try_from(
        link::Declared { job, rank, size, slice, address, name }: link::Declared,
    ) -> Result<Self, Refusal> {
        Self { job, rank, size, slice, address: address.parse()?, name }.checked()
    }
}

impl From<Order> for link::Order {
    fn from(order: Order) -> Self {
        let stage = match order.stage {
            Stage::Prepare { spread } => {
                order::Stage::Prepare(order::Prepare { spread_ns: wire_nanos(spread) })
            }
            Stage::Record(recording) => order::Stage::Record(order::Record {
                start: recording.window.start.0,
                duration_ns: wire_nanos(recording.window.duration),
                export_deadline: recording.export_deadline.0,
                delivery_deadline: recording.delivery_deadline.0,
                hold: recording.hold,
                probe: recording.probe,
            }),
            Stage::Cancel => order::Stage::Cancel(order::Cancel {}),
        };
        let target = |OrderedTarget { name, addresses, index, rank, slice }| order::Target {
            name,
            index,
            rank,
            slice,
            addresses: addresses.into_iter().map(String::from).collect(),
        };
        Self {
            capture: order.capture,
            round: order.round,
            stage: Some(stage),
            targets: order.targets.into_iter().map(target).collect(),
            backend: v1::Backend::from(order.backend).into(),
            tracer: Some(order.tracer.into()),
            job: order.job,
            size: order.size,
            logdir: order.logdir,
            session: order.session,
            dry_run: order.dry_run,
        }
    }
}

impl TryFrom<link::Order> for Order {
    type Error = Refusal;

    fn try_from(wire: link::Order) -> Result<Self, Refusal> {
        let stage = match wire
            .stage
            .ok_or_else(|| Refusal::invalid("the order's stage is unknown; upgrade the agent"))?
        {
            order::Stage::Prepare(prepare) => {
                Stage::Prepare { spread: Duration::from_nanos(prepare.spread_ns) }
            }
            order::Stage::Record(record) => Stage::Record(Recording {
                window: Window {
                    start: RefInstant(record.start),
                    duration: Duration::from_nanos(record.duration_ns),
                },
                export_deadline: RefInstant(record.export_deadline),
                delivery_deadline: RefInstant(record.delivery_deadline),
                hold: record.hold,
                probe: record.probe,
            }),
            order::Stage::Cancel(_) => Stage::Cancel,
        };
        // These three become file names on the agent's host.
        check_name("capture", &wire.capture)?;
        check_name("session", &wire.session)?;
        let target = |order::Target { name, addresses, index, rank, slice }| {
            check_name("target", &name)?;
            Ok(OrderedTarget {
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
            targets: wire.targets.into_iter().map(target).collect::<Result<_, Refusal>>()?,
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

impl From<Report> for link::Report {
    fn from(Report { capture, round, target, status }: Report) -> Self {
        let evidence = status.evidence().map(|evidence| link::Evidence {
            events: evidence.events,
            device_planes: evidence.device_planes,
            whole_steps: (evidence.whole_steps.iter())
                .map(|run| link::evidence::Run { first: *run.start(), last: *run.end() })
                .collect(),
            step_period_ns: evidence.step_period.map(wire_nanos),
            start_delay_ns: evidence.start_delay_ns,
        });
        let status = match status {
            Status::Preparing => None,
            Status::Ready(ready) => Some(report::Status::Ready(report::Ready {
                address: ready.address.into(),
                clock_offset_ns: ready.clock.nanos,
                clock_uncertainty_ns: ready.clock.uncertainty_nanos,
                round_trip_ns: wire_nanos(ready.round_trip),
                freeze_risk: link::FreezeRisk::from(ready.freeze_risk).into(),
            })),
            Status::Armed { bytes } => Some(report::Status::Armed(report::Armed { bytes })),
            Status::Spooled { bytes, problem, .. } => {
                Some(report::Status::Spooled(report::Spooled { bytes, problem }))
            }
            Status::Settled { result, .. } => Some(report::Status::Settled((*result).into())),
        };
        Self { capture, round, target, status, evidence, summary: bytes::Bytes::new() }
    }
}

impl TryFrom<link::Report> for Report {
    type Error = Refusal;

    fn try_from(wire: link::Report) -> Result<Self, Refusal> {
        let evidence = wire.evidence.unwrap_or_default();
        let evidence = Evidence {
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
        };
        let status = match wire.status {
            None => Status::Preparing,
            Some(report::Status::Ready(ready)) => Status::Ready(Readiness {
                freeze_risk: ready.freeze_risk().into(),
                address: ready.address.parse()?,
                clock: ClockOffset {
                    nanos: ready.clock_offset_ns,
                    uncertainty_nanos: ready.clock_uncertainty_ns,
                },
                round_trip: Duration::from_nanos(ready.round_trip_ns),
            }),
            Some(report::Status::Armed(armed)) => Status::Armed { bytes: armed.bytes },
            Some(report::Status::Spooled(report::Spooled { bytes, problem })) => {
                Status::Spooled { bytes, evidence, problem: problem.map(clipped) }
            }
            Some(report::Status::Settled(result)) => {
                Status::Settled { result: Box::new(bounded(result.into())), evidence }
            }
        };
        Ok(Self { capture: wire.capture, round: wire.round, target: wire.target, status })
    }
}

fn bounded(result: TargetResult) -> TargetResult {
    let is_final = !matches!(result.outcome, Outcome::Pending | Outcome::Ready);
    TargetResult {
        name: String::new(),
        address: String::new(),
        outcome: if is_final { result.outcome } else { Outcome::Failed },
        message: result.message.map(clipped),
        file: result.file.map(clipped),
        sha256: result.sha256.map(clipped),
        original_hostname: result.original_hostname.map(clipped),
        files: result.files.into_iter().take(MAX_FILES).map(clipped).collect(),
        warnings: result.warnings.into_iter().take(MAX_WARNINGS).map(clipped).collect(),
        ..result
    }
}

fn clipped(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}
