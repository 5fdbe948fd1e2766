//! For servers that cannot return a trace in their reply, as PyTorch/XLA's cannot up to 2.9 at least.
//!
//! Such a server writes `<root>/<session id>/<host name>.xplane.pb`. The root is a fresh place that both sides
//! reach, and the file is taken from there into the spool, so that all that follows is as for any other server.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use rustix::fs::{Mode, OFlags};
use sliceprof_logdir::Location;
use sliceprof_proto::xla::ProfileRequest;
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::task::TaskTracker;

use super::ANSWER_TIMEOUT;

const DISK_CALLS_AT_ONCE: usize = 16;
const FOLDER: &str = ".sliceprof-handover";
const HOST_NAME: &str = "trace";
const FILE: &str = "trace.xplane.pb";

/// Somewhere that a job may be able to write and we to read.
pub struct Place {
    pub location: Location,
    /// Shared by all targets, for its credentials.
    bucket: OnceLock<Result<Arc<dyn ObjectStore>, String>>,
    /// Each blocks a thread for as long as the folder hangs.
    calls: Arc<Semaphore>,
}

/// One target's room in a [`Place`]. Dropping it removes what the server wrote.
pub struct Handover {
    root: String,
    session_id: String,
    file: Shelf,
}

enum Shelf {
    Disk { path: PathBuf, folder: Option<TempDir>, cleanup: TaskTracker },
    Bucket { store: Arc<dyn ObjectStore>, key: object_store::path::Path, cleanup: TaskTracker },
}

impl Place {
    pub fn new(location: Location) -> Self {
        Self { location, bucket: OnceLock::new(), calls: Arc::new(Semaphore::new(DISK_CALLS_AT_ONCE)) }
    }

    /// A shared folder is often a network mount, which may hang. That must not stop the runtime's few threads.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let turn = self.calls.clone().acquire_owned().await.map_err(io::Error::other)?;
        spawn_blocking(move || {
            let _turn = turn;
            work()
        })
        .await?
    }

    pub async fn reserve(&self, session_id: String, cleanup: &TaskTracker) -> Result<Handover, String> {
        let (root, file) = match &self.location {
            Location::Disk(parent) => {
                let (parent, session_id) = (parent.clone(), session_id.clone());
                let make = move || {
                    let folder = TempDir::with_prefix_in(format!("{FOLDER}-"), parent)?;
                    let inner = folder.path().join(&session_id);
                    // The job may be another user. Anyone may write inside, but only the job learns the name.
                    fs::set_permissions(folder.path(), Permissions::from_mode(0o711))?;
                    fs::create_dir(&inner)?;
                    fs::set_permissions(&inner, Permissions::from_mode(0o777))?;
                    let root = folder.path().to_string_lossy().into();
                    io::Result::Ok((root, folder, inner.join(FILE)))
                };
                let made = timeout(ANSWER_TIMEOUT, self.on_disk(make)).await;
                let (root, folder, path) = made
                    .unwrap_or_else(|_| Err(io::Error::other("it does not answer")))
                    .map_err(|cause| format!("we cannot write there: {cause}"))?;
                let (folder, cleanup) = (Some(folder), cleanup.clone());
                (root, Shelf::Disk { path, folder, cleanup })
            }
            Location::Bucket { scheme: "gs", bucket, prefix } => {
                let store = self.bucket.get_or_init(|| open_bucket(bucket)).clone()?;
                let key = prefix.parts().chain([FOLDER, &session_id, FILE].map(Into::into)).collect();
                (
                    format!("{}/{FOLDER}", self.location),
                    Shelf::Bucket { store, key, cleanup: cleanup.clone() },
                )
            }
            Location::Bucket { scheme, .. } => return Err(format!("it cannot write to {scheme}://")),
        };
        Ok(Handover { root, session_id, file })
    }
}

fn open_bucket(name: &str) -> Result<Arc<dyn ObjectStore>, String> {
    let retry =
        RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
    // The timeout covers a whole download, which may be of 2 GiB.
    let builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(name)
        .with_retry(retry)
        .with_config(GoogleConfigKey::Client(ClientConfigKey::Timeout), "600s");
    Ok(Arc::new(builder.build().map_err(|cause| cause.to_string())?))
}

impl Handover {
    /// Has `request` write here.
    pub fn direct(&self, request: ProfileRequest) -> ProfileRequest {
        ProfileRequest {
            repository_root: self.root.clone(),
            session_id: self.session_id.clone(),
            host_name: HOST_NAME.into(),
            ..request
        }
    }

    pub fn is_in_a_bucket(&self) -> bool {
        matches!(self.file, Shelf::Bucket { .. })
    }

    /// Gives `read`, on a blocking thread, what the server wrote last and its length.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Box<dyn Read + Send>, u64) -> T + Send + 'static,
    ) -> io::Result<T> {
        let (source, length): (Box<dyn Read + Send>, _) = match &self.file {
            Shelf::Disk { path, .. } => {
                let path = path.clone();
                let (file, length) = spawn_blocking(move || take_file(&path)).await??;
                (Box::new(file), length)
            }
            Shelf::Bucket { store, key, .. } => {
                let object = store.get(key).await?;
                let length = object.meta.size;
                (Box::new(SyncIoBridge::new(StreamReader::new(object.into_stream()))), length)
            }
        };
        Ok(spawn_blocking(move || read(Box::new(source.take(length)), length)).await?)
    }
}

/// Opens the file and removes its name. Also gives its length.
fn take_file(path: &Path) -> io::Result<(File, u64)> {
    // The job could have left a link to one of our files, or a pipe that never ends.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let length = file.metadata()?.len();
    // The next file must be a new one: a network file system would serve this one from its cache.
    let _ = fs::remove_file(path);
    Ok((file, length))
}

impl Drop for Handover {
    fn drop(&mut self) {
        match &mut self.file {
            Shelf::Disk { folder, cleanup, .. } => {
                let folder = folder.take();
                cleanup.spawn_blocking(move || drop(folder));
            }
            Shelf::Bucket { store, key, cleanup } => {
                let (store, key) = (store.clone(), key.clone());
                cleanup.spawn(async move { store.delete(&key).await });
            }
        }
    }
}
