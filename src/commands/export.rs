//! `sliceprof export`.

use crate::exit::Exit;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn run(_args: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("this build has no `export`")
}

/// Writes all hosts of the session at `session` to `file`, for `capture --export`.
pub async fn whole_session(_session: &str, _file: &std::path::Path) -> anyhow::Result<Exit> {
    anyhow::bail!("this build has no `export`")
}
