use sliceprof_core::ApiError;
use sliceprof_core::schedule::{Due, Every, Run, RunResult, Schedule, ScheduleSpec};

use super::{duration, timestamp, wire_duration};
use crate::v1::{self, schedule};

impl TryFrom<v1::ScheduleSpec> for ScheduleSpec {
    type Error = ApiError;

    fn try_from(wire: v1::ScheduleSpec) -> Result<Self, ApiError> {
        Ok(Self {
            capture: wire.capture.unwrap_or_default().try_into()?,
            every: Every::from_fields(duration("every", wire.every)?, wire.every_steps)?,
            count: wire.count,
            history_limit: wire.history_limit,
            min_gap: duration("min_gap", wire.min_gap)?,
        })
    }
}

impl From<ScheduleSpec> for v1::ScheduleSpec {
    fn from(spec: ScheduleSpec) -> Self {
        let (every, every_steps) = match spec.every {
            Every::Time(time) => (Some(time), None),
            Every::Steps(steps) => (None, Some(steps)),
        };
        Self {
            capture: Some(spec.capture.into()),
            every: wire_duration(every),
            every_steps,
            count: spec.count,
            history_limit: spec.history_limit,
            min_gap: wire_duration(spec.min_gap),
        }
    }
}

impl From<Schedule> for v1::Schedule {
    fn from(from: Schedule) -> Self {
        let state = match (from.is_finished(), from.suspended) {
            (true, _) => schedule::State::Finished,
            (false, true) => schedule::State::Suspended,
            (false, false) => schedule::State::Active,
        };
        let run = |run: Run| schedule::Run {
            time: Some(timestamp(run.at)),
            step: run.step,
            result: Some(match run.result {
                RunResult::Started(id) => schedule::run::Result::Capture(id),
                RunResult::Skipped(why) => schedule::run::Result::Skipped(why),
            }),
            ..schedule::Run::default()
        };
        Self {
            id: from.id,
            request_id: from.request_id.unwrap_or_default(),
            spec: Some(from.spec.into()),
            state: state.into(),
            requested_by: from.caller,
            create_time: Some(timestamp(from.created)),
            next: from.next.map(|due| match due {
                Due::At(time) => schedule::Next::NextTime(timestamp(time)),
                Due::Step(step) => schedule::Next::NextStep(step),
            }),
            started: from.started,
            skipped: from.skipped,
            last_run: from.latest.map(run),
            runs: from.runs.into_iter().map(run).collect(),
        }
    }
}
