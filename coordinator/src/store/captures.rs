//! Captures in a store. No value grows with the number of targets.
//!
//! `captures/<id>` holds the record and says which of two slots, `targets/<id>/<slot>/<n>`, holds the targets. A save
//! fills the other slot in bounded chunks, and its last write switches over.

use serde::{Deserialize, Serialize};
use sliceprof_core::Refusal;
use sliceprof_core::capture::{Record, Target};

use super::{Change, Store, decode, encode, put};

const HEADS: &str = "captures/";
const CHUNK_BYTES: usize = 512 << 10;

/// Where a capture's targets are.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Shelf {
    slot: u8,
    chunks: usize,
}

#[derive(Serialize, Deserialize)]
struct Head<R> {
    record: R,
    shelf: Shelf,
}

fn slot_prefix(id: &str, slot: u8) -> String {
    format!("targets/{id}/{slot}/")
}

/// `current` is what the last save, or [`load_all`], returned.
pub async fn save(
    store: &dyn Store,
    record: &Record,
    targets: &[Target],
    current: Shelf,
) -> Result<Shelf, Refusal> {
    let id = &record.request.id;
    let encoded = encode(&targets)?;
    let shelf = Shelf { slot: current.slot ^ 1, chunks: encoded.len().div_ceil(CHUNK_BYTES) };
    let mut pending = Vec::new();
    for (place, chunk) in encoded.chunks(CHUNK_BYTES).enumerate() {
        if !pending.is_empty() {
            store.commit(std::mem::take(&mut pending)).await?;
        }
        pending.push(Change::Put(format!("{}{place}", slot_prefix(id, shelf.slot)), chunk.into()));
    }
    pending.push(put(format!("{HEADS}{id}"), &Head { record, shelf })?);
    pending.push(Change::DeletePrefix(slot_prefix(id, current.slot)));
    store.commit(pending).await.map(|()| shelf)
}

pub async fn load_all(store: &dyn Store) -> Result<Vec<(Record, Shelf)>, Refusal> {
    let heads = store.list(HEADS).await?;
    heads
        .iter()
        .map(|(key, bytes)| decode(key, bytes).map(|Head { record, shelf }| (record, shelf)))
        .collect()
}

pub async fn load_shelf(store: &dyn Store, id: &str) -> Result<Option<Shelf>, Refusal> {
    let key = format!("{HEADS}{id}");
    let head = store.get(&key).await?.map(|head| decode::<Head<serde::de::IgnoredAny>>(&key, &head));
    Ok(head.transpose()?.map(|head| head.shelf))
}

pub async fn load_targets(store: &dyn Store, id: &str) -> Result<Vec<Target>, Refusal> {
    let Some(shelf) = load_shelf(store, id).await? else { return Ok(Vec::new()) };
    let prefix = slot_prefix(id, shelf.slot);
    let mut encoded = Vec::new();
    for place in 0..shelf.chunks {
        encoded.extend(store.get(&format!("{prefix}{place}")).await?.unwrap_or_default());
    }
    decode(&prefix, &encoded)
}

pub async fn remove(store: &dyn Store, id: &str) -> Result<(), Refusal> {
    store
        .commit(vec![Change::Delete(format!("{HEADS}{id}")), Change::DeletePrefix(format!("targets/{id}/"))])
        .await
}
