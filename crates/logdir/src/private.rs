//! State is its owner's alone under any umask. A logdir is there to be shared, and follows the umask.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use tempfile::TempDir;

const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;

/// Makes `dir` if need be, and closes to other users whatever in it `is_ours` by name.
///
/// The folder itself is closed too, unless it holds something else, such as a logdir, or is shared as `/tmp` is.
pub fn private_dir(dir: &Path, is_ours: impl Fn(&str) -> bool) -> io::Result<()> {
    fs::create_dir_all(dir.parent().unwrap_or(dir))?;
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(dir)?;
    let mut is_shared = fs::metadata(dir)?.permissions().mode() & 0o1000 != 0;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        match entry.file_name().to_str().is_some_and(&is_ours) {
            true => make_private(&entry.path())?,
            false => is_shared = true,
        }
    }
    if is_shared { Ok(()) } else { make_private(dir) }
}

/// Only its owner can change a mode, and a mounted volume is often root's. That is no reason not to use it.
pub fn make_private(path: &Path) -> io::Result<()> {
    let mode = if path.is_dir() { FOLDER_MODE } else { FILE_MODE };
    match fs::set_permissions(path, Permissions::from_mode(mode)) {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) => {
            Ok(())
        }
        changed => changed,
    }
}

/// A new folder in `TMPDIR`, which goes when it is dropped.
pub fn private_temp_dir(prefix: &str) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(FOLDER_MODE)).tempdir()
}
