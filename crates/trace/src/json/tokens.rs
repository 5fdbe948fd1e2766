//! Finds where JSON values end, without decoding them.
//!
//! Nine tenths of a trace is never used, and a parser would check all of it. This follows only quotes and brackets,
//! which also gets past the `nan`, the missing values and the stray commas that profilers leave in `args`.

use std::borrow::Cow;

#[derive(Debug, Clone, Copy)]
pub(super) enum Failure {
    /// The text ends first.
    Unended,
    /// At this offset.
    Damaged(usize),
}

/// The names and the undecoded values of an object.
pub(super) struct Members<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Members<'a> {
    pub fn of(text: &'a str) -> Result<Self, Failure> {
        if text.as_bytes().first() == Some(&b'{') {
            Ok(Self { text, at: 1 })
        } else {
            Err(Failure::Damaged(0))
        }
    }

    /// `None` at the closing brace.
    pub fn read(&mut self) -> Result<Option<(&'a str, &'a str)>, Failure> {
        let bytes = self.text.as_bytes();
        let (mut name_at, mut byte) = after_space(bytes, self.at)?;
        while byte == b',' {
            (name_at, byte) = after_space(bytes, name_at + 1)?;
        }
        if byte != b'"' {
            self.at = name_at + 1;
            return if byte == b'}' { Ok(None) } else { Err(Failure::Damaged(name_at)) };
        }
        let name_end = string_end(bytes, name_at)?;
        let (colon_at, b':') = after_space(bytes, name_end)? else { return Err(Failure::Damaged(name_end)) };
        let (value_at, _) = after_space(bytes, colon_at + 1)?;
        self.at = value_end(bytes, value_at)?;
        Ok(Some((&self.text[name_at + 1..name_end - 1], &self.text[value_at..self.at])))
    }

    /// How much of the text has been read.
    pub fn length(&self) -> usize {
        self.at
    }
}

impl<'a> Iterator for Members<'a> {
    type Item = (&'a str, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        self.read().ok()?
    }
}

/// A string's content, and any other value as it is written.
pub(super) fn text(value: &str) -> Cow<'_, str> {
    match value.as_bytes() {
        [b'"', content @ .., b'"'] if !content.contains(&b'\\') => value[1..value.len() - 1].into(),
        // A path of Windows' may have escapes that JSON lacks.
        [b'"', .., b'"'] => serde_json::from_str(value).map_or(value[1..value.len() - 1].into(), Cow::Owned),
        _ => value.into(),
    }
}

pub(super) fn value_end(bytes: &[u8], mut at: usize) -> Result<usize, Failure> {
    let mut depth = 0_usize;
    while at < bytes.len() {
        match bytes[at] {
            b'"' => {
                at = string_end(bytes, at)?;
                // A quote that was not escaped would else turn the rest of the file inside out.
                if !matches!(after_space(bytes, at)?.1, b',' | b':' | b']' | b'}') {
                    return Err(Failure::Damaged(at));
                } else if depth == 0 {
                    return Ok(at);
                }
                continue;
            }
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Ok(at + 1),
            b'}' | b']' if depth > 1 => depth -= 1,
            b'}' | b']' | b',' | ..=b' ' if depth == 0 => return Ok(at),
            _ => {}
        }
        at += 1;
    }
    Err(Failure::Unended)
}

/// From its opening quote to past its closing one.
#[inline(always)]
fn string_end(bytes: &[u8], mut at: usize) -> Result<usize, Failure> {
    at += 1;
    while at < bytes.len() {
        match bytes[at] {
            b'"' => return Ok(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    Err(Failure::Unended)
}

#[inline(always)]
fn after_space(bytes: &[u8], mut at: usize) -> Result<(usize, u8), Failure> {
    while at < bytes.len() {
        if bytes[at] > b' ' {
            return Ok((at, bytes[at]));
        }
        at += 1;
    }
    Err(Failure::Unended)
}
