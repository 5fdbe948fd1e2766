//! `sliceprof capture`.

use std::path::{Path, PathBuf};

use sliceprof_client::{fetch, writable_logdir};
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::spec::Length;
use sliceprof_core::{ApiError, Outcome};
use sliceprof_logdir::Location;

use super::export;
use super::series::SeriesFlags;
use crate::exit::Exit;
use crate::flags::target::{Route, TargetFlags};
use crate::follow;
use crate::interrupts::Interrupts;
use crate::terminal::{self, Audience, Progress};
use crate::tpu_monitoring::MonitorFlags;

/// Where direct mode saves traces that it could not store: its spool ends with the process.
const RESCUE_LOGDIR: &str = "sliceprof-undelivered";

const AFTER_HELP: &str = "\
Examples:
  sliceprof capture --steps 5 --logdir logs
  sliceprof capture --service_addr host-0:9012,host-1:9012 --logdir logs --duration 2s
  sliceprof capture --coordinator http://127.0.0.1:7450 --job train --steps 5 --logdir logs
  sliceprof capture --tpu my-tpu --ports 9012 --logdir gs://bucket/run

The first Ctrl-C ends the window early and keeps the data; a second cancels.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Print the manifest, with the session's path, as one line of JSON
    #[arg(long)]
    json: bool,
    /// Also write the session as one Perfetto trace
    #[arg(long, value_name = "FILE", conflicts_with_all = ["automatic", "interactive"])]
    export: Option<PathBuf>,
    /// Print the capture's id and leave it running; `wait`, `stop` and `fetch` take the id
    #[arg(long, conflicts_with_all = ["automatic", "interactive", "export"])]
    detach: bool,
    /// An idempotency key: repeating the command with it returns the same capture
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["automatic", "interactive"])]
    request_id: Option<String>,
    #[command(flatten)]
    pub target: TargetFlags,
    #[command(flatten)]
    series: SeriesFlags,
    #[command(flatten)]
    monitor: MonitorFlags,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let series = args.series.checked()?;
    args.check()?;
    if args.monitor.is_wanted() {
        let (monitor, interrupts) = (args.monitor.checked(&args.target).await?, Interrupts::catch()?);
        let sample =
            async || Ok(interrupts.unless(1, monitor.run(args.json)).await.unwrap_or(Exit::Interrupted));
        return series.run(&interrupts, sample).await;
    }
    args.warn_of_perfetto();
    let route = args.target.route().await?;
    let result = async {
        if args.export.is_some() && !route.spec.backend.abilities().steps {
            Err(ApiError::invalid(format!(
                "--export needs the xla or kineto backend, not {}",
                route.spec.backend
            )))?;
        }
        let interrupts = Interrupts::catch()?;
        // A direct capture ends with this process, so a terminal that closes must not end that.
        route.built_in.as_ref().map(|_| interrupts.catch_hangup()).transpose()?;
        series.run(&interrupts, async || capture_once(&args, &route, &interrupts).await).await
    };
    let result = result.await;
    route.close().await;
    result
}

impl Args {
    /// Our sessions are backdated for the sake of such a job, but for an instant each is the newest.
    fn warn_of_perfetto(&self) {
        let Some(logdir) = &self.target.logdir else { return };
        let mut sessions =
            Path::new(logdir).join("plugins/profile").read_dir().into_iter().flatten().flatten();
        if sessions.any(|session| session.path().join("perfetto_trace.json.gz").exists()) {
            terminal::note(&format!(
                "warning: a job traces into {logdir} with create_perfetto_trace, and its stop_trace raises if another \
                 session there changes at that instant; another --logdir is safer"
            ));
        }
    }

    fn check(&self) -> Result<(), ApiError> {
        let logdir = self.target.logdir.as_deref();
        let why_not = if (self.detach || self.request_id.is_some()) && self.target.is_direct() {
            "--detach and --request-id need a coordinator: a direct capture lives only as long as this command"
        } else if self.detach && logdir.is_some_and(|logdir| !Location::is_url(logdir)) {
            "--detach cannot fill a folder on this machine; leave --logdir out, and `sliceprof fetch` the capture later"
        } else if self.export.is_some() && self.monitor.is_wanted() {
            "monitoring records no trace, so there is nothing to --export"
        } else if self.export.is_some() && logdir.is_none() {
            "--export reads the session, so it needs a --logdir"
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(why_not))
    }
}

async fn capture_once(args: &Args, route: &Route, interrupts: &Interrupts) -> anyhow::Result<Exit> {
    let Route { client, spec, .. } = route;
    let Some(created) = interrupts.unless(2, client.create(spec, args.request_id.as_deref())).await else {
        return Ok(Exit::Interrupted);
    };
    let created = created?;
    let audience = Audience { json: args.json, remote: client.flags.as_deref() };
    if args.detach && !interrupts.any() {
        return detach(route, created, audience, interrupts).await;
    }
    let Some(view) = follow::to_the_end(client, &created.manifest.id, interrupts).await? else {
        return Ok(Exit::Interrupted);
    };

    let view = match interrupts.unless(2, download(route, &view)).await.transpose() {
        Ok(Some(Some(local))) => {
            terminal::print_capture(&local, Audience { remote: None, ..audience });
            local
        }
        left => {
            terminal::print_capture(&view, audience);
            left.map(|_| view)?
        }
    };
    let exported = match (&args.export, &view.path) {
        (Some(file), Some(session)) => {
            interrupts.unless(2, export::whole_session(session, file)).await.transpose()?
        }
        _ => None,
    };
    Ok(Exit::from(view.manifest.state).max(exported.unwrap_or(Exit::Success)))
}

/// Copies the capture to this machine, where that was asked for or is the only way to keep it.
async fn download(route: &Route, view: &View) -> anyhow::Result<Option<View>> {
    let has_undelivered = route.built_in.is_some()
        && view.manifest.targets.iter().any(|target| target.outcome == Outcome::Undelivered);
    let logdir = match &route.fetch_to {
        Some(logdir) => logdir.clone(),
        None if has_undelivered => writable_logdir(RESCUE_LOGDIR, &Progress::new()).await?,
        None => return Ok(None),
    };
    fetch(&route.client, view.clone(), &logdir, &Progress::new()).await.map(Some)
}

async fn detach(
    route: &Route,
    mut view: View,
    audience: Audience<'_>,
    interrupts: &Interrupts,
) -> anyhow::Result<Exit> {
    // "Start now" should mean that what the script does next is recorded.
    if matches!(route.spec.length, Length::OpenEnded(_)) {
        let (id, progress) = (view.manifest.id.clone(), Progress::new());
        let started =
            interrupts.unless(1, follow::until(&route.client, &id, Phase::Recording, &progress)).await;
        view = started.transpose()?.unwrap_or(view);
    }
    if audience.json || view.phase == Phase::Done && Exit::from(view.manifest.state) != Exit::Success {
        terminal::print_capture(&view, audience);
    } else {
        terminal::out(&view.manifest.id);
    }
    Ok(view.manifest.state.into())
}
