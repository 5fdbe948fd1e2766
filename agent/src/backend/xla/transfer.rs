//! The file route. A server survives a trace of over 2 GiB only this way, and some have no other (PyTorch/XLA 2.9,
//! JAX 0.6).
//!
//! The server writes `<root>/<session id>/<host name>.xplane.pb`. The root is a fresh place that both sides
//! reach, and the file is taken from there into the spool, so that all that follows is as for any other server.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use object_store::{ObjectStore, ObjectStoreExt};
use rustix::fs::{Mode, OFlags};
use sliceprof_logdir::{Location, open_bucket};
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::task::TaskTracker;

use super::rpc::RpcError;
use crate::backend::REPLY_TIMEOUT;
use crate::spool::{Draft, Spool};

const DISK_CALLS_AT_ONCE: usize = 16;
/// For a whole trace, which may be of 2 GiB.
const DOWNLOAD_TIMEOUT: &str = "600s";
const FOLDER: &str = ".sliceprof-handover";
pub const HOST_NAME: &str = "trace";
const FILE: &str = "trace.xplane.pb";

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("we cannot write there: {0}")]
    Unwritable(#[from] io::Error),
    #[error("it cannot write there: {0}")]
    Server(#[from] RpcError),
    #[error("it cannot write to {0}://")]
    Scheme(&'static str),
    /// The parser's own message would repeat the key.
    #[error("our credentials for it cannot be read; check the GOOGLE_* variables")]
    Credentials,
    #[error("we cannot read its file: {0}")]
    Unreadable(io::Error),
}

/// A folder or bucket prefix that a job may be able to write and we to read.
pub struct SharedDir {
    pub location: Location,
    /// Shared by all targets, for its credentials.
    bucket: OnceLock<Option<Arc<dyn ObjectStore>>>,
    /// A network mount may hang, and each call then blocks a thread.
    calls: Arc<Semaphore>,
}

/// One target's file in a [`SharedDir`]. Dropping it removes what the server wrote.
pub struct Transfer {
    pub root: String,
    pub session_id: String,
    file: Storage,
    cleanup: TaskTracker,
}

enum Storage {
    Disk { path: PathBuf, folder: Option<TempDir> },
    Bucket { store: Arc<dyn ObjectStore>, key: object_store::path::Path },
}

impl SharedDir {
    pub fn new(location: Location) -> Self {
        Self { location, bucket: OnceLock::new(), calls: Arc::new(Semaphore::new(DISK_CALLS_AT_ONCE)) }
    }

    pub async fn reserve(&self, session_id: String, cleanup: TaskTracker) -> Result<Transfer, TransferError> {
        let (root, file) = match &self.location {
            Location::Disk(parent) => {
                let made = timeout(REPLY_TIMEOUT, self.make_folder(parent.clone(), session_id.clone())).await;
                let folder = made.map_err(|_| io::Error::other("it does not answer"))??;
                let path = folder.path().join(&session_id).join(FILE);
                (folder.path().to_string_lossy().into(), Storage::Disk { path, folder: Some(folder) })
            }
            Location::Bucket { scheme: "gs", bucket, prefix } => {
                let store = self
                    .bucket
                    .get_or_init(|| open_bucket("gs", bucket, DOWNLOAD_TIMEOUT, Default::default()).ok())
                    .clone();
                let store = store.ok_or(TransferError::Credentials)?;
                let key = prefix.parts().chain([FOLDER, &session_id, FILE].map(Into::into)).collect();
                (format!("{}/{FOLDER}", self.location), Storage::Bucket { store, key })
            }
            Location::Bucket { scheme, .. } => return Err(TransferError::Scheme(scheme)),
        };
        Ok(Transfer { root, session_id, file, cleanup })
    }

    async fn make_folder(&self, parent: PathBuf, session_id: String) -> io::Result<TempDir> {
        let permit = self.calls.clone().acquire_owned().await.map_err(io::Error::other)?;
        let make = move || {
            let _permit = permit;
            let folder = TempDir::with_prefix_in(format!("{FOLDER}-"), parent)?;
            let inner = folder.path().join(session_id);
            // The job may be another user. Anyone may write inside, but only the job learns the name.
            fs::set_permissions(folder.path(), Permissions::from_mode(0o711))?;
            fs::create_dir(&inner)?;
            fs::set_permissions(&inner, Permissions::from_mode(0o777)).map(|()| folder)
        };
        spawn_blocking(make).await?
    }
}

impl Transfer {
    pub fn is_in_a_bucket(&self) -> bool {
        matches!(self.file, Storage::Bucket { .. })
    }

    /// Moves what the server wrote into `spool`. `None` if it has to be copied.
    pub async fn move_into(&self, spool: Spool) -> Option<Draft> {
        let Storage::Disk { path, .. } = &self.file else { return None };
        let path = path.clone();
        spawn_blocking(move || spool.adopt(&path, open(&path)?)).await.ok()?.ok()
    }

    /// Gives `read`, on a blocking thread, what the server wrote last and its length.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Box<dyn Read + Send>, u64) -> T + Send + 'static,
    ) -> io::Result<T> {
        let (source, length): (Box<dyn Read + Send>, _) = match &self.file {
            Storage::Disk { path, .. } => {
                let path = path.clone();
                let (file, length) = spawn_blocking(move || take_file(&path)).await??;
                (Box::new(file), length)
            }
            Storage::Bucket { store, key } => {
                let object = store.get(key).await?;
                let length = object.meta.size;
                (Box::new(SyncIoBridge::new(StreamReader::new(object.into_stream()))), length)
            }
        };
        Ok(spawn_blocking(move || read(Box::new(source.take(length)), length)).await?)
    }
}

fn open(path: &Path) -> io::Result<File> {
    // The job could have left a link to one of our files, or a pipe that never ends.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Opens the file and removes its name. Also gives its length.
fn take_file(path: &Path) -> io::Result<(File, u64)> {
    let file = open(path)?;
    let length = file.metadata()?.len();
    // The next file must be a new one: a network file system would serve this one from its cache.
    let _ = fs::remove_file(path);
    Ok((file, length))
}

impl Drop for Transfer {
    fn drop(&mut self) {
        match &mut self.file {
            Storage::Disk { folder, .. } => {
                let folder = folder.take();
                self.cleanup.spawn_blocking(move || drop(folder));
            }
            Storage::Bucket { store, key } => {
                let (store, key) = (store.clone(), key.clone());
                self.cleanup.spawn(async move { store.delete(&key).await });
            }
        }
    }
}
