//! The exit statuses, which scripts rely on.

use std::process::ExitCode;

use sliceprof_core::{ApiError, ErrorCode, State, printable};

use crate::terminal;

/// Ordered from best to worst, so that a series can exit with its worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Success,
    Partial,
    Regression,
    Failed,
    Refused,
    CommandNotRunnable,
    CommandNotFound,
    Interrupted,
}

impl Exit {
    /// Prints `error`. A [`ApiError`] of the request itself gives 2; anything else gives 1.
    pub fn after(error: &anyhow::Error) -> Self {
        match error.downcast_ref::<clap::Error>() {
            Some(usage) if usage.use_stderr() => {
                // It quotes the arguments, which a shell may have taken from the names of files.
                let text = usage.to_string();
                if text.lines().all(|line| printable(line) == line) {
                    let _ = usage.print();
                } else {
                    text.lines().for_each(terminal::note);
                }
                return Self::Refused;
            }
            Some(help) => {
                terminal::record_write(help.print());
                return Self::Success;
            }
            None => {}
        }
        terminal::error(&format!("{error:#}"));
        match error.downcast_ref::<ApiError>() {
            Some(error) if error.kind != ErrorCode::Unavailable => Self::Refused,
            _ => Self::Failed,
        }
    }
}

impl From<State> for Exit {
    fn from(state: State) -> Self {
        match state {
            State::Succeeded | State::Running => Self::Success,
            State::Partial => Self::Partial,
            State::Failed | State::Cancelled => Self::Failed,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(match exit {
            Exit::Success => 0,
            Exit::Failed => 1,
            Exit::Refused => 2,
            Exit::Partial => 3,
            Exit::Regression => 4,
            Exit::CommandNotRunnable => 126,
            Exit::CommandNotFound => 127,
            Exit::Interrupted => 130,
        })
    }
}
