//! Finds this user's jobs, for commands that are given no address: through an agent here, by a pass, or from a record.

use std::cmp::Reverse;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sliceprof_coordinator::{JobCoordinator, Memory, Mode};
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;
use sliceprof_net::{Dialer, Pipe, Tunnel};
use tokio::sync::OnceCell;

use crate::door::{self, State};
use crate::folder::{JobFolder, Pass};
use crate::keys::Identity;
use crate::record::Record;
use crate::wire::{GRPC, Route, ask_for};

/// Where this user's runs keep their things. Each is asked again for every connection.
#[derive(Clone, Copy)]
pub struct Finder {
    pub run_folders: fn() -> Vec<PathBuf>,
    pub job_folders: fn() -> Vec<PathBuf>,
    /// Tells the user that an answer is not live.
    pub note: fn(&str),
}

#[derive(Clone, Debug)]
pub struct Found {
    pub name: String,
    pub state: State,
    /// What it has long been waiting for, before the rendezvous.
    pub waits: Option<String>,
    saved: Option<SystemTime>,
}

impl Finder {
    /// Those that run come first, and then those that have ended, latest first.
    pub async fn jobs(self) -> Vec<Found> {
        let mut found = Vec::new();
        for folder in self.folders() {
            let state = if folder.is_leased() && !folder.is_ending() { State::Running } else { State::Ended };
            let saved = folder.latest().map(|(_, saved)| saved);
            found.extend(saved.is_some().then_some(Found { name: folder.name, state, waits: None, saved }));
        }
        for folder in (self.run_folders)() {
            if let Ok((agent, _)) = door::knock(&folder).await {
                found.push(Found { name: agent.job, state: agent.state, waits: agent.waits, saved: None });
            }
        }
        found.sort_by_key(|job| {
            (job.state, Reverse(job.saved.filter(|_| job.state == State::Ended)), job.name.clone())
        });
        let mut names = std::collections::HashSet::new();
        found.retain(|job| names.insert(job.name.clone()));
        found
    }

    pub fn dialer(self, job: &Found) -> Dialer {
        Dialer::through(Arc::new(WayIn { finder: self, job: job.name.clone(), replay: OnceCell::new() }))
    }

    fn folders(self) -> Vec<JobFolder> {
        (self.job_folders)().iter().flat_map(|jobs| JobFolder::all(jobs)).collect()
    }
}

struct WayIn {
    finder: Finder,
    job: String,
    replay: OnceCell<JobCoordinator>,
}

#[async_trait::async_trait]
impl Tunnel for WayIn {
    async fn open(&self) -> Result<Box<dyn Pipe>, ApiError> {
        let mut agents = Vec::new();
        for folder in (self.finder.run_folders)() {
            agents.extend(door::knock(&folder).await.ok().filter(|(agent, _)| agent.job == self.job));
        }
        agents.sort_by_key(|(agent, _)| agent.state);
        let folders = self.finder.folders().into_iter().filter(|folder| folder.name == self.job);
        let folder = folders.max_by_key(|folder| folder.latest().map(|(_, saved)| saved));
        let is_leased = folder.as_ref().is_some_and(JobFolder::is_leased);
        let is_running = is_leased || agents.iter().any(|(agent, _)| agent.state == State::Running);

        // An agent that lingers may be of an earlier attempt than the one that has the name now.
        let (running, others): (Vec<_>, _) =
            agents.into_iter().partition(|(agent, _)| agent.state == State::Running);
        if let Some(pipe) = first_to_open(running).await {
            return Ok(pipe);
        } else if is_leased && let Some(pipe) = async { by_pass(folder.as_ref()?).await }.await {
            return Ok(pipe);
        } else if let Some(pipe) = first_to_open(others).await {
            return Ok(pipe);
        }
        Ok(self.replay.get_or_try_init(|| self.replay(folder, is_running)).await?.connect())
    }
}

async fn first_to_open(agents: Vec<(door::Greeting, impl Pipe + 'static)>) -> Option<Box<dyn Pipe>> {
    for (_, mut pipe) in agents {
        if ask_for(&mut pipe, GRPC).await.is_ok() {
            return Some(Box::new(pipe));
        }
    }
    None
}

async fn by_pass(folder: &JobFolder) -> Option<Box<dyn Pipe>> {
    let Pass { invitation, secret } = folder.pass()?;
    Route::new(invitation, &Identity::from_secret(&secret).ok()?).ok()?.open(GRPC).await.ok()
}

impl WayIn {
    async fn replay(&self, folder: Option<JobFolder>, is_running: bool) -> Result<JobCoordinator, ApiError> {
        let job = &self.job;
        let (file, _) = folder.and_then(|folder| folder.latest()).ok_or_else(|| {
            ApiError::precondition(format!("job {job} does not answer, and this host has no record of it"))
        })?;
        let Record { header, entries } = Record::open(&file).map_err(|cause| {
            ApiError::precondition(format!(
                "cannot read the record of job {job}, {}: {cause}",
                file.display()
            ))
        })?;
        let (host, age) =
            (&header.host, human(Duration::from_secs(header.saved.elapsed().unwrap_or_default().as_secs())));
        if is_running {
            (self.finder.note)(&format!(
                "job {job} still runs, but its coordinator on {host} cannot be reached from here; this is its record of {age} ago"
            ));
        }
        let policy = crate::policy(&header.logdir, Duration::ZERO)?;
        JobCoordinator::start(
            JobRef::Named(job.clone()),
            policy,
            Arc::new(Memory::new(entries)),
            Mode::Replay,
        )
        .await
    }
}

impl fmt::Debug for WayIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WayIn({})", self.job)
    }
}
