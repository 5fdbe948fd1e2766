//! The files that hold a session's manifest.

use object_store::ObjectStoreExt;
use sliceprof_core::Manifest;

use crate::{Error, Logdir};

const MANIFEST: &str = "manifest.json";
/// A manifest takes under a kilobyte for each host.
pub(crate) const MAX_MANIFEST_BYTES: u64 = 32 << 20;

impl Logdir {
    pub async fn write_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        self.write_manifest_as(MANIFEST, manifest).await
    }

    /// For a session that may have an earlier manifest, with fewer traces. That one stays, and this one is named for
    /// its number of traces, as in `manifest.4.json`.
    pub async fn revise_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        match self.write_manifest(manifest).await {
            Err(Error::Taken(_)) => {
                self.write_manifest_as(&format!("manifest.{}.json", manifest.captured().count()), manifest)
                    .await
            }
            written => written,
        }
    }

    async fn write_manifest_as(&self, file: &str, manifest: &Manifest) -> Result<(), Error> {
        let mut json =
            serde_json::to_vec_pretty(manifest).map_err(|cause| Error::store("write", MANIFEST, &cause))?;
        json.push(b'\n');
        let mut upload = self.upload(&manifest.session, file);
        upload.write(json.into()).await?;
        match upload.finish(None).await {
            Err(Error::Taken(_)) if self.has_manifest(file, manifest).await == Some(true) => Ok(()),
            written => written.map(drop),
        }
    }

    /// Whether `file` lists the same traces of the same capture. Another release may have worded it differently.
    async fn has_manifest(&self, file: &str, manifest: &Manifest) -> Option<bool> {
        let stored = self.store.get(&self.key(&manifest.session, file)).await.ok();
        let json = stored.filter(|stored| stored.meta.size <= MAX_MANIFEST_BYTES)?.bytes().await.ok()?;
        let stored: Manifest = serde_json::from_slice(&json).ok()?;
        let [old, new] = [&stored, manifest].map(|of| of.captured().map(|target| target.artifacts.sha256()));
        Some(stored.id == manifest.id && old.eq(new))
    }
}

/// Nothing in a logdir is overwritten, so a manifest that lists late traces too is `manifest.N.json`.
pub(crate) fn manifest_revision(file: &str) -> Option<u64> {
    if file == MANIFEST {
        return Some(0);
    }
    file.strip_prefix("manifest.")?.strip_suffix(".json")?.parse().ok()
}
