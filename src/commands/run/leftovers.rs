//! What runs leave behind: a trace that no coordinator took, or the whole folder of an agent that was killed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sliceprof_agent::{SpoolLimits, spool_dir};

use super::folder;

const SWEEP_EVERY: Duration = Duration::from_secs(3600);

/// Removes the folders that have expired.
pub fn sweep() {
    folder::all().filter(|folder| has_expired(folder)).for_each(|folder| folder::remove(&folder, false));
}

/// The state directories of this user's runs, once the expired ones have gone.
pub fn state_dirs() -> Vec<PathBuf> {
    sweep();
    folder::all().map(|folder| folder::state_dir(&folder)).collect()
}

/// Expires the folders of other runs, and keeps them from expiring `own`.
pub async fn sweep_forever(own: &Path) {
    loop {
        // Not in the blocking task, which could still run, and mark the folder, while that is being removed.
        folder::mark_in_use(own);
        let _ = tokio::task::spawn_blocking(sweep).await;
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

/// No agent has it, and nothing has been written in it for as long as a spool keeps a trace.
fn has_expired(folder: &Path) -> bool {
    let spool = spool_dir(&folder::state_dir(folder));
    let entries = [folder, &spool].into_iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok()).filter(fs::Metadata::is_file);
    let written = files.filter_map(|file| file.modified().ok()).max();
    let age =
        written.or_else(|| folder.metadata().ok()?.modified().ok()).and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > SpoolLimits::default().retention)
        && File::open(spool).ok().is_none_or(|spool| spool.try_lock().is_ok())
}
