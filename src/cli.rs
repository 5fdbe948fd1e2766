//! The command line's shape.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::capture_tpu_profile;
use crate::commands::{
    agent, capture, compare, completions, coordinator, crd, dashboard, doctor, export, fetch, manage, query,
    report, run, schedule, status,
};
use crate::exit::Exit;
use crate::logging::Logging;

const AFTER_HELP: &str = "\
Examples:
  sliceprof run -- python train.py
  sliceprof status
  sliceprof capture --steps 5 --logdir logs
  sliceprof capture --service_addr host-0:9012,host-1:9012 --logdir logs --duration 2s
  sliceprof report logs

Every flag works with - and with _. Exit status: 0 all captured, 1 failed, 2 bad request, 3 partial,
4 regression, 130 interrupted.";

/// The switches of capture_tpu_profile.
const NEGATABLE: [&str; 2] = ["include-dataset-ops", "display-timestamp"];

/// What `-h` shows of the commands that have many flags.
const COMMON_FLAGS: [(&str, &str); 5] = [
    ("run", "command job logdir stall_after abort_after webhook coordinator"),
    ("capture", "service_addr coordinator job logdir duration steps backend hosts json"),
    ("doctor", "service_addr coordinator job logdir json"),
    ("coordinator", "listen logdir state_dir access_file kubernetes stall_after webhook"),
    ("agent", "coordinator name state_dir target token_file"),
];

/// Profile every host of a training job over the same instant.
#[derive(Debug, Parser)]
#[command(name = "sliceprof", version, after_help = AFTER_HELP, max_term_width = 110, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Start a job so that it can be profiled, and record its hangs and slowdowns
    Run(Box<run::Args>),
    /// Profile every host of a job at the same time, into one XProf logdir
    Capture(Box<capture::Args>),
    /// Check that each host can be profiled, without recording
    Doctor(Box<doctor::Args>),
    /// Analyse a session: why the job is slow or hangs, and on which hosts
    Report(report::Args),
    /// Write a session as one Perfetto trace
    Export(export::Args),
    /// Compare two sessions, and fail if steps have become slower
    Compare(compare::Args),
    /// Show a job's steps now, its step time over the last hours, and its hangs, pauses and slowdowns
    Status(status::Args),
    /// Print a private link to the dashboard, and serve it until Ctrl-C
    Dashboard(dashboard::Args),
    /// List the jobs that a coordinator knows
    Jobs(query::JobsArgs),
    /// List captures, newest first
    List(query::ListArgs),
    /// Show one capture's state and its hosts' outcomes
    Show(manage::Args),
    /// Wait for a capture to end, and exit with its status
    Wait(manage::Args),
    /// End a capture's window now, and keep the data
    Stop(manage::Args),
    /// End a capture, and discard what is not stored yet
    Cancel(manage::Args),
    /// Download a capture, including traces that agents could not upload
    Fetch(fetch::Args),
    /// Capture a job at regular intervals of time or steps
    Schedule(Box<schedule::Args>),
    /// Run the central service, which schedules captures and monitors jobs
    Coordinator(Box<coordinator::Args>),
    /// Run the per-host service, for a job that does not use `run`
    Agent(Box<agent::Args>),
    /// Print the Kubernetes CustomResourceDefinitions
    Crd(crd::Args),
    /// Print a script that completes commands and flags in your shell
    Completions(completions::Args),
}

impl Cli {
    /// Bad usage is a [`clap::Error`], and so is a request for the help or the version.
    pub fn from_args(args: Vec<OsString>) -> anyhow::Result<Self> {
        if !args.first().is_some_and(|program| capture_tpu_profile::is_our_name(program)) {
            return Ok(Self::from_words(args)?);
        }
        let mut cli = Self::from_words(capture_tpu_profile::from_absl(args.into_iter().skip(1))?)?;
        if let Command::Capture(args) = &mut cli.command {
            capture_tpu_profile::apply_defaults(&mut args.target.spec);
        }
        Ok(cli)
    }

    fn from_words(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let command = without_empty_variables(Self::with_short_help());
        Self::from_arg_matches(&command.try_get_matches_from(with_hyphens(words))?)
    }

    /// Puts each command's common flags first, and leaves the others to `--help`.
    fn with_short_help() -> clap::Command {
        COMMON_FLAGS.iter().fold(Self::command(), |all, (name, common)| {
            let arrange = |flag: clap::Arg| match common.split(' ').position(|id| flag.get_id() == id) {
                Some(place) => flag.help_heading(None).display_order(place),
                None => {
                    let place = flag.get_display_order() + common.len();
                    flag.display_order(place).hide_short_help(true)
                }
            };
            all.mut_subcommand(name, |command| command.mut_args(arrange))
        })
    }
}

impl Command {
    pub async fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Run(args) => run::run_sidecar(*args).await,
            Self::Capture(args) => capture::run(*args).await,
            Self::Doctor(args) => doctor::run(*args).await,
            Self::Report(args) => report::run(args).await,
            Self::Export(args) => export::run(args).await,
            Self::Compare(args) => compare::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Dashboard(args) => dashboard::run(args).await,
            Self::Jobs(args) => query::jobs(args).await,
            Self::List(args) => query::list(args).await,
            Self::Show(args) => manage::show(args).await,
            Self::Wait(args) => manage::wait(args).await,
            Self::Stop(args) => manage::stop(args).await,
            Self::Cancel(args) => manage::cancel(args).await,
            Self::Fetch(args) => fetch::run(args).await,
            Self::Schedule(args) => schedule::run(*args).await,
            Self::Coordinator(args) => coordinator::run(*args).await,
            Self::Agent(args) => agent::run(*args).await,
            Self::Crd(args) => crd::run(args),
            Self::Completions(args) => Ok(completions::run(&args, Cli::with_short_help())),
        }
    }
}

/// Templates and launch scripts set a variable to nothing where they mean not to set it.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty =
        |flag: &clap::Arg| flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    command
        .mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag })
        .mut_subcommands(without_empty_variables)
}

/// Turns `--service_addr=a_b` into `--service-addr=a_b`, and absl's `--noflag` into `--flag=false`.
fn with_hyphens(args: impl IntoIterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut past_flags = false;
    args.into_iter().map(move |arg| {
        past_flags |= arg == "--";
        match arg.to_str().filter(|text| text.starts_with("--") && !past_flags) {
            Some(text) => {
                let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
                let flag = flag.replace('_', "-");
                match flag.strip_prefix("--no").filter(|name| value.is_empty() && NEGATABLE.contains(name)) {
                    Some(name) => format!("--{name}=false").into(),
                    None => format!("{flag}{value}").into(),
                }
            }
            None => arg,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        for (name, common) in COMMON_FLAGS {
            let command = Cli::command().find_subcommand(name).unwrap().clone();
            assert!(
                common.split(' ').all(|id| command.get_arguments().any(|flag| flag.get_id() == id)),
                "{name}"
            );
        }
        Cli::with_short_help().debug_assert();
    }

    #[test]
    fn underscores_change_in_flags_and_nowhere_else() {
        let args = ["--service_addr=a_b:1", "--log_dir", "my_logs", "--", "--a_b"].map(OsString::from);
        assert_eq!(
            with_hyphens(args).collect::<Vec<_>>(),
            ["--service-addr=a_b:1", "--log-dir", "my_logs", "--", "--a_b"]
        );
    }
}
