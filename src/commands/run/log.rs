//! The job's stderr, on which the agent writes too. Whoever reads it to its end must not wait for the agent.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::processes::Job;

const POLL: Duration = Duration::from_millis(200);

/// Closes the agent's copy of stderr, unless that is a file, whose readers do not wait for its writers.
pub fn release() {
    if own_stderr().is_some_and(|log| !log.is_file())
        && let Ok(null) = File::options().write(true).open("/dev/null")
    {
        let _ = nix::unistd::dup2_stderr(null);
    }
}

/// Lets go of a pipe or a socket once the job has closed it, and runs on.
pub async fn close_with(job: Job) {
    let Some(log) = own_stderr().filter(|log| log.file_type().is_fifo() || log.file_type().is_socket())
    else {
        return;
    };
    let is_log = |descriptor: &Path| {
        fs::metadata(descriptor).is_ok_and(|open| (open.dev(), open.ino()) == (log.dev(), log.ino()))
    };
    let mut holder = PathBuf::new();
    loop {
        if !is_log(&holder) {
            let mut descriptors =
                job.processes().map(|process| fs::read_dir(format!("/proc/{}/fd", process.pid)));
            let found = descriptors.find_map(|descriptors| match descriptors {
                Ok(all) => all.flatten().map(|entry| entry.path()).find(|path| is_log(path)),
                // A process that has changed its user may hold it unseen.
                Err(cause) => (cause.kind() == ErrorKind::PermissionDenied).then(PathBuf::new),
            });
            match found {
                Some(found) => holder = found,
                None if job.is_running() => return release(),
                None => return,
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

fn own_stderr() -> Option<Metadata> {
    fs::metadata("/proc/self/fd/2").ok()
}
