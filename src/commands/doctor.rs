//! `sliceprof doctor`.

use crate::exit::Exit;
use crate::flags::target::TargetFlags;
use crate::terminal::{self, Audience};

const AFTER_HELP: &str = "\
It checks the logdir, the spools, the clocks, and that each profiler answers and is free.
It holds each profiler's lock for an instant. The exit status is what a capture's would be.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Print the answer as one line of JSON, shaped like a manifest
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetFlags,
}

pub async fn run(mut args: Args) -> anyhow::Result<Exit> {
    // With no logdir to check there is still the rest.
    let scratch =
        (args.target.is_direct() && args.target.logdir.is_none()).then(tempfile::tempdir).transpose()?;
    if let Some(scratch) = &scratch {
        args.target.logdir = Some(scratch.path().to_string_lossy().into());
    }
    let route = args.target.route().await?;
    let checked = route.client.check(&route.spec).await;
    route.close().await;
    let view = checked?;
    terminal::print_capture(&view, Audience { json: args.json, remote: None });
    Ok(view.manifest.state.into())
}
