//! Keeps our files from being the newest entry of a `plugins/profile` folder on disk.
//!
//! With `create_perfetto_trace=True`, JAX's `stop_trace` converts whichever entry there changed last, and raises
//! into the job if that is not its own trace.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Longer than the job's own export takes.
const BACKDATE_BY: Duration = Duration::from_secs(3600);

/// Whether a file written in the parent of `sessions` can be counted on to move into a session.
pub fn can_draft_above(sessions: &Path) -> bool {
    let kind = |path: &Path| fs::metadata(path).map(|dir| (dir.dev(), dir.uid(), dir.gid(), dir.mode())).ok();
    kind(sessions).is_none_or(|inner| sessions.parent().and_then(kind) == Some(inner))
}

/// Moves `draft` to `file`, unless that exists. The session's folder is new for only an instant.
pub fn move_into_session(draft: &Path, file: &Path) -> io::Result<()> {
    let mut above = file.ancestors().skip(1);
    let (session, sessions) = above.next().zip(above.next()).ok_or(io::ErrorKind::InvalidInput)?;
    fs::metadata(draft)?;
    let is_new = !session.is_dir();
    fs::create_dir_all(session)?;
    let (folder, linked) = (File::open(session)?, fs::hard_link(draft, file));
    // Only the folder's owner may, and some mounts keep no times.
    let _ = folder.set_modified(SystemTime::now() - BACKDATE_BY);
    linked?;
    let _ = fs::remove_file(draft);
    folder.sync_all()?;
    if is_new { File::open(sessions)?.sync_all() } else { Ok(()) }
}
