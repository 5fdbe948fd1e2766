//! Captures in a store. No value grows with the number of targets, and a save writes only the targets that changed.
//!
//! `captures/<id>` holds the record and says which of two slots, `targets/<id>/<slot>/<n>`, holds the targets: one JSON
//! array, cut into chunks. A new round fills the other slot, and its last write switches over. Within a round, chunks
//! are replaced where they are and the record comes last. A target may then be ahead of its record, as it is at its agent.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};
use sliceprof_core::ApiError;
use sliceprof_core::capture::{Record, Target};

use super::{Change, MAX_CHANGES, Store, decode, encode, put};

const HEADS: &str = "captures/";
const TARGETS_PER_CHUNK: usize = 16;
/// For a chunk, and for the chunks of a commit before its last.
const MAX_BYTES: usize = 512 << 10;

/// Where a capture's targets are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Chunks {
    slot: u8,
    #[serde(rename = "chunks")]
    count: usize,
    /// The round that this process saved, and each chunk's hash. Unset if a chunk ends inside a target.
    #[serde(skip)]
    saved: Option<(u32, Vec<u64>)>,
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
    current: &Chunks,
) -> Result<Chunks, ApiError> {
    let (id, whole) = (&record.request.id, encode_in_chunks(targets)?);
    let pieces: Vec<_> = whole.iter().flat_map(|chunk| chunk.chunks(MAX_BYTES)).collect();
    let hashes: Vec<_> = pieces.iter().map(|piece| hash(piece)).collect();
    let is_uncut = pieces.len() == whole.len();
    let same_round = current.saved.as_ref().filter(|(round, _)| *round == record.round);
    let in_place = same_round.map(|(_, known)| known).filter(|known| is_uncut && known.len() == hashes.len());

    let slot = current.slot ^ u8::from(in_place.is_none());
    let (mut pending, mut bytes) = (Vec::new(), 0);
    for (index, piece) in pieces.iter().enumerate() {
        if in_place.is_some_and(|known| known[index] == hashes[index]) {
            continue;
        } else if bytes + piece.len() > MAX_BYTES || pending.len() + 2 == MAX_CHANGES {
            store.commit(std::mem::take(&mut pending)).await?;
            bytes = 0;
        }
        bytes += piece.len();
        pending.push(Change::Put(format!("{}{index}", slot_prefix(id, slot)), piece.to_vec()));
    }
    let chunks = Chunks { slot, count: pieces.len(), saved: is_uncut.then_some((record.round, hashes)) };
    pending.push(put(format!("{HEADS}{id}"), &Head { record, chunks: chunks.clone() })?);
    pending.extend(in_place.is_none().then(|| Change::DeletePrefix(slot_prefix(id, current.slot))));
    store.commit(pending).await.map(|()| chunks)
}

/// Joined, they are the JSON array of `targets`.
fn encode_in_chunks(targets: &[Target]) -> Result<Vec<Vec<u8>>, ApiError> {
    let mut chunks =
        targets.chunks(TARGETS_PER_CHUNK).map(|some| encode(&some)).collect::<Result<Vec<_>, _>>()?;
    for next in 1..chunks.len() {
        chunks[next - 1].pop();
        chunks[next][0] = b',';
    }
    Ok(if chunks.is_empty() { vec![b"[]".into()] } else { chunks })
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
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
