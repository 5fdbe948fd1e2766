//! `sliceprof crd`.

use crate::exit::Exit;
use crate::terminal;

const AFTER_HELP: &str = "\
Example, to install or upgrade them:
  sliceprof crd | kubectl apply --server-side --force-conflicts -f -";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {}

pub fn run(_args: Args) -> anyhow::Result<Exit> {
    terminal::out(sliceprof_kubernetes::definitions().map_err(anyhow::Error::from_boxed)?.trim_end());
    Ok(Exit::Success)
}
