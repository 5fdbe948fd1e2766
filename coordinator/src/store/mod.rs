//! Durable state behind one small interface: redb for one coordinator, etcd for several.

pub mod captures;
#[cfg(test)]
mod contract;
mod embedded;
#[cfg(feature = "etcd")]
pub mod etcd;
mod guarded;
mod memory;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sliceprof_core::ApiError;

pub use self::embedded::Embedded;
pub use self::guarded::Guarded;
pub use self::memory::Memory;

/// Format 2 added a job's attempts and crashes, and reads format 1 as it is.
const FORMAT: u32 = 2;
const FORMAT_KEY: &str = "format";
/// etcd's limits, less room for its own framing. Both stores enforce them, so what works on one works on the other.
const MAX_COMMIT_BYTES: usize = (3 << 19) - (16 << 10);
const MAX_CHANGES: usize = 128;

#[derive(Clone, Debug)]
pub enum Change {
    Put(String, Vec<u8>),
    Delete(String),
    DeletePrefix(String),
}

#[async_trait::async_trait]
pub trait Store: Send + Sync {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError>;
    /// In key order.
    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError>;
    /// All of them durably, or none. No two may touch the same key. After an error it is not known which.
    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError>;
}

fn size(changes: &[Change]) -> usize {
    let size = |change: &Change| match change {
        Change::Put(key, value) => key.len() + value.len(),
        Change::Delete(key) | Change::DeletePrefix(key) => key.len(),
    };
    changes.iter().map(size).sum()
}

/// As few commits as the limits allow, for changes that need not land together.
pub fn batches(changes: Vec<Change>) -> Vec<Vec<Change>> {
    let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    for change in changes {
        let more = size(std::slice::from_ref(&change));
        match batches.last_mut().filter(|last| last.len() < MAX_CHANGES && bytes + more <= MAX_COMMIT_BYTES) {
            Some(last) => last.push(change),
            None => {
                batches.push(vec![change]);
                bytes = 0;
            }
        }
        bytes += more;
    }
    batches
}

fn check_limits(changes: &[Change]) -> Result<(), ApiError> {
    let bytes = size(changes);
    if bytes <= MAX_COMMIT_BYTES && changes.len() <= MAX_CHANGES {
        return Ok(());
    }
    let message = format!(
        "{} changes of {bytes} bytes pass the state store's limit of {MAX_CHANGES} and 1.5 MiB",
        changes.len()
    );
    Err(ApiError::limit(message))
}

/// Refuses a store that a newer release has marked. Marks any other with our format, which proves that it can save.
pub async fn check_format(store: &dyn Store) -> Result<(), ApiError> {
    let marked = store.get(FORMAT_KEY).await?.map(|marked| decode(FORMAT_KEY, &marked)).transpose()?;
    match marked.unwrap_or(FORMAT) {
        ..=FORMAT => store.commit(vec![put(FORMAT_KEY.into(), &FORMAT)?]).await,
        newer => Err(ApiError::precondition(format!(
            "the state was written by a newer sliceprof (format {newer}; this one reads {FORMAT}); upgrade, or start with empty state"
        ))),
    }
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, ApiError> {
    serde_json::to_vec(value).map_err(|cause| ApiError::precondition(format!("cannot encode state: {cause}")))
}

pub fn put(key: String, value: &impl Serialize) -> Result<Change, ApiError> {
    Ok(Change::Put(key, encode(value)?))
}

pub fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(bytes).map_err(|cause| {
        ApiError::precondition(format!(
            "the state is damaged at {key}: {cause}; restore it, or start with empty state"
        ))
    })
}
