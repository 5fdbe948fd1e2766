//! Copies a capture to a logdir of the caller's, checking every file against its manifest.

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use sliceprof_core::capture::View;
use sliceprof_core::{ApiError, Manifest, Outcome, TargetResult, check_name};
use sliceprof_logdir::{Location, Logdir, Session};
use sliceprof_proto::{error_from_status, v1};
use tokio::time::{Duration, timeout};

use crate::calls::{Client, Stub};
use crate::progress::Progress;

const FILES_AT_ONCE: usize = 4;
const TRIES: u32 = 3;
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

/// Opens a logdir and proves that it can be written, before anything is recorded for it.
pub async fn writable_logdir(text: &str, progress: &impl Progress) -> Result<Logdir, ApiError> {
    let refuse = |cause| {
        ApiError::invalid(format!(
            "this command {cause}; grant it the rights to write and read there, or choose another --logdir"
        ))
    };
    let logdir = Logdir::open(Location::parse(text)?.as_logdir()?).map_err(refuse)?;
    logdir.check_writable(|delay| progress.say(&delay)).await.map_err(refuse)?;
    Ok(logdir)
}

/// Gives the capture as it is in `logdir`. If spools yield traces that it lacked, that is a new session.
pub async fn fetch(
    client: &Client,
    mut view: View,
    logdir: &Logdir,
    progress: &impl Progress,
) -> anyhow::Result<View> {
    let original = view.manifest.clone();
    let copy = async |target: &TargetResult, session: &str| {
        let mut tries = 1;
        loop {
            match download(client, &original, &target.name, logdir, session, progress).await {
                Err(error) if tries < TRIES && error.is::<Interrupted>() => tries += 1,
                // A trace leaves its spool when it turns up in the logdir, which may have happened just now.
                Err(error) if tries == 1 && error.is::<NotInSpool>() => tries += 1,
                result => return result.with_context(|| format!("cannot fetch {}", target.name)),
            }
        }
    };

    let new_session = format!("{}_recovered_{:04x}", original.session, rand::random::<u16>());
    let in_spools = original.targets.iter().filter(|target| target.outcome.may_be_spooled());
    let tried =
        stream::iter(in_spools).map(async |target| (target.outcome, copy(target, &new_session).await));
    let mut recovered = Vec::new();
    for (outcome, result) in tried.buffered(FILES_AT_ONCE).collect::<Vec<_>>().await {
        match result {
            Ok(result) => recovered.push(result),
            Err(error) if outcome == Outcome::Undelivered => progress.say(&format!("{error:#}")),
            Err(error) => tracing::info!("{error:#}"),
        }
    }
    if !recovered.is_empty() {
        view.manifest = view.manifest.with_recovered(new_session, recovered);
    }

    let session = &view.manifest.session;
    let stored = stream::iter(original.captured().filter(|target| target.artifacts.file().is_some()));
    stored
        .map(|target| copy(target, session))
        .buffer_unordered(FILES_AT_ONCE)
        .try_for_each(async |_| Ok(()))
        .await?;
    if view.manifest.captured().next().is_some() {
        logdir.revise_manifest(&view.manifest).await?;
        view.path = Some(logdir.session_path(session));
    }
    Ok(view)
}

#[derive(Debug, thiserror::Error)]
#[error("the download broke off")]
struct Interrupted;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotInSpool(String);

async fn download(
    client: &Client,
    manifest: &Manifest,
    name: &str,
    logdir: &Logdir,
    session: &str,
    progress: &impl Progress,
) -> anyhow::Result<TargetResult> {
    check_name("target", name)?;
    let request = v1::DownloadTraceRequest { id: manifest.id.clone(), target: name.into() };
    // Not passed on as a refusal: the request was sound, and the exit status should say that it failed.
    let mut parts =
        client.call(Stub::download_trace, request).await.map_err(|r| anyhow::anyhow!(r.message))?;
    let mut upload = logdir.upload(session, &manifest.backend.format().file_name(name));
    loop {
        let part = match timeout(STALL_TIMEOUT, parts.message()).await {
            Ok(Ok(Some(part))) => part,
            Ok(Err(status)) if status.code() == tonic::Code::NotFound => {
                bail!(NotInSpool(error_from_status(status).message))
            }
            _ => bail!(Interrupted),
        };
        progress.fetched(part.data.len());
        upload.write(part.data).await?;
        if let Some(target) = part.target {
            upload.finish(Some(target.sha256())).await?;
            return Ok(target.into());
        }
    }
}

/// Copies one of our sessions from a bucket, with no coordinator. Gives its manifest and its new path.
pub async fn copy_session(
    source: &str,
    logdir: &Logdir,
    progress: &impl Progress,
) -> anyhow::Result<(Manifest, String)> {
    let found = Session::find(source).await?;
    let manifest = found.manifest().map_err(Clone::clone)?;
    let manifest = manifest.with_context(|| {
        format!("{} has no manifest.json; copy it with your cloud's own tool", found.path())
    })?;
    let (root, session) =
        found.path().rsplit_once("/plugins/profile/").context("the session is not under plugins/profile")?;
    check_name("session", &manifest.session)?;
    let from = Logdir::open(Location::parse(root)?)?;

    let copy = async |(file, sha256): (&str, Option<&str>)| {
        check_name("file", file)?;
        let (mut chunks, mut upload) =
            (from.read(session, file).await?, logdir.upload(&manifest.session, file));
        while let Some(chunk) = chunks.try_next().await? {
            progress.fetched(chunk.len());
            upload.write(chunk).await?;
        }
        anyhow::Ok(upload.finish(sha256).await?)
    };
    let files =
        manifest.captured().filter_map(|target| Some((target.artifacts.file()?, target.artifacts.sha256())));
    stream::iter(files).map(copy).buffer_unordered(FILES_AT_ONCE).try_for_each(async |_| Ok(())).await?;
    logdir.revise_manifest(manifest).await?;
    Ok((manifest.clone(), logdir.session_path(&manifest.session)))
}
