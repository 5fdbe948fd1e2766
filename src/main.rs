//! The one binary: flags and terminal output. The work is done by the crates beside it.

mod capture_tpu_profile;
mod cli;
mod commands;
mod direct;
mod exit;
mod flags;
mod follow;
mod interrupts;
mod local;
mod logging;
mod terminal;
mod tpu_monitoring;

use std::process::ExitCode;

use crate::cli::{Cli, Command};
use crate::exit::Exit;

fn main() -> ExitCode {
    let result = Cli::from_args(std::env::args_os().collect()).and_then(run);
    let mut exit = result.unwrap_or_else(|error| Exit::after(&error));
    if let Some(cause) = terminal::lost_output() {
        terminal::error(cause);
        exit = exit.max(Exit::Failed);
    }
    exit.into()
}

fn run(cli: Cli) -> anyhow::Result<Exit> {
    match &cli.command {
        Command::Run(args) if commands::run::is_launcher() => return Ok(commands::run::launch(args)),
        Command::Run(args) if !commands::run::is_sidecar() => return Ok(commands::run::run(args)),
        _ => {}
    }
    cli.logging.install(matches!(cli.command, Command::Coordinator(_) | Command::Agent(_)));
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    direct::raise_open_file_limit();

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if matches!(cli.command, Command::Agent(_) | Command::Run(_)) {
        // A training host has hundreds of cores, and they are the job's.
        runtime.worker_threads(2);
    }
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(cli.command.run());
    // A read of standard input may still be waiting.
    runtime.shutdown_background();
    result
}
