//! Walks the outer two levels of a JSON trace through a window.
//!
//! Profilers write this JSON by hand, and slip. So commas count as white space, bad UTF-8 is replaced, and an
//! event that does not parse is passed over and counted.

use std::io::Read;

use super::event::Event;
use super::tokens::{Failure, value_end};
use crate::error::{Error, Malformed};

const READ_BYTES: usize = 256 << 10;
const MAX_VALUE_BYTES: usize = 16 << 20;

pub(super) trait Visitor {
    fn event(&mut self, event: &Event) -> Result<(), Error>;
    /// A field of the trace other than its events.
    fn field(&mut self, name: &str, value: &str);
}

/// Gives the number of damaged events.
pub(super) fn walk(source: &mut dyn Read, visitor: &mut impl Visitor) -> Result<u64, Error> {
    let mut window =
        Window { source, text: String::new(), at: 0, passed: 0, bytes: Vec::new(), ended: false };
    window.refill()?;
    window.at = window.text.len() - window.text.trim_start_matches('\u{feff}').len();
    match window.next_byte()? {
        b'[' => return window.events(visitor),
        b'{' => window.at += 1,
        _ => return Err(window.corrupt(Malformed::NotJson)),
    }
    let mut damaged = 0;
    while window.next_byte()? != b'}' {
        let name = window.value()?;
        match (name.trim_matches('"'), window.next_byte()?) {
            ("traceEvents", b'[') => damaged += window.events(visitor)?,
            (name, _) => visitor.field(name, &window.value()?),
        }
    }
    Ok(damaged)
}

struct Window<'a> {
    source: &'a mut dyn Read,
    text: String,
    at: usize,
    /// The length of the text that has been let go.
    passed: u64,
    /// Read, and not yet text: the start of a character.
    bytes: Vec<u8>,
    ended: bool,
}

impl Window<'_> {
    /// From the opening bracket to past the closing one.
    fn events(&mut self, visitor: &mut impl Visitor) -> Result<u64, Error> {
        self.at += 1;
        let mut damaged = 0;
        while self.next_byte()? != b']' {
            match Event::parse(&self.text[self.at..]) {
                Ok((event, length)) => {
                    visitor.event(&event)?;
                    self.at += length;
                }
                Err(Failure::Unended) => self.refill()?,
                Err(Failure::Damaged(length)) => {
                    damaged += 1;
                    self.at += length;
                    self.skip_to_next_event()?;
                }
            }
        }
        self.at += 1;
        Ok(damaged)
    }

    fn value(&mut self) -> Result<String, Error> {
        loop {
            match value_end(self.text.as_bytes(), self.at) {
                Ok(end) if end > self.at => {
                    return Ok(self.text[std::mem::replace(&mut self.at, end)..end].into());
                }
                Err(Failure::Unended) => self.refill()?,
                _ => return Err(self.corrupt(Malformed::NotJson)),
            }
        }
    }

    /// Stops at the first brace that opens just after one has closed.
    fn skip_to_next_event(&mut self) -> Result<(), Error> {
        let mut has_closed = false;
        loop {
            for &byte in self.text.as_bytes().get(self.at..).unwrap_or_default() {
                if byte == b'{' && has_closed {
                    return Ok(());
                }
                has_closed = byte == b'}' || has_closed && is_separator(byte);
                self.at += 1;
            }
            self.refill()?;
        }
    }

    /// The next byte that matters, which stays unread.
    fn next_byte(&mut self) -> Result<u8, Error> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(byte) if is_separator(*byte) => self.at += 1,
                Some(byte) => return Ok(*byte),
                None => self.refill()?,
            }
        }
    }

    /// It is an error if the file has already ended.
    fn refill(&mut self) -> Result<(), Error> {
        if self.ended {
            self.at = self.text.len();
            return Err(self.corrupt(Malformed::UnendedJson));
        }
        self.passed += self.at as u64;
        self.text.drain(..std::mem::take(&mut self.at));
        if self.text.len() >= MAX_VALUE_BYTES {
            return Err(Error::TooLarge("16 MiB in one event or field"));
        }
        let wanted = READ_BYTES.max(self.text.len());
        self.bytes.reserve(wanted);
        self.ended = (&mut self.source).take(wanted as u64).read_to_end(&mut self.bytes)? < wanted;
        let last_character = self.bytes.iter().rev().take(3).position(|byte| *byte >= 0xc0);
        let whole = self.bytes.len() - last_character.filter(|_| !self.ended).map_or(0, |back| back + 1);
        match str::from_utf8(&self.bytes[..whole]) {
            Ok(text) => self.text.push_str(text),
            Err(_) => self.text.push_str(&String::from_utf8_lossy(&self.bytes[..whole])),
        }
        self.bytes.drain(..whole);
        Ok(())
    }

    fn corrupt(&self, cause: Malformed) -> Error {
        cause.at(self.passed + self.at as u64)
    }
}

fn is_separator(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | b'\t' | b',' | b':')
}
