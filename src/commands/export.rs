//! `sliceprof export`.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sliceprof_core::ApiError;
use sliceprof_logdir::{Session, holds_trace, is_trace_file};
use sliceprof_report::Error;
use tempfile::NamedTempFile;

use crate::exit::Exit;
use crate::terminal;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A session folder, a logdir or its parent (the newest session), or one trace; local, s3:// or gs://.
    /// Several are read as the parts of one capture
    #[arg(value_name = "SESSION_OR_LOGDIR", required = true)]
    sessions: Vec<String>,
    /// The Perfetto trace to write, such as job.pftrace
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Only these hosts, as `report` names them
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    hosts: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let hosts: Vec<_> = args.hosts.iter().map(|host| host.trim().to_owned()).collect();
    export(&args.sessions, &hosts, &args.output).await
}

/// Writes all hosts of the session at `session` to `file`, for `capture --export`.
pub async fn whole_session(session: &str, file: &Path) -> anyhow::Result<Exit> {
    export(&[session.into()], &[], file).await
}

async fn export(sessions: &[String], hosts: &[String], output: &Path) -> anyhow::Result<Exit> {
    let out = OutputFile::create(output)?;
    let session = Session::find_traces(sessions).await?;
    session.notes().iter().for_each(|note| terminal::note(note));
    let exported = match sliceprof_report::export(session, hosts, out.file()?).await {
        Err(Error::Write(cause)) => return Err(cause).context(out.cannot_write()),
        Err(error @ Error::NoSuchHost { .. }) => return Err(ApiError::invalid(error.to_string()).into()),
        other => other?,
    };
    out.publish()?;
    exported.unreadable.iter().for_each(|file| terminal::error(&file.to_string()));
    let (events, file) = (exported.events, output.display());
    terminal::note(&format!("Wrote {events} events to {file}; open it at https://ui.perfetto.dev"));
    Ok(if exported.unreadable.is_empty() { Exit::Success } else { Exit::Partial })
}

/// An output file that gets its name only when it is whole, so that a failure costs no older one.
pub(super) struct OutputFile {
    path: PathBuf,
    /// `None` for a pipe or a device such as `/dev/stdout`, which must be written, not replaced.
    temporary: Option<NamedTempFile>,
}

impl OutputFile {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        // Through a link, it is the file behind it that is replaced.
        let mut out = Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), temporary: None };
        ensure!(!path.is_dir(), "{}: it is a folder; give a file's name", out.cannot_write());
        ensure!(
            !is_trace_file(&out.path.to_string_lossy()) && !holds_trace(&out.path),
            "{}: that is the name of a trace; choose another",
            out.cannot_write()
        );
        if path.is_file() || !path.exists() {
            let folder = out.path.parent().unwrap_or(Path::new("."));
            let file = tempfile::Builder::new()
                .suffix(".tmp")
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder);
            out.temporary = Some(file.with_context(|| out.cannot_write())?);
        }
        Ok(out)
    }

    pub fn file(&self) -> anyhow::Result<File> {
        let file = self
            .temporary
            .as_ref()
            .map_or_else(|| File::create(&self.path), |file| file.as_file().try_clone());
        file.with_context(|| self.cannot_write())
    }

    pub fn publish(mut self) -> anyhow::Result<()> {
        let published = self.temporary.take().map(|file| file.persist(&self.path)).transpose();
        published.map(drop).with_context(|| self.cannot_write())
    }

    pub fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
