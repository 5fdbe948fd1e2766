//! The only edits we make: every line's shift to the common origin, the host name, and the blanking of large constants.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::constants::Blanks;
use super::splice::{Span, Splice};
use crate::wire;

/// Where the bytes that an edit touches lie in one file.
#[derive(Clone, Debug, Default)]
pub struct Offsets {
    pub(super) length: u64,
    pub(super) planes: Vec<Plane>,
    pub(super) hostnames: Vec<Span>,
}

#[derive(Clone, Debug)]
pub(super) struct Plane {
    /// Its tag and length.
    pub header: Span,
    pub length: u64,
    pub lines: Vec<Line>,
    pub blanks: Blanks,
}

#[derive(Clone, Debug)]
pub(super) struct Line {
    pub header: Span,
    pub length: u64,
    /// Empty where the line has none, which means zero.
    pub timestamp_field: Span,
    pub timestamp: i64,
}

/// What becomes of the constants over 1 KiB in a trace's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Constants {
    Blank,
    Keep,
}

impl Offsets {
    /// How many [`Constants::Blank`] would blank.
    pub fn large_constants(&self) -> u32 {
        self.planes.iter().map(|plane| plane.blanks.count as u32).sum()
    }

    /// Reads `source`, the file that these offsets were scanned from, with the edits made.
    pub fn edit<R: Read>(&self, source: R, shift_ns: i64, hostname: &str, constants: Constants) -> Edited<R> {
        let mut splices = Vec::new();
        for plane in &self.planes {
            let mut inner =
                if constants == Constants::Blank { plane.blanks.splices.clone() } else { Vec::new() };
            for line in plane.lines.iter().filter(|_| shift_ns != 0) {
                let new = wire::number(3, line.timestamp.saturating_add(shift_ns) as u64);
                let timestamp = [Splice { old: line.timestamp_field.clone(), new }];
                inner.push(Splice::around(3, &line.header, line.length, &timestamp));
                inner.extend(timestamp);
            }
            if !inner.is_empty() {
                splices.push(Splice::around(1, &plane.header, plane.length, &inner));
                splices.extend(inner);
            }
        }
        splices.extend(self.hostnames.iter().cloned().map(Splice::removal));
        splices.push(Splice { old: self.length..self.length, new: wire::delimited(4, hostname.as_bytes()) });
        splices.sort_by_key(|splice| splice.old.start);
        Edited { source, position: 0, splices: splices.into(), inserting: VecDeque::new() }
    }
}

pub struct Edited<R> {
    source: R,
    position: u64,
    /// The last one is at the end of the file.
    splices: VecDeque<Splice>,
    inserting: VecDeque<u8>,
}

impl<R: Read> Read for Edited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.inserting.is_empty() && !buffer.is_empty() {
            let Some(splice) = self.splices.pop_front_if(|next| next.old.start == self.position) else {
                let Some(next) = self.splices.front() else { return Ok(0) };
                let count = (&mut self.source).take(next.old.start - self.position).read(buffer)?;
                self.position += count as u64;
                return if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) };
            };
            io::copy(&mut (&mut self.source).take(splice.old.end - splice.old.start), &mut io::sink())?;
            self.position = splice.old.end;
            self.inserting = splice.new.into();
        }
        self.inserting.read(buffer)
    }
}
