//! The agent's state directory: its identity, and whole traces that wait to be delivered.
//!
//! An entry is `<capture>.<round>.<target>.trace`, as the profiler sent it, and a `.json` beside it with what
//! was measured. The `.json` comes last, so an entry that has one is whole.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sliceprof_core::{Refusal, RefusalKind, TargetResult};
use sliceprof_logdir::xspace::{self, Facts, Layout};
use tempfile::NamedTempFile;

use crate::Fault;
use crate::round::Key;

const FORMAT: u32 = 1;
const DRAFT_PREFIX: &str = ".draft-";
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct SpoolLimits {
    pub max_bytes: u64,
    /// What is left free for the job on the spool's disk.
    pub min_free_bytes: u64,
    pub retention: Duration,
}

impl Default for SpoolLimits {
    fn default() -> Self {
        Self { max_bytes: 16 << 30, min_free_bytes: 256 * MIB, retention: Duration::from_secs(24 * 3600) }
    }
}

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    instance: String,
}

#[derive(Serialize, Deserialize)]
struct Note {
    format: u32,
    result: TargetResult,
}

#[derive(Clone)]
pub struct Spool(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    limits: SpoolLimits,
    instance: String,
    usage: Mutex<Usage>,
    _lock: File,
}

#[derive(Default)]
struct Usage {
    kept: u64,
    drafts: u64,
}

/// A trace on its way in. Dropping it gives its room back.
pub struct Draft {
    pub file: NamedTempFile,
    _room: Room,
}

struct Room(Spool, u64);

pub struct Spooled {
    pub path: PathBuf,
    pub bytes: u64,
    /// Complete but for the stored file's size and checksum.
    pub result: TargetResult,
    /// Only for an XSpace.
    pub scanned: Option<(Facts, Layout)>,
}

impl Spool {
    pub fn open(state_dir: &Path, limits: SpoolLimits) -> Result<Self, Refusal> {
        let opened = || {
            let dir = state_dir.join("spool");
            std::os::unix::fs::DirBuilderExt::mode(&mut fs::DirBuilder::new(), 0o700)
                .recursive(true)
                .create(&dir)?;
            let lock = File::open(&dir)?;
            lock.try_lock().map_err(|_| io::Error::other("another agent is using it; give each its own"))?;
            let instance = read_or_make_identity(state_dir)?;
            let mut kept = 0;
            for entry in fs::read_dir(&dir)?.flatten() {
                let path = entry.path();
                if !path.with_extension("json").exists() {
                    fs::remove_file(path)?;
                } else if path.extension() == Some("trace".as_ref()) {
                    kept += entry.metadata()?.len();
                }
            }
            io::Result::Ok(Inner {
                dir,
                limits,
                instance,
                usage: Mutex::new(Usage { kept, drafts: 0 }),
                _lock: lock,
            })
        };
        opened().map(Arc::new).map(Self).map_err(|cause| {
            Refusal::new(
                RefusalKind::Precondition,
                format!("cannot use --state-dir {}: {cause}", state_dir.display()),
            )
        })
    }

    pub fn instance(&self) -> &str {
        &self.0.instance
    }

    /// Whether `bytes` more fit under the cap and leave the job its share of the disk.
    pub fn check_room(&self, bytes: u64) -> Result<(), Fault> {
        self.room_for(bytes, &self.0.usage.lock())
    }

    fn room_for(&self, bytes: u64, usage: &Usage) -> Result<(), Fault> {
        let Inner { dir, limits, .. } = &*self.0;
        rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).map_err(|cause| self.unwritable(&cause))?;
        let disk = rustix::fs::statvfs(dir).map_err(|cause| self.unwritable(&cause))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_sub(usage.drafts);
        let (need, held) = (bytes.div_ceil(MIB), usage.kept + usage.drafts);
        let cause = if held.saturating_add(bytes.max(1)) > limits.max_bytes {
            format!("it holds {} MiB and may hold {}; raise --spool-size", held / MIB, limits.max_bytes / MIB)
        } else if free < bytes.saturating_add(limits.min_free_bytes) {
            let (free, reserve) = (free / MIB, limits.min_free_bytes / MIB);
            format!("its disk has {free} MiB free, and {reserve} are left for the job; free some, or move it")
        } else {
            return Ok(());
        };
        let what = if bytes == 0 { "a trace".into() } else { format!("a trace of {need} MiB") };
        Err(Fault::failed(format!("the spool {} has no room for {what}: {cause}", dir.display())))
    }

    /// Reserves room for a trace of `bytes` before any of it is written.
    pub fn draft(&self, bytes: u64) -> Result<Draft, Fault> {
        let mut usage = self.0.usage.lock();
        self.room_for(bytes, &usage)?;
        usage.drafts += bytes;
        drop(usage);
        let room = Room(self.clone(), bytes);
        let file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, &self.0.dir)
            .map_err(|cause| self.unwritable(&cause))?;
        Ok(Draft { file, _room: room })
    }

    pub fn keep(
        &self,
        key: &Key,
        draft: Draft,
        result: TargetResult,
        scanned: Option<(Facts, Layout)>,
    ) -> Result<Spooled, Fault> {
        let (path, note) = (self.path(key), Note { format: FORMAT, result });
        let kept = || {
            let bytes = draft.file.persist(&path)?.metadata()?.len();
            self.0.usage.lock().kept += bytes;
            write_whole(&path.with_extension("json"), &note).map(|_| bytes)
        };
        let bytes = kept().inspect_err(|_| self.discard(key)).map_err(|cause| self.unwritable(&cause))?;
        Ok(Spooled { path, bytes, result: note.result, scanned })
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.path(key).with_extension("json").exists()
    }

    /// Opens an entry that an earlier process kept, and checks it again.
    pub async fn reopen(&self, key: &Key) -> Result<Spooled, Fault> {
        let path = self.path(key);
        let place = path.display().to_string();
        let reopen = move || {
            let Note { result, .. } = read_versioned(&path.with_extension("json"))?;
            let file = File::open(&path)?;
            let bytes = file.metadata()?.len();
            let is_xspace = result.shift_ns.is_some();
            let scanned = is_xspace
                .then(|| xspace::scan(BufReader::with_capacity(1 << 18, file), bytes))
                .transpose()?;
            io::Result::Ok(Spooled { path, bytes, result, scanned })
        };
        let reopened = tokio::task::spawn_blocking(reopen).await.unwrap_or_else(|cause| Err(cause.into()));
        reopened.map_err(|cause| Fault::failed(format!("the spooled trace {place} cannot be read: {cause}")))
    }

    pub fn discard(&self, key: &Key) {
        self.remove(&self.path(key));
    }

    fn remove(&self, trace: &Path) {
        let _ = fs::remove_file(trace.with_extension("json"));
        if let Ok(file) = File::open(trace)
            && fs::remove_file(trace).is_ok()
        {
            let mut usage = self.0.usage.lock();
            usage.kept = usage.kept.saturating_sub(file.metadata().map_or(0, |file| file.len()));
            // The last close frees the pages, which for a large trace takes long enough to delay a clock exchange.
            tokio::task::spawn_blocking(|| drop(file));
        }
    }

    pub async fn expire_forever(&self) {
        let retention = self.0.limits.retention;
        loop {
            for entry in fs::read_dir(&self.0.dir).into_iter().flatten().flatten() {
                let (path, age) = (entry.path(), || entry.metadata().ok()?.modified().ok()?.elapsed().ok());
                if path.extension() == Some("trace".as_ref()) && age().is_some_and(|age| age > retention) {
                    tracing::warn!("removing {}: it has outstayed --spool-retention", path.display());
                    self.remove(&path);
                }
            }
            tokio::time::sleep((retention / 10).clamp(Duration::from_millis(200), Duration::from_secs(600)))
                .await;
        }
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.0.dir.join(format!("{}.{}.{}.trace", key.capture, key.round, key.target))
    }

    pub fn unwritable(&self, cause: &dyn std::error::Error) -> Fault {
        Fault::failed(format!(
            "cannot write to the spool {}: {cause}; free some space, or move it",
            self.0.dir.display()
        ))
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.0.0.usage.lock().drafts -= self.1;
    }
}

impl Spooled {
    /// Makes the entry survive a loss of power too. Most are delivered at once, and need never touch the job's disk.
    pub async fn flush(&self) {
        let paths = [self.path.clone(), self.path.with_extension("json"), self.path.with_file_name("")];
        let flush = move || paths.iter().try_for_each(|path| File::open(path)?.sync_all());
        if let Ok(Err(cause)) = tokio::task::spawn_blocking(flush).await {
            tracing::warn!("could not flush {}: {cause}", self.path.display());
        }
    }

    /// The bytes to store: an XSpace shifted and named for `host`, anything else as it is.
    pub fn open(&self, host: &str) -> io::Result<Box<dyn Read + Send>> {
        let file = File::open(&self.path)?;
        Ok(match &self.scanned {
            Some((_, layout)) => Box::new(layout.edit(file, self.result.shift_ns.unwrap_or(0), host)),
            None => Box::new(file),
        })
    }
}

fn read_or_make_identity(state_dir: &Path) -> io::Result<String> {
    let path = state_dir.join("agent.json");
    if path.exists() {
        return read_versioned(&path).map(|Identity { instance, .. }| instance);
    }
    let identity = Identity { format: FORMAT, instance: format!("{:016x}", rand::random::<u64>()) };
    write_whole(&path, &identity)?.sync_all().map(|()| identity.instance)
}

fn read_versioned<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<T> {
    let damaged = |cause| io::Error::other(format!("{} is damaged ({cause}); move it away", path.display()));
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?).map_err(damaged)?;
    match json.get("format").and_then(serde_json::Value::as_u64) {
        Some(format) if format > FORMAT.into() => Err(io::Error::other(format!(
            "{} was written by a newer sliceprof (format {format}; this one reads {FORMAT}); upgrade",
            path.display()
        ))),
        _ => serde_json::from_value(json).map_err(damaged),
    }
}

fn write_whole(path: &Path, value: &impl Serialize) -> io::Result<File> {
    let mut file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, path.with_file_name(""))?;
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file.persist(path)?)
}
