//! The `nsys` commands that steer a session.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output, Stdio};
use std::time::Duration;

use sliceprof_core::time::human;
use tokio::process::Command;
use tokio::time::timeout;

use crate::backend::REPLY_TIMEOUT;

const MAX_OUTPUT: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error("cannot run {0}: {1}; install Nsight Systems, or name it with --nsys")]
    Spawn(PathBuf, std::io::Error),
    #[error("`nsys {verb}` failed ({status}): {output}")]
    Failed { verb: &'static str, status: ExitStatus, output: String },
    #[error("`nsys {0}` hung for {waited}", waited = human(*.1))]
    Hung(&'static str, Duration),
}

#[derive(Clone)]
pub struct Cli(pub PathBuf);

#[derive(Debug, PartialEq, Eq)]
pub struct SessionInfo {
    pub id: String,
    pub state: String,
    pub name: String,
}

impl SessionInfo {
    pub fn is_idle(&self) -> bool {
        self.state == "Launched"
    }

    pub fn is_writing(&self) -> bool {
        self.state == "Generation"
    }

    /// A row of `ID TIME STATE LAUNCH NAME`.
    fn parse(row: &str) -> Option<Self> {
        let [id, _time, state, _launches, name @ ..] = &row.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_row = id.parse::<u64>().is_ok();
        is_row.then(|| Self { id: (*id).into(), state: (*state).into(), name: name.join(" ") })
    }
}

impl Cli {
    pub async fn sessions(&self) -> Result<Vec<SessionInfo>, CliError> {
        let table = timeout(REPLY_TIMEOUT, self.run("sessions", ["list"])).await;
        let table = table.map_err(|_| CliError::Hung("sessions list", REPLY_TIMEOUT))??;
        Ok(table.lines().filter_map(SessionInfo::parse).collect())
    }

    /// The report will be `base` plus `.nsys-rep`.
    pub async fn start(&self, id: &str, base: &Path, extra: &[OsString]) -> Result<(), CliError> {
        // nsys expands patterns such as %h in a file name.
        let output = format!("--output={}", base.to_string_lossy().replace('%', "%%"));
        let ours = [format!("--session={id}"), output].map(OsString::from);
        self.run("start", extra.iter().chain(&ours)).await.map(drop)
    }

    /// Returns once the report is written, which may take minutes.
    pub async fn stop(self, id: String) -> Result<(), CliError> {
        self.run("stop", [format!("--session={id}")]).await.map(drop)
    }

    async fn run(
        &self,
        verb: &'static str,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<String, CliError> {
        let mut command = Command::new(&self.0);
        // A group of its own, so that a Ctrl-C meant for us does not end a `stop` half way.
        command.arg(verb).args(args).stdin(Stdio::null()).process_group(0).kill_on_drop(true);
        let Output { status, stdout, stderr } =
            command.output().await.map_err(|cause| CliError::Spawn(self.0.clone(), cause))?;
        let text =
            String::from_utf8_lossy(if status.success() || stderr.is_empty() { &stdout } else { &stderr });
        if status.success() {
            return Ok(text.into());
        }
        let output = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_OUTPUT).collect();
        Err(CliError::Failed { verb, status, output })
    }

    /// A collection has no time limit of its own, and would outlive an agent that is killed. This shell waits on
    /// a pipe from us, and stops the collection if the pipe closes with nothing written.
    pub fn spawn_watchdog(&self, id: &str, scratch: &Path) -> std::io::Result<Watchdog> {
        let (listens, pipe) = std::io::pipe()?;
        Command::new("/bin/sh")
            .args(["-c", r#"read -r _ || { "$0" stop --session="$1"; rm -rf -- "$2"; }"#])
            .args([self.0.as_os_str(), id.as_ref(), scratch.as_os_str()])
            .stdin(listens)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Watchdog(pipe))
    }
}

pub struct Watchdog(std::io::PipeWriter);

impl Watchdog {
    pub fn dismiss(mut self) {
        let _ = self.0.write_all(b"\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_session_table_is_read_without_its_heading() {
        let table =
            "   ID   TIME      STATE LAUNCH NAME\n105261  00:05 Collection      1 my job\n\nWARNING: a b c d";
        let expected = SessionInfo { id: "105261".into(), state: "Collection".into(), name: "my job".into() };
        assert_eq!(table.lines().filter_map(SessionInfo::parse).collect::<Vec<_>>(), [expected]);
    }
}
