//! Captures in a store. No value grows with the number of targets.
//!
//! `captures/<id>` holds the record and says which of two slots, `targets/<id>/<slot>/<n>`, holds the targets. A save
//! fills the other slot in bounded chunks, and its last write switches over.

use serde::{Deserialize, Serialize};
use sliceprof_core::ApiError;
use sliceprof_core::capture::{Record, Target};

use super::{Change, Store, decode, encode, put};

const HEADS: &str = "captures/";
const CHUNK_BYTES: usize = 512 << 10;

/// Where a capture's targets are.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Chunks {
    slot: u8,
    #[serde(rename = "chunks")]
    count: usize,
}

#[derive(Serialize, Deserialize)]
struct Head<R> {
    record: R,
    #[serde(rename = "shelf")]
    chunks: Chunks,
}

fn slot_prefix(id: &str, slot: u8) -> String {
    format!("targets/{id}/{slot}/")
}

/// `current` is what the last save, or [`load_all`], returned.
pub async fn save(
    store: &dyn Store,
    record: &Record,
    targets: &[Target],
    current: Chunks,
) -> Result<Chunks, ApiError> {
    let id = &record.request.id;
    let encoded = encode(&targets)?;
    let chunks = Chunks { slot: current.slot ^ 1, count: encoded.len().div_ceil(CHUNK_BYTES) };
    let mut pending = Vec::new();
    for (index, chunk) in encoded.chunks(CHUNK_BYTES).enumerate() {
        if !pending.is_empty() {
            store.commit(std::mem::take(&mut pending)).await?;
        }
        pending.push(Change::Put(format!("{}{index}", slot_prefix(id, chunks.slot)), chunk.into()));
    }
    pending.push(put(format!("{HEADS}{id}"), &Head { record, chunks })?);
    pending.push(Change::DeletePrefix(slot_prefix(id, current.slot)));
    store.commit(pending).await.map(|()| chunks)
}

pub async fn load_all(store: &dyn Store) -> Result<Vec<(Record, Chunks)>, ApiError> {
    let heads = store.list(HEADS).await?;
    heads
        .iter()
        .map(|(key, bytes)| decode(key, bytes).map(|Head { record, chunks }| (record, chunks)))
        .collect()
}

pub async fn load_chunks(store: &dyn Store, id: &str) -> Result<Option<Chunks>, ApiError> {
    let key = format!("{HEADS}{id}");
    let head = store.get(&key).await?.map(|head| decode::<Head<serde::de::IgnoredAny>>(&key, &head));
    Ok(head.transpose()?.map(|head| head.chunks))
}

pub async fn load_targets(store: &dyn Store, id: &str) -> Result<Vec<Target>, ApiError> {
    let Some(chunks) = load_chunks(store, id).await? else { return Ok(Vec::new()) };
    let prefix = slot_prefix(id, chunks.slot);
    let mut encoded = Vec::new();
    for index in 0..chunks.count {
        encoded.extend(store.get(&format!("{prefix}{index}")).await?.unwrap_or_default());
    }
    decode(&prefix, &encoded)
}

pub async fn remove(store: &dyn Store, id: &str) -> Result<(), ApiError> {
    store
        .commit(vec![Change::Delete(format!("{HEADS}{id}")), Change::DeletePrefix(format!("targets/{id}/"))])
        .await
}
