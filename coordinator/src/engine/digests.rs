//! What a capture found, small enough to show without reading a trace. It is stored beside the manifest.

use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use moka::sync::Cache;
use serde_json::Value;
use sliceprof_core::capture::{Phase, Record, Request};
use tokio::time::timeout;

use crate::roots::Roots;

const FILE: &str = "summary.json";
const MAX_FILE_BYTES: usize = 4 << 20;
const MAX_KEPT_BYTES: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

/// The latest, by capture. So a hang's stacks show while the logdir is down.
pub struct Digests(Cache<String, Bytes>);

impl Default for Digests {
    fn default() -> Self {
        Self(
            Cache::builder()
                .weigher(|_, json: &Bytes| json.len() as u32)
                .max_capacity(MAX_KEPT_BYTES)
                .build(),
        )
    }
}

impl Digests {
    pub fn set(&self, id: &str, json: Option<Vec<u8>>) {
        match json {
            Some(json) => self.0.insert(id.into(), json.into()),
            None => self.0.invalidate(id),
        }
    }

    /// A capture is whole without it, so a failure is only logged.
    pub async fn store(&self, roots: &Roots, request: &Request) {
        let (Some(json), Ok(logdir)) = (self.0.get(&request.id), roots.open(&request.logdir)) else { return };
        let write = async {
            let mut upload = logdir.upload(&request.session, FILE);
            upload.write(json).await?;
            upload.finish(None).await
        };
        if !matches!(timeout(TIMEOUT, write).await, Ok(Ok(_))) {
            tracing::warn!(capture = request.id, "cannot write {FILE}");
        }
    }

    pub async fn read(
        &self,
        roots: &Roots,
        Record { request, phase, tally, finding, .. }: &Record,
    ) -> Option<Value> {
        let read = async {
            let logdir = roots.open(&request.logdir).ok().filter(|_| tally.captured > 0)?;
            let (mut chunks, mut json) = (logdir.read(&request.session, FILE).await.ok()?, Vec::new());
            while let Some(chunk) = chunks.try_next().await.ok().filter(|_| json.len() <= MAX_FILE_BYTES)? {
                json.extend(chunk);
            }
            self.set(&request.id, Some(json.clone()));
            Some(Bytes::from(json))
        };
        let json = match self.0.get(&request.id) {
            _ if *phase < Phase::Finalizing && finding.is_none() => return None,
            Some(json) => json,
            None => timeout(TIMEOUT, read).await.ok()??,
        };
        serde_json::from_slice(&json)
            .ok()
            .filter(|digest: &Value| digest["format"] == sliceprof_report::Digest::FORMAT)
    }
}
