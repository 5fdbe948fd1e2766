//! `sliceprof fetch`.

use sliceprof_client::{copy_session, fetch, writable_logdir};
use sliceprof_core::capture::Phase;
use sliceprof_logdir::Location;

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::follow;
use crate::terminal::{self, Audience, Progress};

const AFTER_HELP: &str = "\
Traces that never reached the logdir come from their agents' spools, into a new session.
The exit status is that of the copy: 0 whole, 3 partial, 1 nothing.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A capture's id, or the gs:// or s3:// URL of a session, which needs no coordinator
    #[arg(value_name = "ID|URL")]
    id: String,
    /// Where to copy it: a folder on this machine, gs://… or s3://…
    #[arg(long, value_name = "DIR|URL")]
    logdir: String,
    /// Print the copy's manifest, with its path, as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let audience = Audience { json: args.json, remote: None };
    if Location::is_url(&args.id) {
        let logdir = writable_logdir(&args.logdir, &Progress::new()).await?;
        let (manifest, path) = copy_session(&args.id, &logdir, &Progress::new()).await?;
        terminal::print_manifest(&manifest, Some(&path), audience);
        return Ok(manifest.state.into());
    }
    let client = args.connection.client()?;
    let view = follow::until(&client, &args.id, Phase::Done, &Progress::new()).await?;
    let logdir = writable_logdir(&args.logdir, &Progress::new()).await?;
    let copy = fetch(&client, view, &logdir, &Progress::new()).await?;
    terminal::print_capture(&copy, audience);
    Ok(copy.manifest.state.into())
}
