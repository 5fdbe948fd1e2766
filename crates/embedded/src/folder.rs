//! A job's folder in the user's state, which outlasts the job. Other hosts may share it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::record::Header;
use crate::wire::Invitation;

const RECORD: &str = "record";
/// A copy of the record, on a host other than rank 0's.
const COPY: &str = "copy";
/// Locked while the job runs, and not empty once it is ending.
const LOCK: &str = "lock";
const PASS: &str = "pass";
const LOGS: &str = "logs";

const KEEP: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_JOBS: usize = 100;
const MAX_TRACE_BYTES: u64 = 2 << 30;

#[derive(Clone, Debug)]
pub struct JobFolder {
    pub name: String,
    path: PathBuf,
}

/// With this the job's user can call from any host that shares the job's folder.
#[derive(Serialize, Deserialize)]
pub struct Pass {
    pub invitation: Invitation,
    pub secret: String,
}

/// The right to a job's name, until it is dropped.
pub struct Lease(File);

impl Lease {
    /// Tells a job that wants the name to wait for it.
    pub fn mark_ending(&self, is_ending: bool) {
        let _ = self.0.set_len(is_ending.into());
    }
}

impl JobFolder {
    /// `name` has passed `check_name`.
    pub fn new(jobs: &Path, name: &str) -> Self {
        Self { name: name.into(), path: jobs.join(name) }
    }

    pub fn all(jobs: &Path) -> Vec<Self> {
        let names = children(jobs).filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        names
            .filter(|name| sliceprof_core::check_name("job", name).is_ok())
            .map(|name| Self::new(jobs, &name))
            .collect()
    }

    pub fn record(&self) -> PathBuf {
        self.path.join(RECORD)
    }

    pub fn copy(&self) -> PathBuf {
        self.path.join(COPY)
    }

    pub fn pass(&self) -> Option<Pass> {
        serde_json::from_slice(&fs::read(self.path.join(PASS)).ok()?).ok()
    }

    pub fn logs(&self) -> PathBuf {
        self.path.join(LOGS)
    }

    /// The record or the copy, whichever was saved last, and when that was.
    pub fn latest(&self) -> Option<(PathBuf, SystemTime)> {
        let dated = |file: PathBuf| {
            let saved = Header::of(&file).map(|header| header.saved).or_else(|_| file.metadata()?.modified());
            Some((file, saved.ok()?))
        };
        [self.copy(), self.record()].into_iter().filter_map(dated).max_by_key(|(_, saved)| *saved)
    }

    /// `None` if a job that runs has the name. On a file system with no locks every job gets it.
    pub fn lease(&self) -> io::Result<Option<Lease>> {
        self.create()?;
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.path.join(LOCK))?;
        let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        Ok((!is_taken).then(|| Lease(file)).inspect(|lease| lease.mark_ending(false)))
    }

    pub fn is_leased(&self) -> bool {
        let lock = File::open(self.path.join(LOCK));
        lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn is_ending(&self) -> bool {
        self.path.join(LOCK).metadata().is_ok_and(|lock| lock.len() > 0)
    }

    /// Puts a private file in place, whole or not at all, even if the power fails.
    pub fn replace(
        &self,
        file: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let draft = self.draft(write)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(file).map(drop)?)
    }

    /// It is of no use after a power cut, so this does not wait for the disk.
    pub fn leave_pass(&self, pass: &Pass) -> io::Result<()> {
        let draft = self.draft(|file| Ok(serde_json::to_writer(file, pass)?))?;
        Ok(draft.persist(self.path.join(PASS)).map(drop)?)
    }

    fn draft(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<NamedTempFile> {
        self.create()?;
        let mut draft = BufWriter::new(NamedTempFile::new_in(&self.path)?);
        write(&mut draft)?;
        Ok(draft.into_inner()?)
    }

    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }
}

/// Keeps what the jobs have left within bounds. A logdir that the user chose is never touched.
pub fn prune(jobs: &Path) {
    prune_to(jobs, MAX_JOBS, MAX_TRACE_BYTES);
}

fn prune_to(jobs: &Path, max_jobs: usize, max_trace_bytes: u64) {
    let (mut folders, mut sessions) = (JobFolder::all(jobs), Vec::new());
    folders.sort_by_cached_key(|folder| age(&folder.path));
    for (place, folder) in folders.iter().enumerate() {
        if (place >= max_jobs || age(&folder.path) > KEEP) && !folder.is_leased() {
            let _ = fs::remove_dir_all(&folder.path);
        }
        sessions.extend(children(&folder.logs().join("plugins/profile")).map(|session| {
            // Sessions are backdated for XProf's sake, and their files are not.
            let files = || children(&session);
            let bytes = files().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
            let is_open = folder.is_leased() && !session.join("manifest.json").exists();
            (files().map(|file| age(&file)).min().unwrap_or_default(), bytes, is_open, session.clone())
        }));
    }
    sessions.sort();
    // The newest stays however large it is: somebody may be about to read it.
    let mut total = 0;
    for (place, (_, bytes, is_open, session)) in sessions.into_iter().enumerate() {
        total += bytes;
        if place > 0 && total > max_trace_bytes && !is_open {
            let _ = fs::remove_dir_all(session);
            total -= bytes;
        }
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn age(path: &Path) -> Duration {
    path.metadata()
        .and_then(|file| file.modified())
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backdate(path: &Path, hours: u64) {
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(hours * 3600))
            .unwrap();
    }

    #[test]
    fn old_jobs_and_the_oldest_traces_make_room_but_a_running_job_stays() {
        let jobs = tempfile::tempdir().unwrap();
        let [running, recent, surplus, old] =
            ["a", "b", "c", "d"].map(|name| JobFolder::new(jobs.path(), name));
        let sessions = [1, 2, 3].map(|hours| {
            let session = recent.logs().join(format!("plugins/profile/{hours}"));
            fs::create_dir_all(&session).unwrap();
            fs::write(session.join("trace"), [0; 10]).unwrap();
            backdate(&session.join("trace"), hours);
            session
        });
        let _lease = running.lease().unwrap().unwrap();
        for (folder, hours) in [(&recent, 1), (&surplus, 2), (&old, 200), (&running, 300)] {
            folder.create().unwrap();
            backdate(&folder.path, hours);
        }
        let kept = || [&running, &recent, &surplus, &old].map(|folder| folder.path.exists());

        prune_to(jobs.path(), 9, 25);
        assert_eq!(
            (kept(), sessions.each_ref().map(|it| it.exists())),
            ([true, true, true, false], [true, true, false])
        );
        prune_to(jobs.path(), 1, 5);
        assert_eq!(
            (kept(), sessions.each_ref().map(|it| it.exists())),
            ([true, true, false, false], [true, false, false])
        );
    }
}
