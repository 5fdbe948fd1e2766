//! `sliceprof status`.

use std::time::Duration;

use serde_json::{Value, json};
use sliceprof_client::Stub;
use sliceprof_core::RefInstant;
use sliceprof_core::ledger::JobStatus;
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::parse_duration;
use sliceprof_proto::v1;

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::terminal;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  sliceprof status --coordinator http://127.0.0.1:7450 --job train --since 12h"
)]
pub struct Args {
    /// A job that was started with `sliceprof run`
    #[arg(long, value_name = "NAME")]
    job: JobRef,
    /// How far back to show step times and incidents; a week is kept
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration)]
    since: Duration,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let client = args.connection.client()?;
    let request = v1::GetJobStatusRequest { job: args.job.to_string(), since: args.since.try_into().ok() };
    let status = JobStatus::from(client.call(Stub::get_job_status, request).await?);
    if args.json {
        terminal::json(&to_json(&args.job, &status));
    } else {
        terminal::print_status(&args.job, &status, client.flags.as_deref().unwrap_or_default());
    }
    Ok(Exit::Success)
}

fn to_json(job: &JobRef, status: &JobStatus) -> Value {
    let ms = |duration: Duration| duration.as_micros() as f64 / 1e3;
    let time = |time: RefInstant| terminal::to_the_second(&time.rfc3339());
    let ranks = status.ranks.iter().map(|rank| {
        json!({
            "rank": rank.rank,
            "host": rank.host,
            "step": rank.step,
            "step_time_ms": rank.step_time.map(ms),
            "idle_ms": rank.idle.as_millis(),
            "gone": rank.is_gone,
        })
    });
    let history = status.history.iter();
    let history =
        history.map(|at| json!({"time": time(at.time), "step": at.step, "step_time_ms": ms(at.step_time)}));
    let incidents = status.incidents.iter().map(|incident| {
        json!({
            "time": time(incident.time),
            "kind": incident.kind,
            "ranks": incident.ranks,
            "hosts": incident.hosts,
            "duration_ms": incident.duration.as_millis(),
            "ongoing": incident.is_ongoing,
            "cause": incident.cause,
            "capture_id": incident.capture_id,
        })
    });
    json!({
        "job": job,
        "state": status.state,
        "ranks": Value::from_iter(ranks),
        "history": Value::from_iter(history),
        "incidents": Value::from_iter(incidents),
    })
}
