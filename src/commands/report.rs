//! `sliceprof report`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use sliceprof_logdir::Session;
use sliceprof_report::Recording;

use super::export::Draft;
use crate::exit::Exit;
use crate::terminal;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A session folder, a logdir or its parent (the newest session), or one trace; local, s3:// or gs://.
    /// Several are read as the parts of one capture
    #[arg(value_name = "SESSION_OR_LOGDIR", required = true)]
    sessions: Vec<String>,
    /// Print everything as one JSON object, which `compare` takes as a baseline
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with a heat map and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    // A page that cannot be written should fail before the traces are read, not after.
    let page = args.html.as_deref().map(Draft::create).transpose()?;
    let recording = Recording::read(Session::find_all(&args.sessions).await?).await?;
    if let Some(page) = page {
        page.file()?.write_all(recording.html().await.as_bytes()).with_context(|| page.cannot_write())?;
        page.publish()?;
    }
    let report = recording.report();
    if args.json {
        report.unreadable.iter().for_each(|file| terminal::error(&file.to_string()));
        terminal::json(&report);
    } else {
        terminal::out(report.to_string().trim_end());
    }
    Ok(if report.unreadable.is_empty() { Exit::Success } else { Exit::Partial })
}
