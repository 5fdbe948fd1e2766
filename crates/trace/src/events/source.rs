//! A window onto a file that slides as protobuf fields are read, and jumps over those that are not.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use crate::error::{Error, Malformed};
use crate::wire::decode::{self, Header, MAX_HEADER};

const READ_AHEAD: usize = 128 << 10;

/// Of a longer event or name only the fields within this limit are read. Only blobs get so long.
pub(super) const MAX_RECORD: usize = 1 << 20;

pub trait ReadSeek: Read + Seek {}
impl<T: Read + Seek> ReadSeek for T {}

/// Where the unread part of a message, a string or a packed list lies in the file.
pub(crate) type Extent = Range<u64>;

/// The value of a field.
#[derive(Debug, Clone)]
pub(crate) enum Field {
    Integer(i64),
    Bytes(Extent),
    Fixed,
}

pub(crate) struct Source<'a> {
    file: Box<dyn ReadSeek + 'a>,
    size: u64,
    window: Vec<u8>,
    /// The offset of `window` in the file, whose own cursor is always at the window's end.
    window_start: u64,
}

impl<'a> Source<'a> {
    pub fn new(mut file: Box<dyn ReadSeek + 'a>) -> Result<Self, Error> {
        let size = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, size, window: Vec::new(), window_start: size })
    }

    pub fn whole(&self) -> Extent {
        0..self.size
    }

    /// Takes the next field off the front of `message`, and gives its number and value.
    #[inline]
    pub fn next_field(&mut self, message: &mut Extent) -> Result<Option<(u64, Field)>, Error> {
        let Range { start: at, end } = *message;
        if at >= end {
            return Ok(None);
        }
        let length = (end - at).min(MAX_HEADER as u64) as usize;
        let mut bytes = self.bytes(at, length)?;
        let (number, header) = decode::header(&mut bytes).map_err(|malformed| malformed.at(at))?;
        let body = at + (length - bytes.len()) as u64;
        let (field, next) = match header {
            Header::Varint(value) => (Field::Integer(value.cast_signed()), body),
            Header::Fixed(_) => (Field::Fixed, body),
            Header::Delimited(length) if length > end - body => return Err(Malformed::Overrun.at(at)),
            Header::Delimited(length) => (Field::Bytes(body..body + length), body + length),
        };
        message.start = next;
        Ok(Some((number, field)))
    }

    /// Advances `message` to the next nested message or string with this field number.
    pub fn next_nested(&mut self, message: &mut Extent, number: u64) -> Result<Option<Extent>, Error> {
        while let Some(field) = self.next_field(message)? {
            if let (found, Field::Bytes(nested)) = field
                && found == number
            {
                return Ok(Some(nested));
            }
        }
        Ok(None)
    }

    /// Adds a repeated field's numbers, packed or not, to `list`. It is an error to exceed `limit`.
    pub fn integers(&mut self, field: Field, list: &mut Vec<i64>, limit: usize) -> Result<(), Error> {
        match field {
            Field::Integer(value) => list.push(value),
            Field::Bytes(Range { mut start, end }) => {
                while start < end && list.len() <= limit {
                    let length = (end - start).min(decode::MAX_VARINT) as usize;
                    let mut bytes = self.bytes(start, length)?;
                    list.push(decode::varint(&mut bytes).map_err(|error| error.at(start))?.cast_signed());
                    start += (length - bytes.len()) as u64;
                }
            }
            Field::Fixed => {}
        }
        if list.len() > limit { Err(Malformed::LongList.at(self.window_start)) } else { Ok(()) }
    }

    /// As much of the start of `extent` as needs no reading.
    #[inline(always)]
    pub fn buffered(&self, extent: &Extent) -> &[u8] {
        let offset = |at: u64| usize::try_from(at.wrapping_sub(self.window_start)).unwrap_or(usize::MAX);
        self.window.get(offset(extent.start)..offset(extent.end).min(self.window.len())).unwrap_or_default()
    }

    #[inline(always)]
    pub fn message(&mut self, extent: Extent) -> Result<&[u8], Error> {
        match usize::try_from(extent.end - extent.start) {
            Ok(length @ ..=MAX_RECORD) => self.bytes(extent.start, length),
            _ => self.bytes(extent.start, MAX_RECORD).map(decode::whole_fields),
        }
    }

    /// A string, cut to its first 4 KiB.
    pub fn text(&mut self, extent: Extent) -> Result<String, Error> {
        let length = (extent.end - extent.start).min(4096) as usize;
        Ok(String::from_utf8_lossy(self.bytes(extent.start, length)?).into_owned())
    }

    #[inline(always)]
    fn bytes(&mut self, at: u64, length: usize) -> Result<&[u8], Error> {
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
