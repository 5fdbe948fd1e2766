//! With no --coordinator, a command is about this user's job on this host.

use std::time::Duration;

use sliceprof_client::Client;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_embedded::{Finder, Found, State};
use sliceprof_net::Dialer;
use tokio::time::{Instant, sleep};

use crate::commands::run;
use crate::terminal;

const FINDER: Finder =
    Finder { run_folders: run::run_folders, job_folders: run::job_folders, note: terminal::note };
/// Covers the moment between a job's first step and its agents' finding each other.
const START_GRACE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);
const ELSEWHERE: &str =
    "for one that has a shared coordinator, add --coordinator URL, or set SLICEPROF_COORDINATOR";

/// The job that is named, or else the one that runs, or else the last.
pub async fn job(name: Option<JobRef>) -> Result<(Client, JobRef), ApiError> {
    dialer(name).await.map(|(dialer, job)| (Client::new(dialer, Some(String::new())), job))
}

pub async fn dialer(name: Option<JobRef>) -> Result<(Dialer, JobRef), ApiError> {
    let job = choose(name.as_ref(), FINDER.jobs().await)?;
    job.waits.iter().for_each(|waits| terminal::note(waits));
    Ok((FINDER.dialer(&job), JobRef::Named(job.name)))
}

/// The same for a job that must be running. It may take `wait` to begin.
pub async fn running(name: Option<JobRef>, wait: Option<Duration>) -> Result<(Client, JobRef), ApiError> {
    let began = Instant::now();
    loop {
        let (patience, error) = match choose(name.as_ref(), FINDER.jobs().await) {
            Ok(job) if job.state == State::Running => return Ok((client(&job), JobRef::Named(job.name))),
            Ok(Found { name, state: State::Starting, waits, .. }) => {
                let why =
                    waits.unwrap_or("none of its processes has devices yet; add --wait-for-job 10m".into());
                (
                    wait.unwrap_or(START_GRACE),
                    ApiError::precondition(format!("job {name} is starting: {why}")),
                )
            }
            Ok(Found { name, .. }) => {
                let message = format!(
                    "job {name} has ended; `sliceprof status` and `sliceprof list` show what is kept"
                );
                (wait.unwrap_or_default(), ApiError::not_found(message))
            }
            Err(error) if error.kind == ErrorCode::NotFound && name.is_none() => {
                let message = "nothing to capture; start a job here with `sliceprof run`, or give --service_addr \
                               HOST:PORT, --tpu NAME, or --coordinator and --job";
                (wait.unwrap_or_default(), ApiError::invalid(message))
            }
            Err(error) => (wait.filter(|_| error.kind == ErrorCode::NotFound).unwrap_or_default(), error),
        };
        if began.elapsed() >= patience {
            return Err(error);
        }
        sleep(POLL).await;
    }
}

pub async fn all() -> Result<Vec<(Client, String)>, ApiError> {
    let jobs = FINDER.jobs().await;
    if jobs.is_empty() {
        return Err(no_job());
    }
    Ok(jobs.into_iter().map(|job| (client(&job), job.name)).collect())
}

/// An id is enough to tell the job.
pub async fn capture(id: &str) -> Result<Client, ApiError> {
    for job in FINDER.jobs().await {
        if client(&job).get(id).await.is_ok() {
            return Ok(client(&job));
        }
    }
    Err(ApiError::not_found(format!("this host has no trace of capture {id}; {ELSEWHERE}")))
}

fn client(job: &Found) -> Client {
    Client::new(FINDER.dialer(job), Some(String::new()))
}

fn choose(name: Option<&JobRef>, mut jobs: Vec<Found>) -> Result<Found, ApiError> {
    let names = |jobs: &[Found]| Vec::from_iter(jobs.iter().take(20).map(|job| job.name.as_str())).join(", ");
    let unended = jobs.iter().filter(|job| job.state != State::Ended).count();
    match name.map(JobRef::to_string) {
        _ if jobs.is_empty() => Err(no_job()),
        Some(name) => jobs.iter().find(|job| job.name == name).cloned().ok_or_else(|| {
            ApiError::not_found(format!(
                "you have no job {name} on this host, only {}; {ELSEWHERE}",
                names(&jobs)
            ))
        }),
        None if unended > 1 => Err(ApiError::invalid(format!(
            "you have {unended} jobs running: {}; choose one with --job NAME",
            names(&jobs[..unended])
        ))),
        None => Ok(jobs.swap_remove(0)),
    }
}

fn no_job() -> ApiError {
    ApiError::not_found(format!("no job of yours has run on this host under `sliceprof run`; {ELSEWHERE}"))
}
