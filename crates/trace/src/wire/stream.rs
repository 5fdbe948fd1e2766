//! Fields of a message that passes once, such as a reply.

use std::io::{self, BufRead};

use super::decode::{self, Header, MAX_HEADER};
use crate::error::Malformed;

pub fn malformed(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Reads fields from a stream and counts the bytes.
pub struct Stream<R> {
    source: R,
    position: u64,
}

impl<R: BufRead> Stream<R> {
    pub fn new(source: R) -> Self {
        Self::at(source, 0)
    }

    /// For a `source` that is the part of a message from `position` on.
    pub(crate) fn at(source: R, position: u64) -> Self {
        Self { source, position }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next field of a message that ends at `end`.
    pub fn field(&mut self, end: u64) -> io::Result<Option<(u64, Header)>> {
        if self.position >= end {
            return Ok(None);
        }
        self.header(end)?.map(Some).map_err(|cause| self.malformed(cause))
    }

    /// As [`Self::field`], with bytes that do not parse told apart from a source that fails. It never reads past `end`.
    pub(crate) fn header(&mut self, end: u64) -> io::Result<Result<(u64, Header), Malformed>> {
        // A header may straddle the end of the source's buffer, so it is taken byte by byte.
        let mut bytes = [0; MAX_HEADER];
        for length in 1..=MAX_HEADER {
            bytes[length - 1] = self.peek(1)?[0];
            self.consume(1);
            match decode::header(&mut &bytes[..length]) {
                Err(Malformed::UnendedNumber | Malformed::Overrun) if self.position < end => {}
                Ok((_, Header::Delimited(body))) if self.position.saturating_add(body) > end => {
                    return Ok(Err(Malformed::Overrun));
                }
                field => return Ok(field),
            }
        }
        Ok(Err(Malformed::UnendedNumber))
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

    pub(crate) fn malformed(&self, what: Malformed) -> io::Error {
        malformed(format!("it has {what} near byte {}", self.position))
    }
}
