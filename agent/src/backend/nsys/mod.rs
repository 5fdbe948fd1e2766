//! Nsight Systems: a session that the job opened with `nsys launch`, steered through the `nsys` command.
//!
//! Nothing listens on an nsys target's address. Its host must be this one, and its port picks the session.

mod cli;
mod report;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use sliceprof_core::artifact::Format;
use sliceprof_core::time::human;
use sliceprof_core::{Address, Outcome};
use sliceprof_logdir::private_temp_dir;
use tempfile::TempDir;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::cli::{Cli, CliError, SessionInfo};
use self::report::Progress;
use super::{Prepared, Profiler, RecordRequest, Recorded, Result, is_this_host, task_failed};
use crate::error::TargetError;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// `nsys start` takes about 0.2 s. Hosts that take much longer than that no longer share a window.
const SLOW_START: Duration = Duration::from_secs(1);
const STOP_TRIES: u32 = 3;
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
/// A report that has not grown for this long, while nsys no longer claims to write it, will not be finished.
const REPORT_STALL: Duration = Duration::from_secs(3);
const REPORT_POLL: Duration = Duration::from_millis(250);
/// How long to wait for a report that nobody wants, so as to remove it.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(15);

/// Set by the operator, and never by a capture's request.
#[derive(Clone, Debug)]
pub struct Settings {
    pub program: PathBuf,
    /// A target's session name, in which `{port}` stands for the port of its address.
    pub session: String,
    pub start_args: Vec<OsString>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { program: "nsys".into(), session: "sliceprof-{port}".into(), start_args: Vec::new() }
    }
}

pub async fn prepare(settings: &Settings, address: &Address, cleanup: &TaskTracker) -> Result<Prepared> {
    if !is_this_host(address).await {
        let message = format!(
            "nsys reaches only sessions on its own host, and {address} is elsewhere; run an agent there \
             (on Kubernetes, as a sidecar)"
        );
        return Err(TargetError::new(Outcome::Unreachable, message));
    }
    let (cli, name) =
        (Cli(settings.program.clone()), settings.session.replace("{port}", &address.port.to_string()));
    let sessions = cli.sessions().await.map_err(|error| TargetError::failed(error.to_string()))?;
    let found =
        sessions.iter().find(|session| session.name == name).ok_or_else(|| missing(&name, &sessions))?;
    if !found.is_idle() {
        return Err(busy(found));
    }
    // nsys itself writes the report, and TMPDIR is the one place that it is sure to share with us.
    let scratch = private_temp_dir("sliceprof-nsys-").map_err(|cause| {
        TargetError::failed(format!("cannot make a folder for the report: {cause}; check TMPDIR"))
    })?;
    let (id, start_args) = (found.id.clone(), settings.start_args.clone());
    let session = Session { cli, id, name, start_args, scratch, cleanup: cleanup.clone() };
    Ok(Prepared::unscheduled(Box::new(session), Duration::ZERO))
}

struct Session {
    cli: Cli,
    /// Commands use this and not the name. A restarted job has the same name, and a `start` that finds no
    /// session opens one, which under that name would make the job's next launch fail.
    id: String,
    name: String,
    start_args: Vec<OsString>,
    scratch: TempDir,
    cleanup: TaskTracker,
}

#[async_trait::async_trait]
impl Profiler for Session {
    async fn record(self: Box<Self>, request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)> {
        let RecordRequest { starts, duration, stopped, spool, received, .. } = request;
        sleep_until(starts).await;
        let abandoned = CancellationToken::new();
        let cut_short = abandoned.child_token();
        let _on_drop = abandoned.clone().drop_guard();

        // A task of its own: whatever becomes of this future, a collection that was started is stopped.
        let (spool, early_end) = (spool.clone(), cut_short.clone());
        let mut recording = self.cleanup.clone().spawn(async move {
            let mut warnings = Vec::new();
            let watchdog = self.cli.spawn_watchdog(&self.id, self.scratch.path());
            let watchdog =
                watchdog.map_err(|cause| TargetError::failed(format!("cannot run /bin/sh: {cause}")))?;
            let stops = self.collect(duration, early_end, &mut warnings).await;
            watchdog.dismiss();
            let _stops = stops?;
            let given_up = async {
                abandoned.cancelled().await;
                sleep(DISCARD_TIMEOUT).await;
            };
            let bytes = tokio::select! {
                bytes = self.whole_report() => bytes?,
                () = given_up => 0,
            };
            if abandoned.is_cancelled() {
                return Err(TargetError::new(Outcome::Cancelled, "the report is no longer wanted"));
            }
            received.store(bytes, Ordering::Relaxed);
            let copy = spawn_blocking(move || report::copy_to(&spool, &self.report(), bytes));
            let draft = copy.await.map_err(task_failed)??;
            Ok((Recorded::Spooled { draft, format: Format::NsysReport, scanned: None }, warnings))
        });
        let recorded = tokio::select! {
            recorded = &mut recording => recorded,
            () = stopped => {
                cut_short.cancel();
                recording.await
            }
        };
        recorded.map_err(task_failed)?
    }
}

/// `nsys stop` commands that may still be waiting for the report.
type Stops = Vec<AbortOnDropHandle<Result<(), CliError>>>;

impl Session {
    fn report(&self) -> PathBuf {
        self.scratch.path().join("report.nsys-rep")
    }

    async fn info(&self) -> Result<Option<SessionInfo>, CliError> {
        Ok(self.cli.sessions().await?.into_iter().find(|session| session.id == self.id))
    }

    async fn collect(
        &self,
        duration: Duration,
        cut_short: CancellationToken,
        warnings: &mut Vec<String>,
    ) -> Result<Stops> {
        let (began, base) = (Instant::now(), self.report().with_extension(""));
        let Ok(started) = timeout(START_TIMEOUT, self.cli.start(&self.id, &base, &self.start_args)).await
        else {
            self.stop(warnings).await?;
            let hung = CliError::Hung("start", START_TIMEOUT);
            return Err(TargetError::new(Outcome::TimedOut, format!("{hung}; see the job's log")));
        };
        if let Err(cause) = started {
            // If it is collecting now, that is somebody else's collection, and not ours to stop.
            return Err(match self.info().await {
                Ok(Some(session)) if !session.is_idle() => busy(&session),
                _ => TargetError::failed(format!("{cause}; check --nsys-start-arg and the job's log")),
            });
        }
        if began.elapsed() > SLOW_START {
            warnings
                .push(format!("nsys took {} to start, so its window is that late", human(began.elapsed())));
        }
        cut_short.run_until_cancelled(sleep(duration)).await;
        self.stop(warnings).await
    }

    /// Returns once nothing is being collected. The report may still be on its way.
    ///
    /// This is no plain retry: an earlier command is left running, because it may be the one that writes the report.
    async fn stop(&self, warnings: &mut Vec<String>) -> Result<Stops> {
        let hung = || CliError::Hung("stop", STOP_TIMEOUT);
        let (mut stops, mut cause) = (Stops::new(), hung());
        for tries in 0..STOP_TRIES {
            let next_try = Instant::now() + STOP_TIMEOUT;
            let mut stop = AbortOnDropHandle::new(tokio::spawn(self.cli.clone().stop(self.id.clone())));
            let answer = timeout(STOP_TIMEOUT, &mut stop).await;
            stops.push(stop);
            let has_stopped = match (&answer, self.info().await) {
                (Ok(Ok(Ok(()))), _) => true,
                (_, Ok(None)) => {
                    warnings.push("the process ended during the window, so the report ends early".into());
                    true
                }
                (_, Ok(Some(session))) => session.is_idle() || session.is_writing(),
                (_, Err(_)) => false,
            };
            if has_stopped {
                warnings.extend((tries > 0).then(|| format!("the window ran long: {cause}")));
                return Ok(stops);
            }
            cause = if let Ok(Ok(Err(error))) = answer { error } else { hung() };
            sleep_until(next_try).await;
        }
        let name = &self.name;
        let message = format!(
            "session {name} could not be stopped ({cause}), so it may still be collecting and slowing the job; \
             run `nsys stop --session={name}` on its host"
        );
        tracing::warn!("{message}");
        Err(TargetError::new(Outcome::TimedOut, message))
    }

    /// Waits for as long as nsys makes progress. The caller holds the deadline.
    async fn whole_report(&self) -> Result<u64> {
        let (path, mut seen, mut last_progress) = (self.report(), Progress::Absent, Instant::now());
        loop {
            let now = report::progress(&path);
            if let Progress::Whole(bytes) = now {
                return Ok(bytes);
            } else if std::mem::replace(&mut seen, now) != now {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > REPORT_STALL {
                match self.info().await {
                    Ok(Some(session)) if session.is_writing() => last_progress = Instant::now(),
                    _ if report::progress(&path) != seen => {}
                    info => return Err(unfinished(seen, matches!(info, Ok(None)), self.scratch.path())),
                }
            }
            sleep(REPORT_POLL).await;
        }
    }
}

fn unfinished(progress: Progress, session_ended: bool, scratch: &Path) -> TargetError {
    let folder = scratch.parent().unwrap_or(scratch).display();
    match progress {
        _ if session_ended => TargetError::new(
            Outcome::Lost,
            "the nsys session ended without a whole report; the process exited, restarted or was preempted",
        ),
        Progress::Absent => TargetError::failed(format!(
            "nsys wrote no report; check that the job runs as the agent's user and may write to {folder}"
        )),
        Progress::Partial(bytes) | Progress::Whole(bytes) => TargetError::failed(format!(
            "nsys left an unfinished report of {bytes} bytes; check for room in {folder}, or use a shorter window"
        )),
    }
}

fn missing(name: &str, sessions: &[SessionInfo]) -> TargetError {
    let others: Vec<_> = sessions.iter().take(8).map(|session| session.name.as_str()).collect();
    let others =
        if others.is_empty() { String::new() } else { format!(" (there is: {})", others.join(", ")) };
    let message = format!(
        "there is no nsys session named {name}{others}; start the job with `nsys launch --session-new={name} \
         PROGRAM`, as the same user and with the same TMPDIR ({})",
        std::env::temp_dir().display()
    );
    TargetError::new(Outcome::Unreachable, message)
}

fn busy(session: &SessionInfo) -> TargetError {
    let SessionInfo { name, state, .. } = session;
    let message = format!(
        "nsys session {name} is in use (state {state}); capture again when it is done, or end it with \
         `nsys stop --session={name}`"
    );
    TargetError::new(Outcome::Busy, message)
}
