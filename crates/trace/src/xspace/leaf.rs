//! The small messages of an XSpace, checked in memory. `None` means that protobuf would refuse the bytes.

use crate::wire::decode::Payload::{Bytes, Varint};
use crate::wire::decode::field;

/// Protobuf refuses a whole file for one string that is not UTF-8.
#[inline(always)]
pub fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

/// Where an XEvent begins and ends, in picoseconds from its line's timestamp.
#[inline(always)]
pub fn event_span(mut bytes: &[u8]) -> Option<(u64, u64)> {
    let (mut offset, mut duration) = (0, 0);
    while !bytes.is_empty() {
        match field(&mut bytes).ok()? {
            (2, Varint(value)) => offset = value,
            (3, Varint(value)) => duration = value,
            (4, Bytes(body)) => _ = stat(body)?,
            _ => {}
        }
    }
    Some((offset, offset.wrapping_add(duration)))
}

/// An XStat's metadata id, and its value if that is a whole number.
#[inline(always)]
pub fn stat(mut bytes: &[u8]) -> Option<(u64, Option<u64>)> {
    let (mut id, mut number) = (0, None);
    while !bytes.is_empty() {
        match field(&mut bytes).ok()? {
            (1, Varint(value)) => id = value,
            (3 | 4, Varint(value)) => number = Some(value),
            (5, Bytes(body)) if !body.is_ascii() => _ = text(body)?,
            _ => {}
        }
    }
    Some((id, number))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metadata {
    Event,
    Stat,
}

/// The id and name in an entry of a plane's `event_metadata` or `stat_metadata` map.
pub fn metadata_entry(kind: Metadata, mut entry: &[u8]) -> Option<(u64, &str)> {
    let (mut id, mut name) = (0, "");
    while !entry.is_empty() {
        match field(&mut entry).ok()? {
            (1, Varint(key)) => id = key,
            (2, Bytes(mut bytes)) => {
                while !bytes.is_empty() {
                    match (field(&mut bytes).ok()?, kind) {
                        ((2, Bytes(body)), _) => name = text(body)?,
                        ((3, Bytes(body)), Metadata::Stat) | ((4, Bytes(body)), Metadata::Event) => {
                            text(body)?;
                        }
                        ((5, Bytes(body)), Metadata::Event) => _ = stat(body)?,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    Some((id, name))
}
