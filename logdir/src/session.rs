//! Reads a session that exists, ours or another tool's.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sliceprof_core::Manifest;

use crate::logdir::MANIFEST;
use crate::{Error, Location, Logdir};

const TRACE_SUFFIX: &str = ".xplane.pb";
const BUCKET_READ: u64 = 4 << 20;

#[derive(Debug)]
pub struct Session {
    logdir: Logdir,
    path: String,
    traces: Vec<Trace>,
    manifest: Result<Option<Manifest>, Error>,
}

#[derive(Clone, Debug)]
pub struct Trace {
    /// The file's name without `.xplane.pb`.
    pub host: String,
    pub bytes: u64,
    key: Path,
}

pub trait TraceReader: Read + Seek + Send {}
impl<T: Read + Seek + Send> TraceReader for T {}

impl Session {
    /// Opens a session folder, the newest session of a logdir, or a single trace file.
    pub async fn find(session_or_logdir: &str) -> Result<Self, Error> {
        let location = Location::parse(session_or_logdir)
            .map_err(|cause| Error::store("open", "the session", &cause))?;
        let logdir = Logdir::open(location)?;
        let found =
            newest_files(&logdir).await.map_err(|cause| Error::store("read", logdir.location(), &cause))?;
        let (folder, files) = found.ok_or_else(|| Error::NoSession(logdir.location().to_string()))?;

        let inner = folder.prefix_match(&logdir.root).into_iter().flatten();
        let path =
            inner.fold(logdir.location().to_string(), |path, part| format!("{path}/{}", part.as_ref()));
        let manifest = match files.iter().find(|file| file.location.filename() == Some(MANIFEST)) {
            Some(file) => read_manifest(&logdir, file, &path).await.map(Some),
            None => Ok(None),
        };
        let mut traces: Vec<_> = files.iter().filter_map(Trace::of).collect();
        traces.sort_by(|a, b| a.host.cmp(&b.host));
        Ok(Self { logdir, path, traces, manifest })
    }

    /// The session's folder or URL.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Sorted by host; never empty.
    pub fn traces(&self) -> &[Trace] {
        &self.traces
    }

    /// `None` for another tool's session; an error for a manifest that is there but cannot be read.
    pub fn manifest(&self) -> Result<Option<&Manifest>, &Error> {
        self.manifest.as_ref().map(Option::as_ref)
    }

    /// An unbuffered, blocking reader. Call this, and use it, on a blocking thread of a tokio runtime.
    pub fn reader(&self, trace: &Trace) -> io::Result<Box<dyn TraceReader>> {
        if !self.logdir.location().is_bucket() {
            return Ok(Box::new(std::fs::File::open(format!("/{}", trace.key))?));
        }
        Ok(Box::new(BucketReader {
            runtime: tokio::runtime::Handle::try_current().map_err(io::Error::other)?,
            store: self.logdir.store.clone(),
            trace: trace.clone(),
            position: 0,
            held: (0, Bytes::new()),
        }))
    }
}

impl Trace {
    fn of(file: &ObjectMeta) -> Option<Self> {
        let host = file.location.filename()?.strip_suffix(TRACE_SUFFIX)?;
        Some(Self { host: host.into(), bytes: file.size, key: file.location.clone() })
    }
}

async fn newest_files(logdir: &Logdir) -> object_store::Result<Option<(Path, Vec<ObjectMeta>)>> {
    let store = &logdir.store;
    if logdir.root.as_ref().ends_with(TRACE_SUFFIX) {
        return Ok(Some((logdir.root.clone(), vec![store.head(&logdir.root).await?])));
    }
    let written =
        |files: &[ObjectMeta]| files.iter().filter(|f| Trace::of(f).is_some()).map(|f| f.last_modified).max();
    let here = store.list_with_delimiter(Some(&logdir.root)).await?;
    if written(&here.objects).is_some() {
        return Ok(Some((logdir.root.clone(), here.objects)));
    }
    let mut folders = store.list_with_delimiter(Some(&logdir.sessions())).await?.common_prefixes;
    if folders.is_empty() && logdir.root.filename() == Some("profile") {
        folders = here.common_prefixes;
    }
    // Names outlive copying, which file times do not; times decide within a second, and among other names.
    let all_stamped = folders.iter().all(|folder| stamp(folder).is_some());
    let rank = |folder: &Path| stamp(folder).filter(|_| all_stamped).map(String::from);
    folders.sort_by_key(|folder| std::cmp::Reverse(rank(folder)));

    let mut newest: Option<(Path, Vec<ObjectMeta>)> = None;
    for folder in folders {
        if newest.as_ref().is_some_and(|(best, _)| rank(best) > rank(&folder)) {
            break;
        }
        let files = store.list_with_delimiter(Some(&folder)).await?.objects;
        if written(&files) > newest.as_ref().and_then(|(_, files)| written(files)) {
            newest = Some((folder, files));
        }
    }
    Ok(newest)
}

/// The `2026_12_25_05_01_38` that a session's name starts with.
fn stamp(folder: &Path) -> Option<&str> {
    folder.filename()?.get(..19).filter(|start| start.bytes().all(|b| b.is_ascii_digit() || b == b'_'))
}

async fn read_manifest(logdir: &Logdir, file: &ObjectMeta, session: &str) -> Result<Manifest, Error> {
    let failed = |cause: &dyn std::error::Error| Error::store("read", format!("{session}/{MANIFEST}"), cause);
    let json = async { logdir.store.get(&file.location).await?.bytes().await }
        .await
        .map_err(|cause| failed(&cause))?;
    let manifest: Manifest = serde_json::from_slice(&json).map_err(|cause| failed(&cause))?;
    if manifest.format != Manifest::FORMAT {
        let cause = format!(
            "it has format {}, and this sliceprof reads {}; upgrade",
            manifest.format,
            Manifest::FORMAT
        );
        return Err(failed(&io::Error::other(cause)));
    }
    Ok(manifest)
}

struct BucketReader {
    runtime: tokio::runtime::Handle,
    store: Arc<dyn ObjectStore>,
    trace: Trace,
    position: u64,
    /// The last range fetched, and where it starts.
    held: (u64, Bytes),
}

impl Read for BucketReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.trace.bytes {
            return Ok(0);
        }
        if !(self.held.0..self.held.0 + self.held.1.len() as u64).contains(&self.position) {
            let range = self.position..self.trace.bytes.min(self.position + BUCKET_READ);
            let fetched = self.runtime.block_on(self.store.get_range(&self.trace.key, range));
            self.held = (
                self.position,
                fetched.map_err(|e| io::Error::other(Error::store("read", &self.trace.key, &e)))?,
            );
        }
        let count = (&self.held.1[(self.position - self.held.0) as usize..]).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for BucketReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.trace.bytes.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
