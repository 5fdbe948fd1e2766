//! Writes one file so that it appears whole or not at all, and never replaces another.

use bytes::Bytes;
use futures::TryFutureExt;
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode, PutPayload, WriteMultipart};

use crate::backdate::move_into_session;
use crate::{Error, Hasher, Logdir, Stored};

/// Both clouds want at least 5 MiB in every part but the last.
const BUCKET_PART: usize = 8 << 20;
const DISK_PART: usize = 1 << 20;
const PARTS_IN_FLIGHT: usize = 2;
const WRITE_BACK_EVERY: u64 = 32 << 20;

/// Dropping it before [`Self::finish`] removes what was written.
pub struct Upload {
    logdir: Logdir,
    key: Path,
    /// Where the bytes go first. A bucket shows an object only once it is complete, so there this is `key`.
    draft: Path,
    path: String,
    hasher: Hasher,
    /// A file that stays under one part is written in one request.
    first_part: Vec<Bytes>,
    parts: Option<WriteMultipart>,
    /// The size at the last write-back, and its task.
    writing_back: (u64, Option<tokio::task::JoinHandle<std::io::Result<()>>>),
}

impl Logdir {
    /// Starts a file that gets its name only once it is whole.
    pub fn upload(&self, session: &str, file: &str) -> Upload {
        let key = self.key(session, file);
        Upload {
            logdir: self.clone(),
            draft: if self.location().is_bucket() { key.clone() } else { self.scratch() },
            key,
            path: self.file_path(session, file),
            hasher: Hasher::default(),
            first_part: Vec::new(),
            parts: None,
            writing_back: (0, None),
        }
    }
}

impl Upload {
    pub async fn write(&mut self, chunk: Bytes) -> Result<(), Error> {
        self.hasher.update(chunk.clone()).await.map_err(|cause| self.failed(&cause))?;
        self.send(chunk).await.map_err(|cause| self.failed(&cause))
    }

    async fn send(&mut self, chunk: Bytes) -> object_store::Result<()> {
        let part = if self.logdir.location().is_bucket() { BUCKET_PART } else { DISK_PART };
        if let Some(parts) = &mut self.parts {
            parts.wait_for_capacity(PARTS_IN_FLIGHT).await?;
            parts.put(chunk);
            self.write_back();
            return Ok(());
        }
        self.first_part.push(chunk);
        if self.hasher.bytes() > part as u64 {
            let upload = self.logdir.store.put_multipart(&self.draft).await?;
            let parts = self.parts.insert(WriteMultipart::new_with_chunk_size(upload, part));
            self.first_part.drain(..).for_each(|chunk| parts.put(chunk));
        }
        Ok(())
    }

    /// Has the disk work while we hash, rather than all at the end. The fsync on completion is the one that counts.
    fn write_back(&mut self) {
        let (since, task) = &self.writing_back;
        let is_due = self.hasher.bytes() - since >= WRITE_BACK_EVERY
            && task.as_ref().is_none_or(|task| task.is_finished());
        if is_due && !self.logdir.location().is_bucket() {
            // Where the store stages a file, by its documentation.
            let staged = format!("/{}#1", self.draft);
            let task = tokio::task::spawn_blocking(move || std::fs::File::open(staged)?.sync_data());
            self.writing_back = (self.hasher.bytes(), Some(task));
        }
    }

    /// Gives the file its name. If that is taken by the same bytes, an earlier try got through and this succeeds.
    pub async fn finish(mut self, expected_sha256: Option<&str>) -> Result<Stored, Error> {
        let sent = self.hasher.finish().await.map_err(|cause| self.failed(&cause))?;
        if expected_sha256.is_some_and(|expected| expected != sent.sha256) {
            return Err(Error::Checksum(self.path.clone()));
        }
        let is_bucket = self.logdir.location().is_bucket();
        let published = if is_bucket { self.publish_in_bucket().await } else { self.publish_on_disk().await };
        let is_ours = match published {
            Ok(()) if !is_bucket => return Ok(sent),
            Ok(()) => true,
            Err(object_store::Error::AlreadyExists { .. }) => false,
            Err(cause) => return Err(self.failed(&cause)),
        };
        // The client sends a bucket no checksum of the whole, so reading back is the only proof.
        let stored = self.logdir.hash(&self.key).await;
        if stored.map_err(|cause| Error::store("read back", &self.path, &cause))? == sent {
            Ok(sent)
        } else if is_ours {
            let _ = self.logdir.store.delete(&self.key).await;
            Err(Error::Checksum(self.path.clone()))
        } else {
            Err(Error::Taken(self.path.clone()))
        }
    }

    async fn publish_in_bucket(&mut self) -> object_store::Result<()> {
        if self.parts.is_some() {
            // Cloud Storage cannot make a multipart upload conditional.
            self.check_name_is_free().await?;
        }
        self.complete(PutMode::Create).await
    }

    async fn publish_on_disk(&mut self) -> object_store::Result<()> {
        self.complete(PutMode::Overwrite).await?;
        let (store, draft, key) = (self.logdir.store.clone(), self.draft.clone(), self.key.clone());
        let [from, to] = [&draft, &key].map(|key| std::path::PathBuf::from(format!("/{key}")));
        if let Ok(Ok(())) = tokio::task::spawn_blocking(move || move_into_session(&from, &to)).await {
            return Ok(());
        }
        let named = match store.rename_if_not_exists(&draft, &key).await {
            // That needs hard links, which mounted buckets lack.
            Err(object_store::Error::Generic { .. } | object_store::Error::NotSupported { .. }) => {
                self.check_name_is_free().and_then(|()| store.rename(&draft, &key)).await
            }
            named => named,
        };
        if named.is_err() {
            let _ = store.delete(&self.draft).await;
        }
        named
    }

    async fn complete(&mut self, mode: PutMode) -> object_store::Result<()> {
        match self.parts.take() {
            Some(parts) => parts.finish().await,
            None => {
                let whole = PutPayload::from_iter(self.first_part.drain(..));
                self.logdir.store.put_opts(&self.draft, whole, mode.into()).await
            }
        }
        .map(drop)
    }

    async fn check_name_is_free(&mut self) -> object_store::Result<()> {
        match self.logdir.store.head(&self.key).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(cause),
            Ok(_) => Err(object_store::Error::AlreadyExists {
                path: self.key.to_string(),
                source: "it exists".into(),
            }),
        }
    }

    fn failed(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        Error::store("write", &self.path, cause)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let (Some(parts), Ok(runtime)) = (self.parts.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(parts.abort());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Location;

    async fn put(logdir: &Logdir, content: &[u8], expected: Option<&str>) -> Result<Stored, Error> {
        let mut upload = logdir.upload("s", "h.xplane.pb");
        for chunk in content.chunks(300_000) {
            upload.write(Bytes::copy_from_slice(chunk)).await?;
        }
        upload.finish(expected).await
    }

    #[tokio::test]
    async fn a_manifest_that_an_earlier_release_wrote_counts_as_written() {
        let dir = tempfile::tempdir().unwrap();
        let logdir = Logdir::open(Location::Disk(dir.path().into())).unwrap();
        let earlier = r#"{"id":"c","session":"s","targets":[{"outcome":"captured","file":"h.xplane.pb","sha256":"ab"}]}"#;
        let mut upload = logdir.upload("s", "manifest.json");
        upload.write(earlier.into()).await.unwrap();
        upload.finish(None).await.unwrap();

        logdir.write_manifest(&serde_json::from_str(earlier).unwrap()).await.unwrap();
        let other = serde_json::from_str(&earlier.replace("ab", "cd")).unwrap();
        assert!(matches!(logdir.write_manifest(&other).await, Err(Error::Taken(_))));
    }

    #[tokio::test]
    async fn nothing_in_a_logdir_is_overwritten_and_a_repeat_succeeds() {
        for size in [10, 3 << 20] {
            let dir = tempfile::tempdir().unwrap();
            let logdir = Logdir::open(Location::Disk(dir.path().join("a b%20#"))).unwrap();
            let first = put(&logdir, &vec![1; size], None).await.unwrap();

            assert_eq!(put(&logdir, &vec![1; size], None).await.unwrap(), first);
            assert!(matches!(put(&logdir, &vec![2; size], None).await, Err(Error::Taken(_))));
            assert_eq!(
                std::fs::read(format!("{}/h.xplane.pb", logdir.session_path("s"))).unwrap(),
                vec![1; size]
            );
            assert_eq!(logdir.list(9).await.unwrap().len(), 1);
        }
    }

    #[tokio::test]
    async fn a_file_that_fails_its_checksum_leaves_no_session() {
        let dir = tempfile::tempdir().unwrap();
        let logdir = Logdir::open(Location::Disk(dir.path().into())).unwrap();

        assert!(matches!(put(&logdir, &vec![1; 3 << 20], Some("00")).await, Err(Error::Checksum(_))));
        assert!(!std::path::Path::new(&logdir.session_path("s")).exists());
    }
}
