//! Why a trace cannot be read.

use std::io;

use sliceprof_core::artifact::Format;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the trace cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("the trace is corrupt or cut short: {cause} near byte {offset}; copy or capture it again")]
    Corrupt { offset: u64, cause: Malformed },
    #[error("the trace has over {0}, which is more than sliceprof reads; capture a shorter window")]
    TooLarge(&'static str),
    #[error("it is JSON, but holds no event of PyTorch's profiler or of XLA's; copy or capture it again")]
    NoEvents,
    #[error("sliceprof does not read files of format {0}; open it with its profiler's own tools")]
    Unsupported(Format),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a number that does not end")]
    UnendedNumber,
    #[error("a field longer than what holds it")]
    Overrun,
    #[error("a field with no valid number")]
    FieldNumber,
    #[error("a field of no known type")]
    WireType,
    #[error("a list that is too long")]
    LongList,
    #[error("a damaged event, name or stat")]
    Record,
    #[error("a line with two different timestamps")]
    TwoTimestamps,
    #[error("over 200,000 planes, lines and large constants")]
    TooManyParts,
    #[error("no planes")]
    NoPlanes,
    #[error("JSON that does not end")]
    UnendedJson,
    #[error("text that is not JSON")]
    NotJson,
}

impl Malformed {
    pub(crate) fn at(self, offset: u64) -> Error {
        Error::Corrupt { offset, cause: self }
    }
}
