//! A bucket in memory. Each process reaches it by a path of its own, which can fail apart from the bucket.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use sliceprof_core::Manifest;
use sliceprof_logdir::{Location, Logdir};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::health::{Health, Switch};
use super::time::MINUTE;

pub const URL: &str = "s3://rig";

#[derive(Clone, Default)]
pub struct Bucket {
    pub health: Switch,
    objects: Arc<InMemory>,
    /// The files of sessions that were replaced or deleted.
    pub clobbered: Arc<Mutex<Vec<String>>>,
}

impl Bucket {
    pub fn as_logdir(&self) -> Logdir {
        self.reached_by(Switch::default(), CancellationToken::new())
    }

    /// For a process that can do nothing more once it has `ended`.
    pub fn reached_by(&self, path: Switch, ended: CancellationToken) -> Logdir {
        Logdir::in_store(
            Location::parse(URL).unwrap(),
            Arc::new(Access { bucket: self.clone(), path, ended }),
        )
    }

    /// A session's files by name.
    pub async fn session(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let folder = Path::from(format!("plugins/profile/{name}"));
        let mut files = BTreeMap::new();
        for object in self.objects.list(Some(&folder)).try_collect::<Vec<_>>().await.unwrap() {
            let bytes = self.objects.get(&object.location).await.unwrap().bytes().await.unwrap();
            files.insert(object.location.filename().unwrap().into(), bytes.into());
        }
        files
    }

    /// The session's manifest that lists the most traces.
    pub async fn manifest(&self, session: &str) -> Option<Manifest> {
        let files = self.session(session).await.into_iter().filter(|(name, _)| name.starts_with("manifest."));
        let manifests = files.map(|(_, json)| serde_json::from_slice::<Manifest>(&json).unwrap());
        manifests.max_by_key(|manifest| manifest.captured().count())
    }

    async fn note_if_clobbered(&self, key: &Path) {
        if !key.as_ref().contains(".sliceprof-") && self.objects.head(key).await.is_ok() {
            self.clobbered.lock().push(key.to_string());
        }
    }
}

#[derive(Clone)]
struct Access {
    bucket: Bucket,
    path: Switch,
    ended: CancellationToken,
}

impl Access {
    async fn health(&self) -> Health {
        match self.path.not_stalled().await {
            Health::Up => self.bucket.health.not_stalled().await,
            health => health,
        }
    }

    /// With the timeout of a real client.
    async fn request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        if self.ended.is_cancelled() {
            std::future::pending::<()>().await;
        }
        timeout(2 * MINUTE, request).await.unwrap_or_else(|_| Err(failure(Health::Stalled)))
    }

    async fn read<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        self.request(async {
            if self.health().await == Health::Failing { Err(failure(Health::Failing)) } else { read.await }
        })
        .await
    }

    async fn write(self, key: Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let health = self.health().await;
        if matches!(health, Health::Failing | Health::Full) {
            return Err(failure(health));
        } else if options.mode != object_store::PutMode::Create {
            self.bucket.note_if_clobbered(&key).await;
        }
        let written = self.bucket.objects.put_opts(&key, payload, options).await;
        if health == Health::Unanswered { Err(failure(health)) } else { written }
    }
}

fn failure(health: Health) -> Error {
    Error::Generic { store: "rig", source: format!("the bucket is {health:?}").into() }
}

fn unused(what: &str) -> Error {
    Error::NotSupported { source: format!("the rig's bucket has no {what}").into() }
}

#[async_trait::async_trait]
impl ObjectStore for Access {
    async fn put_opts(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        // A request that has been sent goes on without its sender.
        self.request(async { tokio::spawn(self.clone().write(key.clone(), payload, options)).await.unwrap() })
            .await
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(unused("multipart upload"))
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        self.read(self.bucket.objects.get_opts(key, options)).await
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let bucket = self.bucket.clone();
        let delete = move |key: Path| {
            let bucket = bucket.clone();
            async move {
                bucket.note_if_clobbered(&key).await;
                bucket.objects.delete(&key).await.map(|()| key)
            }
        };
        keys.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.bucket.objects.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read(self.bucket.objects.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(unused("copy"))
    }
}

impl fmt::Display for Access {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(URL)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(URL)
    }
}
