//! The flags of `sliceprof run`, and the variables that carry them to the agent and the hook.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use sliceprof_coordinator::Webhook;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::parse_duration;
use sliceprof_kubernetes::in_pod;
use sliceprof_net::Dialer;

use crate::flags::connection::ConnectionFlags;

/// The folder that holds the hook and the agent's socket. It is empty if there is none.
pub(super) const DIR_VARIABLE: &str = "SLICEPROF_HOOK_DIR";
/// The command's own process.
pub(super) const PID_VARIABLE: &str = "SLICEPROF_HOOK_PID";
const JOB_VARIABLE: &str = "SLICEPROF_JOB";
/// What the command is called, for an agent that is not given the command.
pub(super) const SCRIPT_VARIABLE: &str = "SLICEPROF_HOOK_SCRIPT";
pub(super) const WEBHOOK_VARIABLE: &str = "SLICEPROF_WEBHOOK";
pub(super) const AGENT_VARIABLE: &str = "SLICEPROF_AGENT";
/// `run` starts itself again, as a launcher and then as the agent.
pub(super) const ROLE_VARIABLE: &str = "SLICEPROF_HOOK_ROLE";

const AFTER_HELP: &str = "\
Examples:
  sliceprof run -- python train.py
  sliceprof run --coordinator http://127.0.0.1:7450 --job train -- python train.py

With no --coordinator the job has its own, in rank 0's agent. It explains hangs, crashes and slowdowns in the job's
log, and on any host of the job `sliceprof status` and `sliceprof capture` find it. In a Kubernetes pod it uses the
chart's coordinator, if that is installed.
The exit status is the command's own: 127 if it does not exist, and 126 if it cannot be run.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The job's name, the same on every host [default: the script's name, Slurm's job id, or the pod's workload]
    #[arg(long, env = JOB_VARIABLE, value_name = "NAME")]
    pub(super) job: Option<JobRef>,
    /// Where the job's own coordinator stores captures: a folder, gs://… or s3://… [default: under $XDG_STATE_HOME]
    #[arg(long, env = "SLICEPROF_RUN_LOGDIR", value_parser = parse_logdir, value_name = "DIR|URL")]
    pub(super) logdir: Option<String>,
    /// The job's own coordinator takes its stacks after this long without a step; 0 turns it off [default: 30s]
    #[arg(long, env = "SLICEPROF_STALL_AFTER", value_parser = parse_duration, value_name = "TIME")]
    pub(super) stall_after: Option<Duration>,
    /// Each process's profiler is served on the first free port from this one
    #[arg(long, env = "SLICEPROF_RUN_PORT", default_value_t = 9012, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) port: u16,
    /// Serve the profiler to other hosts and users, with no authentication [default: only you and root, on 127.0.0.1]
    #[arg(long, env = "SLICEPROF_EXPOSE_PROFILER", value_parser = clap::builder::FalseyValueParser::new())]
    pub(super) expose_profiler: bool,
    /// Capture the job when its steps keep taking this many times as long as at its best pace; 0 turns it off
    #[arg(long, env = "SLICEPROF_SLOW_STEPS", default_value_t = 2.0, value_parser = parse_factor, value_name = "FACTOR")]
    pub(super) slow_steps: f64,
    /// Kill the job once a hang has lasted this long, so that its scheduler restarts it; 0 turns it off
    #[arg(long, env = "SLICEPROF_ABORT_AFTER", default_value = "0", value_parser = parse_duration, value_name = "TIME")]
    pub(super) abort_after: Duration,
    /// The job's own coordinator posts each incident's beginning and end here, as Slack takes them
    #[arg(long, env = WEBHOOK_VARIABLE, hide_env_values = true, value_name = "URL")]
    pub(super) webhook: Option<String>,
    /// The job's command and arguments
    #[arg(required = true, last = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
    #[command(flatten)]
    pub(super) connection: ConnectionFlags,
}

impl Args {
    /// `None` if there is no coordinator to dial.
    pub(super) fn dialer(&self) -> Option<Result<Dialer, ApiError>> {
        let url = self.connection.coordinator.as_deref();
        let in_cluster = in_pod::dialer(url, &self.connection.credentials());
        in_cluster.map(Ok).or_else(|| url.map(|_| self.connection.dialer()))
    }

    pub(super) fn job(&self) -> JobRef {
        self.job.clone().unwrap_or_else(|| JobRef::Named(self.script()))
    }

    pub(super) fn webhook(&self) -> Result<Option<Webhook>, ApiError> {
        self.webhook.as_deref().filter(|url| !url.is_empty()).map(Webhook::new).transpose()
    }

    /// Whether any flag is given that only the job's own coordinator takes.
    pub(super) fn has_own_flags(&self) -> bool {
        self.logdir.is_some() || self.stall_after.is_some() || matches!(self.webhook(), Ok(Some(_)))
    }

    pub(super) fn script(&self) -> String {
        let given = std::env::var(SCRIPT_VARIABLE).ok().filter(|_| is_launcher() || is_sidecar());
        given.unwrap_or_else(|| name_of(&self.command))
    }
}

pub fn is_launcher() -> bool {
    std::env::var_os(ROLE_VARIABLE).is_some_and(|role| role == "launcher")
}

pub fn is_sidecar() -> bool {
    std::env::var_os(ROLE_VARIABLE).is_some_and(|role| role == "agent")
}

/// The first script or module that the command names, or else its program.
fn name_of(command: &[OsString]) -> String {
    // `python -m torch.distributed.run` is torchrun: the job is what it starts.
    let launcher = command.iter().position(|word| word.as_encoded_bytes().starts_with(b"torch.distributed."));
    let command = &command[launcher.unwrap_or(0)..];
    let is_script =
        |word: &&OsString| Path::new(word).extension().is_some_and(|end| end == "py" || end == "sh");
    let module = command.iter().skip_while(|word| *word != "-m").nth(1).map(OsString::as_os_str);
    let script = command.iter().take_while(|word| *word != "-m").find(is_script);
    let stem = |word: &OsString| Path::new(word).file_stem().map(OsStr::to_owned);
    let name = script.and_then(stem).or(module.map(OsStr::to_owned)).or(command.first().and_then(stem));
    sliceprof_core::safe_host_name(&name.unwrap_or_default().to_string_lossy())
}

fn parse_logdir(text: &str) -> Result<String, ApiError> {
    Ok(sliceprof_logdir::Location::parse(&crate::flags::expand_home(text))?.as_logdir()?.to_string())
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    let factor =
        text.parse().ok().filter(|factor: &f64| *factor == 0.0 || factor.is_finite() && *factor > 1.0);
    factor.ok_or("give a number above 1, or 0 to turn the trigger off")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_named_after_its_script() {
        let name = |command: &str| name_of(&command.split(' ').map(OsString::from).collect::<Vec<_>>());
        assert_eq!(name("python -u src/train.py -m large"), "train");
        assert_eq!(name("python3 -m maxtext.train config.py"), "maxtext.train");
        assert_eq!(name("bash launch.sh"), "launch");
        assert_eq!(name("python -m torch.distributed.run --nproc-per-node 2 loop.py"), "loop");
        assert_eq!(name("/opt/bin/pretrain --fast"), "pretrain");
    }
}
