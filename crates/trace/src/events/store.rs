//! Takes events in any order, and lays them out line by line, as a [`super::Trace`] reads them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use tempfile::SpooledTempFile;

use super::contents::{EVENT_METADATA, EVENTS, Line, Plane, STAT_METADATA};
use super::records::Value;
use super::sort::{Place, Sorter};
use crate::Error;
use crate::limits::Allowances;
use crate::wire::{delimited, number, put_varint};

/// A larger store goes to a temporary file.
const IN_MEMORY_BYTES: usize = 2 << 20;
/// Of a name, and of a stat's text.
const MAX_TEXT: usize = 4096;
const KIND_STATS: u64 = 5;
const EVENT_STATS: u64 = 4;

#[derive(Default)]
pub(crate) struct Store {
    planes: Vec<StoredPlane>,
    /// The plane and the id of each line.
    lines: Vec<(usize, i64)>,
    line_index: HashMap<(usize, i64), u32>,
    last_line: u32,
    events: Sorter,
    allowances: Allowances,
}

#[derive(Default)]
struct StoredPlane {
    name: String,
    line_names: HashMap<i64, String>,
    kinds: HashMap<Box<str>, u32>,
    stat_names: HashMap<Box<str>, u32>,
    /// The entries of both maps, encoded.
    metadata: Vec<u8>,
}

/// The stats of one event, or those that all events of a kind share.
pub(crate) struct EncodedStats {
    field: u64,
    bytes: Vec<u8>,
    one: Vec<u8>,
}

impl EncodedStats {
    pub fn of_event() -> Self {
        Self { field: EVENT_STATS, bytes: Vec::new(), one: Vec::new() }
    }

    pub fn of_kind() -> Self {
        Self { field: KIND_STATS, ..Self::of_event() }
    }

    /// `id` is from [`Store::stat`].
    pub fn push(&mut self, id: u32, value: Value) {
        self.one.clear();
        put_number(&mut self.one, 1, id.into());
        match value {
            Value::Double(value) => {
                self.one.push(2 << 3 | 1);
                self.one.extend_from_slice(&value.to_le_bytes());
            }
            Value::Unsigned(value) => put_number(&mut self.one, 3, value),
            Value::Signed(value) => put_number(&mut self.one, 4, value.cast_unsigned()),
            Value::Text(text) => put_bytes(&mut self.one, 5, &text[..text.len().min(MAX_TEXT)]),
            Value::Bytes(_) | Value::Ref(_) => return,
        }
        put_bytes(&mut self.bytes, self.field, &self.one);
    }
}

impl Store {
    /// One that gets no name is left out.
    pub fn add_plane(&mut self) -> Result<usize, Error> {
        self.allowances.planes.take(1)?;
        self.planes.push(StoredPlane::default());
        Ok(self.planes.len() - 1)
    }

    pub fn name_plane(&mut self, plane: usize, name: &str) {
        self.planes[plane].name = cut(name).into();
    }

    pub fn name_line(&mut self, plane: usize, line: i64, name: &str) -> Result<(), Error> {
        self.allowances.lines.take(1)?;
        self.allowances.text.take(cut(name).len() as u64)?;
        self.planes[plane].line_names.insert(line, cut(name).into());
        Ok(())
    }

    pub fn stat(&mut self, plane: usize, name: &str) -> Result<u32, Error> {
        let (plane, name) = (&mut self.planes[plane], cut(name));
        if let Some(id) = plane.stat_names.get(name) {
            return Ok(*id);
        }
        self.allowances.names.take(1)?;
        self.allowances.text.take(name.len() as u64)?;
        let id = plane.stat_names.len() as u32 + 1;
        plane.stat_names.insert(name.into(), id);
        plane.describe(STAT_METADATA, id, &delimited(2, name.as_bytes()));
        Ok(id)
    }

    /// The kind of event that was added under this key.
    pub fn kind(&self, plane: usize, key: &str) -> Option<u32> {
        self.planes[plane].kinds.get(cut(key)).copied()
    }

    pub fn add_kind(
        &mut self,
        plane: usize,
        key: &str,
        [name, display_name]: [&str; 2],
        stats: &EncodedStats,
    ) -> Result<u32, Error> {
        let [key, name, display_name] = [key, name, display_name].map(cut);
        let fields = [delimited(2, name.as_bytes()), delimited(4, display_name.as_bytes())].concat();
        self.allowances.names.take(1)?;
        self.allowances.text.take((fields.len() + stats.bytes.len()) as u64)?;
        let plane = &mut self.planes[plane];
        let id = plane.kinds.len() as u32 + 1;
        plane.kinds.insert(key.into(), id);
        plane.describe(EVENT_METADATA, id, &[&fields[..], &stats.bytes].concat());
        Ok(id)
    }

    /// Leaves `stats` empty, for the next event.
    pub fn push(
        &mut self,
        line: (usize, i64),
        kind: u32,
        [start_ns, duration_ps]: [i64; 2],
        stats: &mut EncodedStats,
    ) -> Result<(), Error> {
        if self.lines.get(self.last_line as usize) != Some(&line) {
            self.last_line = *self.line_index.entry(line).or_insert(self.lines.len() as u32);
            if self.last_line as usize == self.lines.len() {
                self.allowances.lines.take(1)?;
                self.lines.push(line);
            }
        }
        let place = Place { line: self.last_line, start_ns, duration_ps: Reverse(duration_ps.max(0)) };
        self.events.push(place, kind, &stats.bytes).map_err(explain)?;
        stats.bytes.clear();
        Ok(())
    }

    pub(super) fn finish(self, origin_ns: i64) -> Result<(SpooledTempFile, Vec<Plane>), Error> {
        self.write(origin_ns).map_err(explain)
    }

    fn write(self, origin_ns: i64) -> io::Result<(SpooledTempFile, Vec<Plane>)> {
        let mut out = BufWriter::with_capacity(64 << 10, SpooledTempFile::new(IN_MEMORY_BYTES));
        let (mut ends, mut at) = (vec![0; self.lines.len()], 0);
        let (mut event, mut field) = (Vec::new(), Vec::new());
        self.events.merge(|place, kind, stats| {
            event.clear();
            field.clear();
            let offset_ps = place.start_ns.saturating_sub(origin_ns).saturating_mul(1000);
            put_number(&mut event, 1, kind.into());
            put_number(&mut event, 2, offset_ps.cast_unsigned());
            put_number(&mut event, 3, place.duration_ps.0.cast_unsigned());
            event.extend_from_slice(stats);
            put_bytes(&mut field, EVENTS, &event);
            at += field.len() as u64;
            ends[place.line as usize] = at;
            out.write_all(&field)
        })?;

        let mut planes = Vec::new();
        for stored in &self.planes {
            out.write_all(&stored.metadata)?;
            let metadata = at..at + stored.metadata.len() as u64;
            at = metadata.end;
            let metadata_entries = stored.kinds.len() + stored.stat_names.len();
            planes.push(Plane { name: stored.name.clone(), metadata, metadata_entries, ..Plane::default() });
        }
        let mut from = 0;
        for (&(plane, id), end) in self.lines.iter().zip(ends) {
            let name = self.planes[plane].line_names.get(&id).cloned().unwrap_or_else(|| id.to_string());
            planes[plane].lines.push(Line { id, name, timestamp_ns: 0, extent: from..end });
            from = end;
        }
        planes.retain(|plane| !plane.name.is_empty() && !plane.lines.is_empty());
        Ok((out.into_inner().map_err(io::IntoInnerError::into_error)?, planes))
    }
}

impl StoredPlane {
    fn describe(&mut self, map: u64, id: u32, fields: &[u8]) {
        put_bytes(&mut self.metadata, map, &[number(1, id.into()), delimited(2, fields)].concat());
    }
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}

fn put_number(out: &mut Vec<u8>, field: u64, value: u64) {
    put_varint(out, field << 3);
    put_varint(out, value);
}

fn put_bytes(out: &mut Vec<u8>, field: u64, bytes: &[u8]) {
    put_varint(out, field << 3 | 2);
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

fn explain(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    let text = format!(
        "sorting its events in {} failed: {cause}; set TMPDIR to a folder with room",
        folder.display()
    );
    io::Error::other(text).into()
}
