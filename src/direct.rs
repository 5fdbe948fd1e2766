//! Direct mode: the same coordinator and agent, inside this process, for hosts that have nothing installed.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, getuid, setrlimit};
use sliceprof_agent::{Agent, Placement, SpoolLimits, backend};
use sliceprof_client::{Client, Stub};
use sliceprof_coordinator::{Policy, Roots};
use sliceprof_core::capture::Timing;
use sliceprof_core::link::Declared;
use sliceprof_core::spec::{JobRef, Limits};
use sliceprof_core::{Address, ApiError, safe_host_name};
use sliceprof_logdir::Location;
use sliceprof_net::Dialer;
use sliceprof_proto::v1;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub const JOB: &str = "direct";
/// Open files beyond one socket for each address: traces being spooled, read and stored.
const SPARE_FILES: u64 = 160;
/// Somebody is waiting at the terminal, and what is not stored by then is saved locally.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(600);
const SPOOL_PREFIX: &str = "sliceprof-direct-spool-";

pub struct BuiltIn {
    shutdown: CancellationToken,
    agent: JoinHandle<Result<(), ApiError>>,
    _spool: TempDir,
}

impl BuiltIn {
    pub async fn start(
        addresses: &[Address],
        logdir: &Location,
        backends: backend::Settings,
    ) -> anyhow::Result<(Self, Client)> {
        check_open_file_limit(addresses.len())?;
        tokio::task::spawn_blocking(remove_abandoned_spools);
        let spool = sliceprof_logdir::private_temp_dir(SPOOL_PREFIX)
            .context("cannot make a spool; set TMPDIR to a folder with room")?;
        let (dialer, connections) = Dialer::in_process();
        let policy = Policy {
            on_call: Default::default(),
            roots: Roots::new(&logdir.to_string(), &[])?,
            limits: Limits::default(),
            timing: Timing { delivery_timeout: DELIVERY_TIMEOUT, ..Timing::default() },
            retention: Duration::MAX,
            history: 2,
            stall_after: Duration::ZERO,
        };
        tokio::spawn(sliceprof_coordinator::serve_built_in(policy, connections));

        let declare = |(rank, address): (u32, &Address)| Declared {
            job: JobRef::Named(JOB.into()),
            has_ended: false,
            rank,
            size: addresses.len() as u32,
            slice: None,
            address: address.clone(),
            name: Some(safe_host_name(&address.to_string())),
        };
        let agent = Agent::open(sliceprof_agent::Config {
            name: JOB.into(),
            coordinator: dialer.clone(),
            state_dir: spool.path().into(),
            targets: (0..).zip(addresses).map(declare).collect(),
            placement: Placement::BuiltIn,
            always_relay: false,
            spool: SpoolLimits { max_bytes: u64::MAX, ..SpoolLimits::default() },
            backends,
            listen: None,
        })?;
        let shutdown = CancellationToken::new();
        let stopped = shutdown.clone().cancelled_owned();
        let agent = tokio::spawn(async move { agent.run(stopped).await });

        let client = Client::new(dialer, None);
        let attached = async {
            while client.call(Stub::list_jobs, v1::ListJobsRequest::default()).await?.jobs.is_empty() {
                tokio::task::yield_now().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(Duration::from_secs(20), attached)
            .await
            .context("the built-in agent did not start")??;
        Ok((Self { shutdown, agent, _spool: spool }, client))
    }

    /// Releases every profiler and removes the spool.
    pub async fn stop(self) {
        self.shutdown.cancel();
        let _ = self.agent.await;
    }
}

/// Those of commands that were killed outright, once an agent would have let their traces go too.
fn remove_abandoned_spools() {
    for entry in std::fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten() {
        let is_abandoned = || {
            let spool = std::fs::File::open(entry.path().join("spool")).ok()?;
            let age = spool.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            (age > SpoolLimits::default().retention).then(|| spool.try_lock().ok())?
        };
        let is_ours =
            || entry.metadata().is_ok_and(|folder| folder.is_dir() && folder.uid() == getuid().as_raw());
        if entry.file_name().to_string_lossy().starts_with(SPOOL_PREFIX)
            && is_ours()
            && is_abandoned().is_some()
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// The usual soft limit of 1,024 is less than one large slice.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    // macOS refuses an unlimited soft limit, and names no finite hard one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum.or(Some(10_240)), ..limit });
}

fn check_open_file_limit(addresses: usize) -> Result<(), ApiError> {
    let needed = addresses as u64 + SPARE_FILES.min(32 + 4 * addresses as u64);
    match getrlimit(Resource::Nofile).current.filter(|limit| *limit < needed) {
        Some(limit) => Err(ApiError::limit(format!(
            "{addresses} addresses need {needed} open files, and the limit is {limit}; raise it (ulimit -n), or use agents"
        ))),
        None => Ok(()),
    }
}
