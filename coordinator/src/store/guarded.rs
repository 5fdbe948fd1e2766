//! Ends the coordinator's term at the first commit that fails.
//!
//! Such a commit may have landed, or may yet, so what is in memory no longer tells what is stored. The next term
//! opens the store afresh, which shuts out the old term's writes, and reads the truth from it.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use sliceprof_core::{ApiError, ErrorCode};
use tokio::sync::SetOnce;
use tokio::time::timeout;

use super::{Change, Store, size};

const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Guarded {
    store: Arc<dyn Store>,
    failure: SetOnce<ApiError>,
    written_bytes: Counter,
}

impl Guarded {
    pub fn new(store: Arc<dyn Store>, written_bytes: Counter) -> Arc<Self> {
        Arc::new(Self { store, failure: SetOnce::new(), written_bytes })
    }

    pub async fn failed(&self) -> ApiError {
        self.failure.wait().await.clone()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.initialized()
    }
}

#[async_trait::async_trait]
impl Store for Guarded {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
        self.store.get(key).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        self.store.list(prefix).await
    }

    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        self.written_bytes.inc_by(size(&changes) as u64);
        let silent =
            |_| Err(ApiError::unavailable("the coordinator's state store does not answer; check its disk"));
        let result = timeout(COMMIT_TIMEOUT, self.store.commit(changes)).await.unwrap_or_else(silent);
        // One that is over the limits is refused before it is sent.
        if let Some(failure) = result.as_ref().err().filter(|failure| failure.kind != ErrorCode::Limit) {
            let _ = self.failure.set(failure.clone());
        }
        result
    }
}
