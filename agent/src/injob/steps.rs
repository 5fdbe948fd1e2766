//! Passes a process's steps on to the coordinator.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use sliceprof_proto::link::step_report::{SlowSteps, Step};
use sliceprof_proto::link::{StepReply, StepReport};

use super::api::{HttpError, JobApi};
use super::caller::Caller;

const MAX_STEPS: usize = 1024;

#[derive(Deserialize)]
pub struct Report {
    /// The number of each step that has begun, with the nanoseconds that the one before it took.
    steps: Vec<(i64, Option<u64>)>,
    slow_steps: Option<Rule>,
    #[serde(default)]
    platform: String,
}

#[derive(Deserialize)]
struct Rule {
    factor: f64,
    sustain: u32,
    cooldown_ns: u64,
    budget: u32,
    window_ns: Option<u64>,
}

#[derive(Serialize)]
pub struct Reply {
    pause_ms: u64,
    notes: Vec<String>,
}

pub async fn report(
    State(api): State<Arc<JobApi>>,
    caller: Caller,
    Json(report): Json<Report>,
) -> Result<Json<Reply>, HttpError> {
    let newest = report.steps.iter().skip(report.steps.len().saturating_sub(MAX_STEPS));
    let report = StepReport {
        process: Some(caller.process),
        platform: report.platform,
        steps: newest.map(|&(number, time_ns)| Step { number, time_ns }).collect(),
        slow_steps: report.slow_steps.map(|Rule { factor, sustain, cooldown_ns, budget, window_ns }| {
            SlowSteps { factor, sustain, cooldown_ns, budget, window_ns }
        }),
    };
    let StepReply { pause_ms, notes } = api.link.report_steps(&api.agent, report).await?;
    Ok(Json(Reply { pause_ms, notes }))
}
