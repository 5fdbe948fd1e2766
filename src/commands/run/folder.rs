//! The private folder of one `run`: the unpacked hook, the agent's socket and its spool.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::Context;
use include_dir::{Dir, include_dir};
use tempfile::TempDir;

const PYTHON: &str = "python";
const PACKAGE: &str = "_sliceprof_hook";
const SOCKET: &str = "agent.sock";
const STATE: &str = "state";

static HOOK: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/sliceprof/hook");

/// Removed when dropped, unless it is kept.
pub struct Folder(TempDir);

impl Folder {
    pub fn create() -> anyhow::Result<Self> {
        let parent = std::path::absolute(std::env::temp_dir()).unwrap_or_else(|_| "/tmp".into());
        let created = || {
            if parent.to_string_lossy().contains(':') {
                return Err(io::Error::other("PYTHONPATH cannot hold a path with a colon"));
            }
            let private = Permissions::from_mode(0o700);
            let folder =
                tempfile::Builder::new().prefix("sliceprof-run-").permissions(private).tempdir_in(&parent)?;
            let (python, package) = (folder.path().join(PYTHON), folder.path().join(PYTHON).join(PACKAGE));
            fs::create_dir_all(&package)?;
            for file in HOOK.files() {
                let parent = if file.path() == Path::new("sitecustomize.py") { &python } else { &package };
                fs::write(parent.join(file.path()), file.contents())?;
            }
            Ok(Self(folder))
        };
        created().with_context(|| {
            format!("cannot unpack the hook in {} (set TMPDIR to another)", parent.display())
        })
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// By its descriptor the folder's path is short enough for a socket, however long TMPDIR is.
    pub fn listen(&self) -> io::Result<UnixListener> {
        let folder = File::open(self.path())?;
        UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
    }

    /// From here on the agent removes it.
    pub fn keep(self) -> PathBuf {
        self.0.keep()
    }
}

pub fn python_path(folder: &Path) -> PathBuf {
    folder.join(PYTHON)
}

/// Whether the wheel's `.pth` file has loaded the hook into a process that PYTHONPATH did not reach.
pub fn was_loaded_by_wheel(folder: &Path) -> bool {
    python_path(folder).join("loaded-by-wheel").exists()
}

pub fn state_dir(folder: &Path) -> PathBuf {
    folder.join(STATE)
}

/// Removes only what is ours by name.
pub fn remove(folder: &Path, keeps_state: bool) {
    let _ = fs::remove_file(folder.join(SOCKET));
    let _ = fs::remove_dir_all(folder.join(PYTHON));
    if !keeps_state {
        let _ = fs::remove_dir_all(state_dir(folder));
        let _ = fs::remove_dir(folder);
    }
}
