//! The agent's state directory: its identity, and whole traces that wait to be delivered.
//!
//! An entry is `<capture>.<round>.<target>.trace`, as the profiler sent it, and a `.json` beside it with what
//! was measured. The `.json` comes last, so an entry that has one was whole. Files of other names are left alone.

mod entry;
mod files;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::geteuid;
use sliceprof_core::link::Origin;
use sliceprof_core::time::WallClock;
use sliceprof_core::{ApiError, TargetResult};
use sliceprof_logdir::private_dir;
use sliceprof_trace::xspace::{Offsets, TraceInfo};
use tempfile::NamedTempFile;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use self::entry::{Note, blanked_constants, unreadable};
pub use self::entry::{Spooled, scan};
use self::files::{DRAFT_PREFIX, IDENTITY, read_or_make_identity, read_versioned, write_whole};
use crate::error::TargetError;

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

/// One target in one round of one capture.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub capture: String,
    pub round: u32,
    pub target: String,
}

/// The size and origin of each entry.
pub type Entries = BTreeMap<Key, (u64, Option<Origin>)>;

#[derive(Clone)]
pub struct Spool(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    limits: SpoolLimits,
    instance: String,
    usage: Mutex<Usage>,
    entries: watch::Sender<Entries>,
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
    /// Unless this is set, the large constants in an XSpace's programs are blanked when it is stored.
    pub keeps_constants: bool,
    _room: Room,
}

struct Room(Spool, u64);

impl Spool {
    pub fn open(state_dir: &Path, limits: SpoolLimits) -> Result<Self, ApiError> {
        let opened = || {
            let dir = state_dir.join("spool");
            private_dir(state_dir, |name| {
                matches!(name, "spool" | IDENTITY) || name.starts_with(DRAFT_PREFIX)
            })?;
            private_dir(&dir, |_| true)?;
            let lock = File::open(&dir)?;
            lock.try_lock().map_err(|_| io::Error::other("another agent is using it; give each its own"))?;
            let instance = read_or_make_identity(state_dir)?;
            let entries = find_entries(&dir)?;
            let kept = entries.values().map(|(bytes, _)| bytes).sum();
            io::Result::Ok(Inner {
                dir,
                limits,
                instance,
                usage: Mutex::new(Usage { kept, drafts: 0 }),
                entries: watch::Sender::new(entries),
                _lock: lock,
            })
        };
        opened().map(Arc::new).map(Self).map_err(|cause| {
            ApiError::precondition(format!("cannot use --state-dir {}: {cause}", state_dir.display()))
        })
    }

    pub fn instance(&self) -> &str {
        &self.0.instance
    }

    /// Whether `bytes` more fit under the cap and leave the job its share of the disk.
    pub fn check_room(&self, bytes: u64) -> Result<(), TargetError> {
        self.room_for(bytes, &self.0.usage.lock())
    }

    fn room_for(&self, bytes: u64, usage: &Usage) -> Result<(), TargetError> {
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
        Err(TargetError::failed(format!("the spool {} has no room for {what}: {cause}", dir.display())))
    }

    /// Reserves room for a trace of `bytes` before any of it is written.
    pub fn draft(&self, bytes: u64) -> Result<Draft, TargetError> {
        let mut usage = self.0.usage.lock();
        self.room_for(bytes, &usage)?;
        usage.drafts += bytes;
        drop(usage);
        let room = Room(self.clone(), bytes);
        let file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, &self.0.dir)
            .map_err(|cause| self.unwritable(&cause))?;
        Ok(Draft { file, keeps_constants: false, _room: room })
    }

    /// Makes `file` a draft by moving it from `path`, which saves a copy. Fails between file systems.
    pub fn adopt(&self, path: &Path, file: File) -> io::Result<Draft> {
        let opened = file.metadata()?;
        // Another user could go on changing it.
        if opened.uid() != geteuid().as_raw() || opened.nlink() != 1 || !opened.is_file() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let draft = self.draft(opened.len()).map_err(io::Error::other)?;
        let name = draft.file.into_temp_path();
        fs::rename(path, &name)?;
        if fs::symlink_metadata(&name)?.ino() != opened.ino() {
            return Err(io::Error::other("it was replaced"));
        }
        file.set_permissions(Permissions::from_mode(0o600))?;
        Ok(Draft { file: NamedTempFile::from_parts(file, name), ..draft })
    }

    pub async fn keep(
        &self,
        key: &Key,
        draft: Draft,
        result: TargetResult,
        scanned: Option<(TraceInfo, Offsets)>,
        origin: Option<Origin>,
    ) -> Result<Spooled, TargetError> {
        let (key, blanked_constants) = (key.clone(), blanked_constants(&scanned, draft.keeps_constants));
        let result = TargetResult { blanked_constants, ..result };
        let keep = move |spool: &Self| {
            let path = spool.path(&key);
            let kept = || {
                let bytes = draft.file.persist(&path)?.metadata()?.len();
                let trace = Spooled::new(path, bytes, result, scanned, origin);
                write_whole(&trace.path.with_extension("json"), &trace.note()).map(|_| trace)
            };
            let trace =
                kept().inspect_err(|_| spool.remove(&key)).map_err(|cause| spool.unwritable(&cause))?;
            spool.0.usage.lock().kept += trace.bytes;
            spool
                .0
                .entries
                .send_modify(|entries| drop(entries.insert(key, (trace.bytes, trace.origin.clone()))));
            Ok(trace)
        };
        self.on_disk(keep).await
    }

    /// Runs `work` on a thread of its own. A busy disk must not hold up the link, whose next order may be for stacks.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, TargetError> + Send + 'static,
    ) -> Result<T, TargetError> {
        let spool = self.clone();
        spawn_blocking(move || work(&spool)).await.map_err(|cause| self.unwritable(&cause))?
    }

    pub fn entries(&self) -> watch::Receiver<Entries> {
        self.0.entries.subscribe()
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.0.entries.borrow().contains_key(key)
    }

    /// Opens an entry that has lain a while, and verifies it. One that is damaged is deleted.
    pub async fn reopen(&self, key: &Key) -> Result<Spooled, TargetError> {
        let path = self.path(key);
        let verified =
            spawn_blocking(|| Spooled::verified(path)).await.unwrap_or_else(|cause| Err(cause.into()));
        let is_lost =
            |cause: &io::Error| matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound);
        if verified.as_ref().is_err_and(is_lost) {
            let _ = self.discard(key).await;
        }
        verified.map_err(|cause| unreadable(&self.path(key), &cause))
    }

    /// Begins at once, and goes on whether or not it is awaited.
    pub fn discard(&self, key: &Key) -> JoinHandle<()> {
        let (spool, key) = (self.clone(), key.clone());
        spawn_blocking(move || spool.remove(&key))
    }

    fn remove(&self, key: &Key) {
        let trace = self.path(key);
        let _ = fs::remove_file(trace.with_extension("json"));
        let file = File::open(&trace);
        let _ = fs::remove_file(&trace);
        // The last close frees the pages, which nobody need wait for.
        spawn_blocking(|| drop(file));
        self.0.entries.send_if_modified(|entries| {
            entries.remove(key).inspect(|(bytes, _)| self.0.usage.lock().kept -= bytes).is_some()
        });
    }

    pub async fn expire_forever(&self, wall: &WallClock) {
        let retention = self.0.limits.retention;
        loop {
            let keys: Vec<_> = self.0.entries.borrow().keys().cloned().collect();
            for key in keys {
                let path = self.path(&key);
                match fs::metadata(&path).and_then(|file| file.modified()) {
                    Ok(written) if wall.now().duration_since(written).is_ok_and(|age| age > retention) => {
                        tracing::warn!("removing {}: it has outstayed --spool-retention", path.display());
                        self.discard(&key);
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => drop(self.discard(&key)),
                    _ => {}
                }
            }
            tokio::time::sleep((retention / 10).clamp(Duration::from_millis(200), Duration::from_secs(600)))
                .await;
        }
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.0.dir.join(format!("{}.{}.{}.trace", key.capture, key.round, key.target))
    }

    pub fn unwritable(&self, cause: &dyn std::error::Error) -> TargetError {
        TargetError::failed(format!(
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

/// Removes what a crash left half written.
fn find_entries(dir: &Path) -> io::Result<Entries> {
    let mut entries = Entries::new();
    for file in fs::read_dir(dir)?.flatten().filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()))
    {
        let (path, name) = (file.path(), file.file_name().to_string_lossy().into_owned());
        let (trace, note) = (path.with_extension("trace"), path.with_extension("json"));
        let key = name.strip_suffix(".trace").or(name.strip_suffix(".json")).and_then(parse_key);
        if name.starts_with(DRAFT_PREFIX) || key.is_some() && !(trace.exists() && note.exists()) {
            fs::remove_file(path)?;
        } else if let Some(key) = key.filter(|_| path == trace) {
            let origin = read_versioned::<Note>(&note).ok().and_then(|note| note.origin);
            entries.insert(key, (file.metadata()?.len(), origin));
        }
    }
    Ok(entries)
}

fn parse_key(stem: &str) -> Option<Key> {
    let mut parts = stem.splitn(3, '.');
    Some(Key {
        capture: parts.next()?.into(),
        round: parts.next()?.parse().ok()?,
        target: parts.next()?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_file_is_moved_and_made_private_unless_it_has_another_name() {
        let folder = tempfile::tempdir().unwrap();
        let limits = SpoolLimits { min_free_bytes: 0, ..SpoolLimits::default() };
        let spool = Spool::open(&folder.path().join("state"), limits).unwrap();
        let [path, other] = ["trace", "other"].map(|name| folder.path().join(name));
        fs::write(&path, "events").unwrap();
        let (written, adopt) = (fs::metadata(&path).unwrap(), || spool.adopt(&path, File::open(&path)?));

        fs::hard_link(&path, &other).unwrap();
        assert!(adopt().is_err() && path.exists());
        fs::remove_file(other).unwrap();
        let draft = adopt().unwrap();

        let moved = fs::metadata(draft.file.path()).unwrap();
        assert_eq!((moved.ino(), moved.mode() & 0o777, path.exists()), (written.ino(), 0o600, false));
    }
}
