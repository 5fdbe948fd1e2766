//! `sliceprof report`.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Context;
use serde::Serialize;
use sliceprof_core::artifact::Format;
use sliceprof_logdir::Session;
use sliceprof_report::{HangReport, Peers, Report, SessionSummary, StacksReport, Unreadable};

use super::export::OutputFile;
use crate::exit::Exit;
use crate::terminal::{self, quoted};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A session folder, a logdir or its parent (the newest session), or one trace; local, s3:// or gs://. A folder
    /// may hold XSpaces, JSON traces of PyTorch or JAX, or Flight Recorder dumps. Several are read as the parts of one capture
    #[arg(value_name = "SESSION_OR_LOGDIR", required = true)]
    sessions: Vec<String>,
    /// The loop to analyse, by the name of its step marker or its program [default: the one that takes most time]
    #[arg(long, value_name = "NAME")]
    step_name: Option<String>,
    /// The ranks that do the same work, as in 0-3,4-7 or 0+2,1+3 [default: inferred from the traces]
    #[arg(long, value_name = "GROUPS")]
    peers: Option<Peers>,
    /// Compare each host with itself in a healthy run of the job: a session, or a saved `report --json`
    #[arg(long, value_name = "SESSION_OR_JSON")]
    baseline: Option<String>,
    /// Print everything as one JSON object, which `compare` takes as a baseline
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with a heat map and a timeline, or with the groups of stacks
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    // A page that cannot be written should fail before the traces are read, not after.
    let page = args.html.as_deref().map(OutputFile::create).transpose()?;
    let step_name = args.step_name.as_deref();
    let session = match step_name.is_some() || args.peers.is_some() || args.baseline.is_some() {
        true => Session::find_traces(&args.sessions).await?,
        false => Session::find_all(&args.sessions).await?,
    };
    if session.is_stacks() {
        let report = StacksReport::read(&session).await?;
        if let Some(page) = page {
            report.write_html(page.file()?).with_context(|| page.cannot_write())?;
            page.publish()?;
        }
        return Ok(print(&report, &report.unreadable, args.json));
    }
    if session.is_flight_recorder() {
        let report = HangReport::read(&session).await?;
        if let Some(page) = page {
            report.write_html(page.file()?).with_context(|| page.cannot_write())?;
            page.publish()?;
        }
        return Ok(print(&report, &report.unreadable, args.json));
    }
    let opens_in_xprof = session.traces().iter().any(|trace| trace.format == Format::XSpace);
    let mut summaries = SessionSummary::read(session, step_name).await?;
    if let Some(peers) = &args.peers {
        summaries.set_peers(peers)?;
    }
    if let Some(baseline) = &args.baseline {
        summaries.set_baseline(&super::compare::load(baseline, step_name).await?)?;
    }
    if let Some(page) = page {
        summaries.write_html(page.file()?).await.with_context(|| page.cannot_write())?;
        page.publish()?;
    }
    let report = summaries.report();
    let exit = print(&report, &report.unreadable, args.json);
    if !args.json {
        terminal::out(&format!("\nDetail     {}", detail_command(&report, opens_in_xprof)));
    }
    Ok(exit)
}

/// XProf finds only XSpaces, and only under `plugins/profile`.
fn detail_command(report: &Report, opens_in_xprof: bool) -> String {
    match report.logdir().filter(|_| opens_in_xprof) {
        Some(logdir) if !logdir.starts_with("s3://") => format!("xprof --logdir {}", quoted(logdir)),
        Some(_) => {
            format!("sliceprof fetch {} --logdir logs && xprof --logdir logs", quoted(report.session()))
        }
        None => {
            format!("sliceprof export {} -o job.pftrace    # for ui.perfetto.dev", quoted(report.session()))
        }
    }
}

fn print(report: &(impl Display + Serialize), unreadable: &[Unreadable], json: bool) -> Exit {
    if json {
        unreadable.iter().for_each(|file| terminal::error(&file.to_string()));
        terminal::json(report);
    } else {
        terminal::out(report.to_string().trim_end());
    }
    if unreadable.is_empty() { Exit::Success } else { Exit::Partial }
}
