//! Sorts any number of events in a few megabytes: in batches, which go to a temporary file and are then merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const BATCH_EVENTS: usize = 1 << 15;
const BATCH_STATS_BYTES: usize = 1 << 20;
const HEADER_BYTES: usize = 28;

/// Its order puts an event before those that it holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub line: u32,
    pub start_ns: i64,
    pub duration_ps: Reverse<i64>,
}

#[derive(Default)]
pub(super) struct Sorter {
    /// Each with its kind, and its part of `stats`.
    batch: Vec<(Place, u32, Range<u32>)>,
    stats: Vec<u8>,
    file: Option<File>,
    /// The length of each batch in the file.
    written: Vec<u64>,
}

impl Sorter {
    pub fn push(&mut self, place: Place, kind: u32, stats: &[u8]) -> io::Result<()> {
        let from = self.stats.len() as u32;
        self.stats.extend_from_slice(stats);
        self.batch.push((place, kind, from..self.stats.len() as u32));
        if self.batch.len() >= BATCH_EVENTS || self.stats.len() >= BATCH_STATS_BYTES {
            let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            let length = self.drain(BufWriter::with_capacity(64 << 10, &file))?;
            self.written.push(length);
            self.file = Some(file);
        }
        Ok(())
    }

    /// Gives every event with its kind and stats, in order. Equal ones stay as they came.
    pub fn merge(mut self, mut visit: impl FnMut(Place, u32, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut last = Vec::new();
        self.drain(&mut last)?;
        (self.batch, self.stats) = Default::default();
        let (mut batches, mut at) = (Vec::new(), 0);
        for (file, length) in self.file.iter().cycle().zip(&self.written) {
            let reader = BufReader::with_capacity(8 << 10, FileAt(file, at));
            batches.push(Batch::new(Box::new(reader), *length));
            at += length;
        }
        batches.push(Batch::new(Box::new(&last[..]), last.len() as u64));

        let mut heads = BinaryHeap::new();
        for (index, batch) in batches.iter_mut().enumerate() {
            heads.extend(batch.advance()?.map(|place| Reverse((place, index))));
        }
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((place, index)) = *head;
            let batch = &mut batches[index];
            visit(place, batch.kind, &batch.stats)?;
            match batch.advance()? {
                Some(next) => *head = Reverse((next, index)),
                None => _ = PeekMut::pop(head),
            }
        }
        Ok(())
    }

    /// Writes the batch in order, and gives its length.
    fn drain(&mut self, mut out: impl Write) -> io::Result<u64> {
        self.batch.sort_by_key(|(place, ..)| *place);
        let length = self.batch.len() * HEADER_BYTES + self.stats.len();
        for (place, kind, stats) in self.batch.drain(..) {
            out.write_all(&place.line.to_le_bytes())?;
            out.write_all(&place.start_ns.to_le_bytes())?;
            out.write_all(&place.duration_ps.0.to_le_bytes())?;
            out.write_all(&kind.to_le_bytes())?;
            out.write_all(&(stats.end - stats.start).to_le_bytes())?;
            out.write_all(&self.stats[stats.start as usize..stats.end as usize])?;
        }
        self.stats.clear();
        out.flush().map(|()| length as u64)
    }
}

/// A sorted batch, and its event that was read last.
struct Batch<'a> {
    reader: Box<dyn Read + 'a>,
    unread: u64,
    kind: u32,
    stats: Vec<u8>,
}

impl<'a> Batch<'a> {
    fn new(reader: Box<dyn Read + 'a>, unread: u64) -> Self {
        Self { reader, unread, kind: 0, stats: Vec::new() }
    }

    fn advance(&mut self) -> io::Result<Option<Place>> {
        fn field<const N: usize>(header: &[u8; HEADER_BYTES], at: usize) -> [u8; N] {
            header[at..].first_chunk().copied().unwrap_or([0; N])
        }
        if self.unread == 0 {
            return Ok(None);
        }
        let mut header = [0; HEADER_BYTES];
        self.reader.read_exact(&mut header)?;
        self.kind = u32::from_le_bytes(field(&header, 20));
        self.stats.resize(u32::from_le_bytes(field(&header, 24)) as usize, 0);
        self.reader.read_exact(&mut self.stats)?;
        self.unread -= (HEADER_BYTES + self.stats.len()) as u64;
        Ok(Some(Place {
            line: u32::from_le_bytes(field(&header, 0)),
            start_ns: i64::from_le_bytes(field(&header, 4)),
            duration_ps: Reverse(i64::from_le_bytes(field(&header, 12))),
        }))
    }
}

/// One of several cursors in a file.
struct FileAt<'a>(&'a File, u64);

impl Read for FileAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}
