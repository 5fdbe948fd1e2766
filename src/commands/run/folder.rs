//! The private folder of one `run`: the unpacked hook, the agent's socket and its spool.
//!
//! It lies with the user's state, which outlasts the job and which no cleaner of `TMPDIR` touches. A container
//! may have no home to write in, and then it lies in `TMPDIR`.

use std::env;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use include_dir::{Dir, include_dir};
use tempfile::TempDir;

const PREFIX: &str = "sliceprof-run-";
const PYTHON: &str = "python";
const PACKAGE: &str = "_sliceprof_hook";
const SOCKET: &str = "agent.sock";
const STATE: &str = "state";
const HEARTBEAT: &str = "alive";
/// Present if the command has started another `run`.
const NESTED: &str = "nested";
const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;

static HOOK: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/sliceprof/hook");

/// Removed when dropped, unless it is kept.
pub struct Folder(TempDir);

impl Folder {
    /// Also gives the socket to which hooks will connect.
    pub fn create() -> anyhow::Result<(Self, UnixListener)> {
        let mut causes = Vec::new();
        for (parent, prepared) in state_home()
            .map(|home| (home.clone(), make_own(&home)))
            .into_iter()
            .chain([(temporary(), Ok(()))])
        {
            match prepared.and_then(|()| Self::create_in(&parent)) {
                Ok(created) => return Ok(created),
                Err(cause) => causes.push(format!("{} ({cause})", parent.display())),
            }
        }
        Err(anyhow!("cannot unpack the hook in {}; set XDG_STATE_HOME or TMPDIR", causes.join(" or in ")))
    }

    fn create_in(parent: &Path) -> io::Result<(Self, UnixListener)> {
        if parent.to_string_lossy().contains(':') {
            return Err(io::Error::other("PYTHONPATH cannot hold a path with a colon"));
        }
        let private = Permissions::from_mode(FOLDER_MODE);
        let folder = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(parent)?;
        let (python, package) = (python_path(folder.path()), python_path(folder.path()).join(PACKAGE));
        // Python would make this one by the umask.
        make_private(&python.join("__pycache__"))?;
        unpack(&HOOK, &python, &package)?;
        // By its descriptor the folder's path is short enough for a socket, however deep it lies.
        let opened = File::open(folder.path())?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", opened.as_raw_fd()))?;
        fs::set_permissions(folder.path().join(SOCKET), Permissions::from_mode(FILE_MODE))?;
        Ok((Self(folder), listener))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// From here on the agent removes it.
    pub fn keep(self) -> PathBuf {
        self.0.keep()
    }
}

fn unpack(sources: &Dir, python: &Path, package: &Path) -> io::Result<()> {
    make_private(&package.join(sources.path()).join("__pycache__"))?;
    for file in sources.files() {
        let parent = if file.path() == Path::new("sitecustomize.py") { python } else { package };
        write_private(&parent.join(file.path()), file.contents())?;
    }
    let mut folders = sources.dirs().filter(|folder| !folder.path().ends_with("__pycache__"));
    folders.try_for_each(|folder| unpack(folder, python, package))
}

/// The folders of all this user's runs, ended or not.
pub fn all() -> impl Iterator<Item = PathBuf> {
    let parents = state_home().into_iter().chain([temporary()]);
    let entries = parents.filter_map(|parent| fs::read_dir(parent).ok()).flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
        .filter(|entry| entry.metadata().is_ok_and(is_own_folder))
        .map(|entry| entry.path())
}

/// The same without those whose job has a `run` of its own inside.
pub fn of_jobs() -> Vec<PathBuf> {
    all().filter(|folder| !folder.join(NESTED).exists()).collect()
}

pub fn mark_nested(folder: &Path) {
    let _ = write_private(&folder.join(NESTED), b"");
}

/// Where the records of jobs outlast the run that has `folder`.
pub fn make_job_folders(folder: &Path) -> io::Result<PathBuf> {
    let is_at_home = |home: &PathBuf| folder.starts_with(home);
    let jobs = state_home().filter(is_at_home).map_or_else(temporary_jobs, |home| home.join("jobs"));
    make_own(&jobs).map(|()| jobs)
}

pub fn job_folders() -> Vec<PathBuf> {
    let places = state_home().map(|home| home.join("jobs")).into_iter().chain([temporary_jobs()]);
    places.filter(|jobs| jobs.symlink_metadata().is_ok_and(is_own_folder)).collect()
}

fn temporary_jobs() -> PathBuf {
    temporary().join(format!("sliceprof-jobs-{}", rustix::process::geteuid().as_raw()))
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

/// Shows that the folder is in use to other hosts that share it, and so cannot see its agent's lock.
pub fn mark_in_use(folder: &Path) {
    let _ = write_private(&folder.join(HEARTBEAT), b"\n");
}

/// Removes only what is ours by name.
pub fn remove(folder: &Path, keeps_state: bool) {
    for file in [SOCKET, sliceprof_embedded::SOCKET, HEARTBEAT, NESTED] {
        let _ = fs::remove_file(folder.join(file));
    }
    let _ = fs::remove_dir_all(folder.join(PYTHON));
    let _ = fs::remove_dir_all(folder.join(sliceprof_embedded::SPARE_LOGS));
    if !keeps_state {
        let _ = fs::remove_dir_all(state_dir(folder));
        let _ = fs::remove_dir(folder);
    }
}

/// Under `sudo -E` the home is another user's, and is left alone.
fn state_home() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home =
        || env::home_dir().filter(|home| home.is_absolute() && home.metadata().is_ok_and(is_own_folder));
    Some(chosen.or_else(|| Some(home()?.join(".local/state")))?.join("sliceprof"))
}

fn temporary() -> PathBuf {
    std::path::absolute(env::temp_dir()).unwrap_or_else(|_| "/tmp".into())
}

/// The job runs the code that lies in `folder`, so nobody else may be able to replace that.
fn make_own(folder: &Path) -> io::Result<()> {
    make_private(folder)?;
    let is_link_of_another = folder.symlink_metadata()?.uid() != rustix::process::geteuid().as_raw();
    if is_link_of_another || !is_own_folder(folder.metadata()?) {
        return Err(io::Error::other("it belongs to another user"));
    }
    fs::set_permissions(folder, Permissions::from_mode(FOLDER_MODE))
}

fn is_own_folder(file: fs::Metadata) -> bool {
    file.is_dir() && file.uid() == rustix::process::geteuid().as_raw()
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(folder)
}

fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    File::options().write(true).create(true).truncate(true).mode(FILE_MODE).open(path)?.write_all(contents)
}
