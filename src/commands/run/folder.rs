//! The private folder of one `run`: the unpacked hook, the agent's socket and its spool.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;

const PYTHON: &str = "python";
const PACKAGE: &str = "_sliceprof_hook";
const SOCKET: &str = "agent.sock";
const STATE: &str = "state";

macro_rules! hook_files {
    ($($name:literal,)*) => {
        [$(($name, include_str!(concat!("../../../python/sliceprof/hook/", $name)))),*]
    };
}

const HOOK_FILES: &[(&str, &str)] = &hook_files![
    "__init__.py",
    "activity.py",
    "callee.py",
    "cpu.py",
    "exits.py",
    "feeders.py",
    "frames.py",
    "guard.py",
    "interruptions.py",
    "link.py",
    "pauses.py",
    "programs.py",
    "pytorch.py",
    "samples.py",
    "server.py",
    "sitecustomize.py",
    "stacks.py",
    "startup.py",
    "steps.py",
    "window.py",
];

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
            for (name, text) in HOOK_FILES {
                fs::write(if *name == "sitecustomize.py" { &python } else { &package }.join(name), text)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binary_carries_every_file_of_the_hook() {
        let source = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python/sliceprof/hook")).unwrap();
        let names = source.map(|file| file.unwrap().file_name().into_string().unwrap());
        for name in names.filter(|name| name.ends_with(".py")) {
            assert!(HOOK_FILES.iter().any(|(carried, _)| *carried == name), "add {name} to HOOK_FILES");
        }
    }
}
