//! Checks an XSpace as it streams past, and edits it without decoding it.
//!
//! [`scan`] reads every byte once and notes where the lines' timestamps, the host names and the large constants
//! lie. [`Edited`] then copies the file with just those bytes replaced, so that events, and fields we have never
//! heard of, stay as the profiler wrote them.

pub mod build;
mod constants;
mod edit;
mod leaf;
mod scan;
mod splice;
#[cfg(test)]
mod tests;

pub use self::edit::{Constants, Edited, Offsets};
pub use self::scan::{TraceInfo, scan};

/// Protobuf's limit on one message.
pub const MAX_BYTES: u64 = i32::MAX as u64;
