//! One replacement of bytes in a file.

use std::ops::Range;

use crate::wire;

pub(super) type Span = Range<u64>;

#[derive(Clone, Debug)]
pub(super) struct Splice {
    pub old: Span,
    pub new: Vec<u8>,
}

impl Splice {
    pub fn removal(old: Span) -> Self {
        Self { old, new: Vec::new() }
    }

    fn growth(&self) -> i64 {
        self.new.len() as i64 - (self.old.end - self.old.start) as i64
    }

    /// The header of a message whose body changes by `inner`.
    pub fn around(field: u64, header: &Span, length: u64, inner: &[Self]) -> Self {
        let length = length.saturating_add_signed(inner.iter().map(Self::growth).sum());
        Self { old: header.clone(), new: wire::header(field, length) }
    }
}
