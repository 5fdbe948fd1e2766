//! `sliceprof status`.

use std::time::Duration;

use sliceprof_client::Stub;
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
    /// A job that was started with `sliceprof run` [default: yours on this host, or else the last]
    #[arg(long, value_name = "NAME")]
    job: Option<JobRef>,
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
    let (client, job) = args.connection.job(args.job).await?;
    let request = v1::GetJobStatusRequest { job: job.to_string(), since: args.since.try_into().ok() };
    let status = JobStatus::from(client.call(Stub::get_job_status, request).await?);
    if args.json {
        terminal::json(&status.to_json(&job));
    } else {
        terminal::print_status(&job, &status, client.flags.as_deref().unwrap_or_default());
    }
    Ok(Exit::Success)
}
