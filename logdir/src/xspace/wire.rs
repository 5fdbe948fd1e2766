//! Protobuf's wire format, read from a stream and written.

use std::io::{self, BufRead};

pub fn malformed(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Varint(u64),
    /// Eight or four bytes that nobody here needs.
    Fixed,
    /// The length of the body, which comes next.
    Delimited(u64),
}

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// A field that holds a number.
pub fn number(field: u64, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    put_varint(&mut out, field << 3);
    put_varint(&mut out, value);
    out
}

/// What comes before the `length` bytes of a string or message field.
pub fn header(field: u64, length: u64) -> Vec<u8> {
    let mut out = Vec::new();
    put_varint(&mut out, field << 3 | 2);
    put_varint(&mut out, length);
    out
}

pub fn delimited(field: u64, body: &[u8]) -> Vec<u8> {
    [&header(field, body.len() as u64), body].concat()
}

/// Reads fields from a stream and counts the bytes.
pub struct Stream<R> {
    source: R,
    position: u64,
}

impl<R: BufRead> Stream<R> {
    pub fn new(source: R) -> Self {
        Self { source, position: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next field of a message that ends at `end`.
    pub fn field(&mut self, end: u64) -> io::Result<Option<(u64, Value)>> {
        if self.position >= end {
            return Ok(None);
        }
        let tag = Some(self.varint()?)
            .filter(|tag| (8..=u32::MAX.into()).contains(tag))
            .ok_or_else(|| self.malformed("a field with no valid number"))?;
        let (value, body) = match tag & 7 {
            0 => (Value::Varint(self.varint()?), 0),
            2 => self.varint().map(|length| (Value::Delimited(length), length))?,
            1 => self.skip(8).map(|()| (Value::Fixed, 0))?,
            5 => self.skip(4).map(|()| (Value::Fixed, 0))?,
            _ => return Err(self.malformed("a field of an unknown type")),
        };
        if self.position.saturating_add(body) > end {
            return Err(self.malformed("a field longer than its message"));
        }
        Ok(Some((tag >> 3, value)))
    }

    pub fn skip(&mut self, length: u64) -> io::Result<()> {
        self.pass(length, |_| ())
    }

    /// Hands the next `length` bytes to `sink`, piece by piece.
    pub fn pass(&mut self, mut length: u64, mut sink: impl FnMut(&[u8])) -> io::Result<()> {
        while length > 0 {
            let held = self.peek(length)?;
            let count = held.len();
            sink(held);
            self.consume(count);
            length -= count as u64;
        }
        Ok(())
    }

    /// From one to `most` of the next bytes.
    pub(crate) fn peek(&mut self, most: u64) -> io::Result<&[u8]> {
        match self.source.fill_buf()? {
            [] => Err(malformed(format!("it is cut short at byte {}", self.position))),
            held => Ok(&held[..held.len().min(most.try_into().unwrap_or(usize::MAX))]),
        }
    }

    pub(crate) fn consume(&mut self, count: usize) {
        self.source.consume(count);
        self.position += count as u64;
    }

    /// Lends out the source for a body of `length` bytes, all of which the borrower must read.
    pub fn body(&mut self, length: u64) -> io::Take<&mut R> {
        self.position += length;
        io::Read::take(&mut self.source, length)
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for place in 0..10 {
            let byte = self.peek(1)?[0];
            self.consume(1);
            value |= u64::from(byte & 0x7f) << (7 * place);
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.malformed("a number of over ten bytes"))
    }

    pub(crate) fn malformed(&self, what: &str) -> io::Error {
        malformed(format!("it has {what} near byte {}", self.position))
    }
}
