//! One logdir, on disk or in a bucket.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::backdate::can_draft_above;
use crate::bucket::{Delay, open_bucket};
use crate::location::SESSIONS;
use crate::{Error, Hasher, Location, Stored};

const SCRATCH: &str = ".sliceprof-";
const WRITE_CHECK_TIMEOUT: Duration = Duration::from_secs(20);
/// A slice's worth of hosts on one uplink can exceed the client's default of 30 s.
const REQUEST_TIMEOUT: &str = "120s";
/// A scratch file untouched for this long belongs to a process that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// Every download in progress holds a few of these.
const READ_CHUNK: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Logdir {
    location: Location,
    pub(crate) store: Arc<dyn ObjectStore>,
    pub(crate) root: Path,
    delays: watch::Sender<Delay>,
}

impl Logdir {
    /// Does no IO. Buckets get their credentials from the cloud's usual chain when they are first used.
    pub fn open(location: Location) -> Result<Self, Error> {
        let delays = watch::Sender::default();
        let opened = || -> object_store::Result<(Arc<dyn ObjectStore>, Path)> {
            Ok(match &location {
                Location::Disk(path) => {
                    (Arc::new(LocalFileSystem::new().with_fsync(true)), Path::from_absolute_path(path)?)
                }
                Location::Bucket { scheme, bucket, prefix } => {
                    (open_bucket(scheme, bucket, REQUEST_TIMEOUT, delays.clone())?, prefix.clone())
                }
            })
        };
        let (store, root) = opened().map_err(|cause| Error::store("open", &location, &cause))?;
        Ok(Self { location, store, root, delays })
    }

    /// A logdir at the root of `store`, which tests can make fail.
    pub fn in_store(location: Location, store: Arc<dyn ObjectStore>) -> Self {
        Self { location, store, root: Path::default(), delays: watch::Sender::default() }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The session's folder or URL.
    pub fn session_path(&self, session: &str) -> String {
        sliceprof_core::session_path(&self.location.to_string(), session)
    }

    pub(crate) fn sessions(&self) -> Path {
        self.root.parts().chain(SESSIONS.split('/').map(Into::into)).collect()
    }

    pub(crate) fn file_path(&self, session: &str, file: &str) -> String {
        format!("{}/{file}", self.session_path(session))
    }

    pub(crate) fn key(&self, session: &str, file: &str) -> Path {
        self.sessions().parts().chain([session.into(), file.into()]).collect()
    }

    /// A fresh name beside the session folders, where XProf lists only folders, or on disk above them.
    pub(crate) fn scratch(&self) -> Path {
        let name = format!("{SCRATCH}{:016x}.tmp", rand::random::<u64>());
        let is_above =
            matches!(&self.location, Location::Disk(path) if can_draft_above(&path.join(SESSIONS)));
        let sessions = self.sessions();
        sessions.parts().take(sessions.parts().count() - usize::from(is_above)).chain([name.into()]).collect()
    }

    /// Waits until a bucket next makes a request wait, and says why.
    pub async fn next_delay(&self) -> String {
        self.delay().await.cause
    }

    async fn delay(&self) -> Delay {
        let mut delays = self.delays.subscribe();
        // We hold the sender, so this cannot fail.
        let _ = delays.changed().await;
        let Delay { cause, pause } = delays.borrow().clone();
        Delay { cause: format!("waiting for {}: {cause}", self.location), pause }
    }

    /// Time for which the bucket makes us wait does not count towards the timeout.
    async fn check_step<T>(
        &self,
        verb: &'static str,
        step: impl Future<Output = object_store::Result<T>>,
        on_delay: &impl Fn(String),
    ) -> Result<T, Error> {
        let (mut step, mut limit) = (pin!(step), WRITE_CHECK_TIMEOUT);
        loop {
            tokio::select! {
                biased;
                delay = timeout(limit, self.delay()) => {
                    let Delay { cause, pause } = delay.map_err(|cause| Error::store(verb, &self.location, &cause))?;
                    on_delay(cause);
                    limit = pause + WRITE_CHECK_TIMEOUT;
                }
                done = &mut step => return done.map_err(|cause| Error::store(verb, &self.location, &cause)),
            }
        }
    }

    /// Proves that a file can be written here and read back, so that nobody learns otherwise after the window.
    pub async fn check_writable(&self, on_delay: impl Fn(String)) -> Result<(), Error> {
        let scratch = self.scratch();
        self.check_step("write to", self.store.put(&scratch, "".into()), &on_delay).await?;
        let read = self.check_step("read from", self.store.get(&scratch), &on_delay).await.map(drop);
        // A role that may not delete leaves this empty object behind.
        let _ = timeout(WRITE_CHECK_TIMEOUT, self.store.delete(&scratch)).await;
        read?;
        if let Location::Disk(path) = &self.location {
            let sessions = path.join(SESSIONS);
            let _ = timeout(WRITE_CHECK_TIMEOUT, tokio::fs::create_dir_all(&sessions)).await;
            tokio::task::spawn_blocking(move || {
                sessions.ancestors().take(2).for_each(remove_abandoned_scratch)
            });
        }
        Ok(())
    }

    pub async fn read(
        &self,
        session: &str,
        file: &str,
    ) -> Result<BoxStream<'static, Result<Bytes, Error>>, Error> {
        let path = self.file_path(session, file);
        let failed = move |cause: &(dyn std::error::Error + 'static)| Error::store("read", &path, cause);
        let chunks = self.stream(&self.key(session, file)).await.map_err(|cause| failed(&cause))?;
        Ok(chunks.map_err(move |cause| failed(&cause)).boxed())
    }

    /// Writes `ledger/JOB/FILE`. Unlike a session's files, these are replaced.
    pub async fn write_rows(&self, job: &str, file: &str, rows: String) -> Result<(), Error> {
        let parts = ["ledger"].into_iter().chain(job.splitn(3, '/')).chain([file]);
        let key: Path = self.root.parts().chain(parts.map(Into::into)).collect();
        let written = self.store.put(&key, rows.into()).await;
        written.map(drop).map_err(|cause| Error::store("write to", &self.location, &cause))
    }

    /// The names of a session's files. A session that does not exist has none.
    pub async fn files(&self, session: &str) -> Result<Vec<String>, Error> {
        let folder: Path = self.sessions().parts().chain([session.into()]).collect();
        let listed = self.store.list_with_delimiter(Some(&folder)).await;
        let listed = listed.map_err(|cause| Error::store("list", self.session_path(session), &cause))?;
        Ok(listed.objects.iter().filter_map(|object| object.location.filename().map(String::from)).collect())
    }

    /// Reads a file for its size and checksum.
    pub async fn measure(&self, session: &str, file: &str) -> Result<Stored, Error> {
        let path = self.file_path(session, file);
        self.hash(&self.key(session, file)).await.map_err(|cause| Error::store("read", path, &cause))
    }

    pub(crate) async fn hash(&self, key: &Path) -> std::io::Result<Stored> {
        let mut hasher = Hasher::default();
        let mut chunks = self.stream(key).await?;
        while let Some(chunk) = chunks.try_next().await? {
            hasher.update(chunk).await?;
        }
        hasher.finish().await
    }

    pub(crate) async fn stream(
        &self,
        key: &Path,
    ) -> object_store::Result<BoxStream<'static, std::io::Result<Bytes>>> {
        Ok(match self.store.get(key).await?.payload {
            // The store's own stream reads a disk 8 KiB at a time.
            object_store::GetResultPayload::File(file, _) => {
                tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::from_std(file), READ_CHUNK)
                    .boxed()
            }
            object_store::GetResultPayload::Stream(stream) => stream.map_err(Into::into).boxed(),
        })
    }

    /// The URLs and sizes of all files under the logdir, at most `limit` of them.
    pub async fn list(&self, limit: usize) -> Result<Vec<(String, u64)>, Error> {
        let found = self.store.list(Some(&self.root)).take(limit).map_ok(|object| {
            let inner: Path = object.location.prefix_match(&self.root).into_iter().flatten().collect();
            (format!("{}/{inner}", self.location), object.size)
        });
        found.try_collect().await.map_err(|cause| Error::store("list", &self.location, &cause))
    }
}

fn remove_abandoned_scratch(sessions: &std::path::Path) {
    for entry in std::fs::read_dir(sessions).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(SCRATCH)
            && age().is_some_and(|age| age > ABANDONED_AFTER)
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
