//! What the backends need to know of this host.

use std::ffi::OsString;
use std::path::PathBuf;

use sliceprof_agent::backend::{NsysSettings, PathwaysToken, Settings};
use sliceprof_core::ApiError;
use sliceprof_core::spec::Backend;
use sliceprof_logdir::Location;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Reaching the profilers from this host")]
pub struct BackendFlags {
    /// For PyTorch/XLA, which can only write its trace to a file: a folder or gs://… that both sides reach
    /// [default: TMPDIR on one host; in a direct capture also --logdir]
    #[arg(long, value_parser = Location::parse, value_name = "DIR|URL")]
    shared_dir: Option<Location>,
    /// A file that holds the Pathways server's token [default: $PATHWAYS_PROFILING_AUTH_TOKEN]
    #[arg(long, value_name = "FILE")]
    pathways_token_file: Option<PathBuf>,
    /// The nsys that launched the job [default: the one on PATH]
    #[arg(long, value_name = "PROGRAM")]
    nsys: Option<PathBuf>,
    /// A target's nsys session; {port} is its address's port [default: sliceprof-{port}]
    #[arg(long, value_name = "NAME")]
    nsys_session: Option<String>,
    /// One more argument for `nsys start`, as in --nsys-start-arg=--sample=none; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    nsys_start_arg: Vec<OsString>,
}

impl BackendFlags {
    /// `insecure` lets a token cross the network in plain text.
    pub fn settings(&self, insecure: bool) -> Result<Settings, ApiError> {
        let pathways_token = PathwaysToken { file: self.pathways_token_file.clone(), insecure };
        if self.pathways_token_file.is_some() {
            pathways_token.check()?;
        }
        let usual = NsysSettings::default();
        let nsys = NsysSettings {
            program: self.nsys.clone().unwrap_or(usual.program),
            session: self.nsys_session.clone().unwrap_or(usual.session),
            start_args: self.nsys_start_arg.clone(),
        };
        Ok(Settings { shared_dir: self.shared_dir.clone(), pathways_token, nsys, ..Settings::default() })
    }

    /// Refuses flags that would have no effect. `driven_here` is the backend that this very process drives.
    pub fn check_used(&self, driven_here: Option<Backend>) -> Result<(), ApiError> {
        let flags = [
            ("--shared-dir", self.shared_dir.is_some(), Backend::Xla),
            ("--pathways-token-file", self.pathways_token_file.is_some(), Backend::Pathways),
            ("--nsys", self.nsys.is_some(), Backend::Nsys),
            ("--nsys-session", self.nsys_session.is_some(), Backend::Nsys),
            ("--nsys-start-arg", !self.nsys_start_arg.is_empty(), Backend::Nsys),
        ];
        match flags.into_iter().find(|(_, is_given, backend)| *is_given && driven_here != Some(*backend)) {
            None => Ok(()),
            Some((flag, _, backend)) if driven_here.is_some() => {
                Err(ApiError::invalid(format!("{flag} has no effect without --backend {backend}")))
            }
            Some((flag, ..)) => Err(ApiError::invalid(format!(
                "{flag} has no effect with --job, because the agents drive the profilers; give it to `sliceprof agent`"
            ))),
        }
    }
}
