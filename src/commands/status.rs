//! `sliceprof status`.

use std::time::Duration;

use sliceprof_client::Stub;
use sliceprof_core::ledger::{JobStatus, Phase};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::parse_duration;
use sliceprof_proto::v1;

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::terminal;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const STALE_AFTER: Duration = Duration::from_secs(8);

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
    /// Show it anew every two seconds, through restarts, until the job has finished
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let (client, job) = args.connection.job(args.job).await?;
    let request = v1::GetJobStatusRequest { job: job.to_string(), since: args.since.try_into().ok() };
    let mut has_shown = false;
    loop {
        // A call waits for minutes for a coordinator that has gone, and the screen would look current.
        let patience = if has_shown { STALE_AFTER } else { Duration::MAX };
        let answer = tokio::time::timeout(patience, client.call(Stub::get_job_status, request.clone())).await;
        let silent = |_| Err(sliceprof_core::ApiError::unavailable("the coordinator does not answer"));
        match answer.unwrap_or_else(silent).map(JobStatus::from) {
            Ok(status) => {
                if args.json {
                    terminal::json(&status.to_json(&job));
                } else {
                    if args.watch {
                        terminal::turn_page(has_shown);
                    }
                    terminal::print_status(&job, &status, client.flags.as_deref().unwrap_or_default());
                }
                has_shown = true;
                if !args.watch || status.phase == Some(Phase::Finished) || terminal::is_unread() {
                    return Ok(Exit::Success);
                }
            }
            Err(error) if has_shown => terminal::note(&format!("This is stale: {error}")),
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}
