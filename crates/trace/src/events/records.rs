//! Events, their stats and their metadata, borrowed from the read buffer.

use std::borrow::Cow;

use super::ids::IdMap;
use crate::error::Malformed;
use crate::wire::decode::{self, Payload};

#[derive(Debug, Clone)]
pub struct Event<'a> {
    pub metadata_id: i64,
    /// The line's timestamp plus the event's offset.
    pub start_ns: i64,
    /// Never before `start_ns`.
    pub end_ns: i64,
    /// Never negative.
    pub duration_ps: i64,
    pub stats: Stats<'a>,
}

impl<'a> Event<'a> {
    #[inline(always)]
    pub(super) fn decode(mut bytes: &'a [u8], origin_ns: i64) -> Result<Self, Malformed> {
        let (mut metadata_id, mut offset_ps, mut duration_ps) = (0, 0, 0);
        let mut stats: &[u8] = &[];
        while !bytes.is_empty() {
            let from_here = bytes;
            match decode::field(&mut bytes)? {
                (1, Payload::Varint(value)) => metadata_id = value.cast_signed(),
                (2, Payload::Varint(value)) => offset_ps = value.cast_signed(),
                (3, Payload::Varint(value)) => duration_ps = value.cast_signed().max(0),
                (4, Payload::Bytes(_)) if stats.is_empty() => {
                    stats = from_here;
                    // Most of an event is its stats, and with all else seen there is nothing to find among them.
                    if metadata_id != 0 && offset_ps != 0 && duration_ps != 0 {
                        break;
                    }
                }
                _ => {}
            }
        }
        Ok(Self {
            metadata_id,
            start_ns: origin_ns.saturating_add(offset_ps / 1000),
            end_ns: origin_ns.saturating_add(offset_ps.saturating_add(duration_ps) / 1000),
            duration_ps,
            stats: Stats { fields: stats, number: 4 },
        })
    }
}

/// What all events of one kind share.
#[derive(Debug)]
pub struct EventMetadata<'a> {
    pub name: Cow<'a, str>,
    /// Empty unless the name is too long to show.
    pub display_name: Cow<'a, str>,
    pub stats: Stats<'a>,
}

impl<'a> EventMetadata<'a> {
    pub(super) fn decode(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let stats = Stats { fields: bytes, number: 5 };
        let mut metadata = Self { name: "".into(), display_name: "".into(), stats };
        while !bytes.is_empty() {
            match decode::field(&mut bytes)? {
                (2, Payload::Bytes(text)) => metadata.name = String::from_utf8_lossy(text),
                (4, Payload::Bytes(text)) => metadata.display_name = String::from_utf8_lossy(text),
                _ => {}
            }
        }
        Ok(metadata)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stat<'a> {
    /// A key of [`super::Trace::stat_names`].
    pub id: i64,
    pub value: Value<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Double(f64),
    Unsigned(u64),
    Signed(i64),
    /// Meant to be UTF-8, but not checked.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    /// Text that is stored once, as a key of [`super::Trace::stat_names`].
    Ref(i64),
}

impl<'a> Value<'a> {
    /// `stat_names` are those of the value's plane.
    pub fn text(self, stat_names: &'a IdMap<String>) -> Option<&'a str> {
        match self {
            Self::Text(text) => str::from_utf8(text).ok(),
            Self::Ref(id) => stat_names.get(id).map(String::as_str),
            _ => None,
        }
    }

    /// Writers differ in which type they give a number, so this takes any that can hold one.
    #[inline]
    pub fn integer(self) -> Option<i64> {
        match self {
            Self::Signed(value) => Some(value),
            Self::Unsigned(value) => Some(value.cast_signed()),
            Self::Text(text) => str::from_utf8(text).ok()?.parse().ok(),
            _ => None,
        }
    }
}

/// Decodes stats as they are asked for. One that has no value, or is malformed, is left out.
#[derive(Debug, Clone)]
pub struct Stats<'a> {
    fields: &'a [u8],
    number: u64,
}

impl<'a> Stats<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The values of the stats with these ids, in one pass that ends as soon as it has them all.
    #[inline]
    pub fn pick<const N: usize>(&self, ids: [Option<i64>; N]) -> [Option<Value<'a>>; N] {
        self.clone().take_until_found(ids)
    }

    /// As [`Self::pick`], and the bytes that hold those stats if it found them all. Events of one kind mostly
    /// begin with the same ones, so [`Self::after`] can spare the next event's decoding.
    pub fn pick_prefix<const N: usize>(
        &self,
        ids: [Option<i64>; N],
    ) -> ([Option<Value<'a>>; N], Option<&'a [u8]>) {
        let mut rest = self.clone();
        let values = rest.take_until_found(ids);
        let is_whole = ids.iter().zip(&values).all(|(id, value)| id.is_some() == value.is_some());
        (values, self.fields.get(..self.fields.len() - rest.fields.len()).filter(|_| is_whole))
    }

    /// The stats that follow `prefix`, if they begin with it.
    #[inline]
    pub fn after(&self, prefix: &[u8]) -> Option<Self> {
        Some(Self { fields: self.fields.strip_prefix(prefix)?, number: self.number })
    }

    #[inline]
    fn take_until_found<const N: usize>(&mut self, ids: [Option<i64>; N]) -> [Option<Value<'a>>; N] {
        let mut values = [None; N];
        let mut missing = ids.iter().flatten().count();
        while missing > 0
            && let Some(stat) = self.next()
        {
            for (id, value) in ids.iter().zip(&mut values) {
                if *id == Some(stat.id) && value.is_none() {
                    *value = Some(stat.value);
                    missing -= 1;
                }
            }
        }
        values
    }

    #[inline]
    pub(super) fn one(mut bytes: &'a [u8]) -> Option<Stat<'a>> {
        let (mut id, mut value) = (0, None);
        while !bytes.is_empty() {
            match decode::field(&mut bytes).ok()? {
                (1, Payload::Varint(number)) => id = number.cast_signed(),
                (2, Payload::Fixed(bits)) => value = Some(Value::Double(f64::from_bits(bits))),
                (3, Payload::Varint(number)) => value = Some(Value::Unsigned(number)),
                (4, Payload::Varint(number)) => value = Some(Value::Signed(number.cast_signed())),
                (5, Payload::Bytes(text)) => value = Some(Value::Text(text)),
                (6, Payload::Bytes(bytes)) => value = Some(Value::Bytes(bytes)),
                (7, Payload::Varint(number)) => value = Some(Value::Ref(number.cast_signed())),
                _ => {}
            }
        }
        Some(Stat { id, value: value? })
    }
}

impl<'a> Iterator for Stats<'a> {
    type Item = Stat<'a>;

    fn next(&mut self) -> Option<Stat<'a>> {
        while !self.fields.is_empty() {
            if let (number, Payload::Bytes(bytes)) = decode::field(&mut self.fields).ok()?
                && number == self.number
                && let Some(stat) = Self::one(bytes)
            {
                return Some(stat);
            }
        }
        None
    }
}
