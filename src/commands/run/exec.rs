//! Replaces this process with the job's command.

use std::env;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use sliceprof_agent::say;

use super::args::{AGENT_VARIABLE, Args, DIR_VARIABLE, PID_VARIABLE};
use super::coordinator::IGNORED_FLAGS;
use super::folder::{self, Folder};
use super::{file_limit, sidecar};
use crate::exit::Exit;
use crate::terminal;

/// Returns only if the command cannot be run.
pub fn run(args: &Args) -> Exit {
    let Some((program, arguments)) = args.command.split_first() else { return Exit::Refused };
    file_limit::catch_signal();
    let mut command = Command::new(program);
    command.args(arguments).env(DIR_VARIABLE, "");
    if let Err(error) = add_hook(args, &mut command) {
        say(&format!("{error:#}; the job runs on, unwatched"));
    }
    let cause = command.exec();
    let program = program.to_string_lossy();
    if cause.kind() == ErrorKind::NotFound {
        terminal::error(&format!("{program}: command not found; check its name, and PATH"));
        return Exit::CommandNotFound;
    }
    terminal::error(&format!("cannot run {program}: {cause}"));
    Exit::CommandNotRunnable
}

fn add_hook(args: &Args, command: &mut Command) -> anyhow::Result<()> {
    let dialer = args.dialer();
    if let Some(Err(error)) = &dialer {
        say(&format!("{error}; the job runs on, and only direct captures reach it"));
    }
    if let Err(error) = args.webhook() {
        say(&format!("{error}; the job runs on, and nobody is paged"));
    }
    if args.connection.coordinator.is_some() && args.has_own_flags() {
        say(IGNORED_FLAGS);
    }
    let (folder, hooks) = Folder::create()?;
    let mut python_path = folder::python_path(folder.path()).into_os_string();
    let outer = env::var_os(DIR_VARIABLE).filter(|folder| !folder.is_empty());
    if let Some(theirs) = env::var_os("PYTHONPATH").filter(|path| !path.is_empty()) {
        python_path.extend([OsStr::new(":"), &theirs]);
    }
    let api = sidecar::start(args, folder.path(), hooks, !matches!(dialer, Some(Err(_))))?;
    // Inside another `run`, the job's processes are this one's, and the other's agent would refuse them.
    outer.iter().for_each(|outer| folder::mark_nested(outer.as_ref()));
    if outer.is_some() || env::var_os(AGENT_VARIABLE).is_none_or(|agent| agent.is_empty()) {
        match api {
            Some(api) => command.env(AGENT_VARIABLE, api.to_string()),
            None => command.env_remove(AGENT_VARIABLE),
        };
    }
    command
        .env("PYTHONPATH", python_path)
        .env(DIR_VARIABLE, folder.keep())
        .env(PID_VARIABLE, std::process::id().to_string());
    Ok(())
}
