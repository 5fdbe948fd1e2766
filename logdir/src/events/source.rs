//! A window onto a file that slides as protobuf fields are read, and jumps over those that are not.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use super::Error;
use crate::wire::{self, Header, MAX_HEADER, Malformed};

const READ_AHEAD: usize = 128 << 10;

/// Of a longer event or name only the fields within this limit are read. Only blobs get so long.
pub(super) const MAX_RECORD: usize = 1 << 20;

pub(super) trait File: Read + Seek {}
impl<T: Read + Seek> File for T {}

pub(super) struct Field {
    pub number: u64,
    header: Header,
    end: u64,
}

impl Field {
    #[inline]
    pub fn integer(&self) -> Option<i64> {
        match self.header {
            Header::Varint(value) => Some(value.cast_signed()),
            _ => None,
        }
    }

    /// Where the payload of a message or a string lies in the file.
    #[inline]
    pub fn extent(&self) -> Option<Range<u64>> {
        match self.header {
            Header::Length(length) => Some(self.end - length..self.end),
            _ => None,
        }
    }
}

pub(super) struct Source<'a> {
    file: Box<dyn File + 'a>,
    size: u64,
    position: u64,
    window: Vec<u8>,
    /// The offset of `window` in the file, whose own cursor is always at the window's end.
    window_start: u64,
}

impl<'a> Source<'a> {
    pub fn new(mut file: Box<dyn File + 'a>) -> Result<Self, Error> {
        let size = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, size, position: 0, window: Vec::new(), window_start: size })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn seek(&mut self, position: u64) {
        self.position = position;
    }

    /// Steps over the next field of the message that stops at `end`.
    #[inline]
    pub fn field(&mut self, end: u64) -> Result<Option<Field>, Error> {
        let at = self.position;
        if at >= end {
            return Ok(None);
        }
        let length = (end - at).min(MAX_HEADER as u64) as usize;
        let mut bytes = self.bytes(at, length)?;
        let (number, header) = wire::header(&mut bytes).map_err(|malformed| malformed.at(at))?;
        let mut next = at + (length - bytes.len()) as u64;
        if let Header::Length(length) = header {
            if length > end - next {
                return Err(Malformed::OVERRUN.at(at));
            }
            next += length;
        }
        self.position = next;
        Ok(Some(Field { number, header, end: next }))
    }

    #[inline]
    pub fn message(&mut self, extent: Range<u64>) -> Result<&[u8], Error> {
        match usize::try_from(extent.end - extent.start) {
            Ok(length @ ..=MAX_RECORD) => self.bytes(extent.start, length),
            _ => self.bytes(extent.start, MAX_RECORD).map(wire::whole_fields),
        }
    }

    pub fn text(&mut self, extent: Range<u64>) -> Result<String, Error> {
        let length = (extent.end - extent.start).min(4096) as usize;
        Ok(String::from_utf8_lossy(self.bytes(extent.start, length)?).into_owned())
    }

    #[inline]
    pub fn bytes(&mut self, at: u64, length: usize) -> Result<&[u8], Error> {
        if at < self.window_start || at + length as u64 > self.window_start + self.window.len() as u64 {
            self.slide(at, length)?;
        }
        let from = (at - self.window_start) as usize;
        Ok(&self.window[from..from + length])
    }

    /// Moves the window to `at`. Reading on needs no seek, which in a bucket is a new request.
    #[cold]
    fn slide(&mut self, at: u64, length: usize) -> Result<(), Error> {
        let window_end = self.window_start + self.window.len() as u64;
        let kept = if (self.window_start..=window_end).contains(&at) {
            self.window.copy_within((at - self.window_start) as usize.., 0);
            (window_end - at) as usize
        } else {
            self.file.seek(SeekFrom::Start(at))?;
            0
        };
        let wanted = self.size.saturating_sub(at).min(READ_AHEAD as u64) as usize;
        self.window.resize(wanted.max(length), 0);
        self.window_start = at;
        let filled = self.file.read_exact(&mut self.window[kept..]);
        if filled.is_err() {
            // Nothing is known of the file's cursor now: make the next read seek.
            self.window.clear();
            self.window_start = u64::MAX;
        }
        Ok(filled?)
    }
}
