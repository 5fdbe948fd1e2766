//! `sliceprof fetch`.

use anyhow::Context;
use sliceprof_agent::Stranded;
use sliceprof_client::{copy_session, fetch, writable_logdir};
use sliceprof_core::Manifest;
use sliceprof_core::capture::Phase;
use sliceprof_logdir::{Location, Logdir, Session};

use super::run;
use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::follow;
use crate::terminal::{self, Audience, Progress};

const AFTER_HELP: &str = "\
Traces that never reached the logdir come from their agents' spools, into a new session.
Those that `sliceprof run` left on this host need no coordinator; fetch on each host into one logdir to join them.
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
    let stranded = Stranded::find(&run::state_dirs(), &args.id).await;
    stranded.problems.iter().for_each(|problem| terminal::note(&problem.message));
    let (manifest, logdir) = match (from_coordinator(&args).await, stranded.manifest()) {
        (Ok(copy), _) => copy,
        (Err(error), Some(rebuilt)) => {
            if args.connection.coordinator.is_some() {
                terminal::note(&format!("{error:#}. Fetching only what is on this host"));
            }
            (rebuilt, writable_logdir(&args.logdir, &Progress::new()).await?)
        }
        (Err(_), None) if !stranded.problems.is_empty() => return Ok(Exit::Failed),
        (Err(error), None) => return Err(error),
    };
    let manifest =
        add_stranded(&stranded, manifest, &logdir).await.context("cannot store this host's traces")?;
    let path = manifest.captured().next().map(|_| logdir.session_path(&manifest.session));
    terminal::print_manifest(&manifest, path.as_deref(), audience);
    Ok(manifest.state.into())
}

async fn from_coordinator(args: &Args) -> anyhow::Result<(Manifest, Logdir)> {
    let client = args.connection.capture(&args.id).await?;
    let view = follow::until(&client, &args.id, Phase::Done, &Progress::new()).await?;
    let logdir = writable_logdir(&args.logdir, &Progress::new()).await?;
    Ok((fetch(&client, view, &logdir, &Progress::new()).await?.manifest, logdir))
}

/// Other hosts may be adding theirs to the same session. Whoever loses a race for the manifest builds on the winner's.
async fn add_stranded(stranded: &Stranded, first: Manifest, logdir: &Logdir) -> anyhow::Result<Manifest> {
    if stranded.manifest().is_none() {
        return Ok(first);
    }
    let mut races_left = first.targets.len();
    loop {
        let session = Session::find(&logdir.session_path(&first.session)).await.ok();
        let stored = session.and_then(|session| session.manifest().ok()?.cloned());
        let stored = stored.filter(|stored| stored.id == first.id);
        let (is_first, mut manifest) = (stored.is_none(), stored.unwrap_or_else(|| first.clone()));
        let written = match stranded.add_to(&mut manifest, logdir).await? {
            false => Ok(()),
            true if is_first => logdir.write_manifest(&manifest).await,
            true => logdir.revise_manifest(&manifest).await,
        };
        match written {
            Err(sliceprof_logdir::Error::Taken(_)) if races_left > 0 => races_left -= 1,
            written => return Ok(written.map(|()| manifest)?),
        }
    }
}
