//! Reads traces, in memory that does not grow with their number of events.
//!
//! [`open`] gives a file of any readable format as planes, lines and events, in its profiler's own words. The
//! Perfetto export copies those. [`summary`] has a reader for each vocabulary, XLA's and PyTorch's, and the
//! analysis and the report's timeline read only the steps and spans that these give.

mod error;
pub mod events;
pub mod flight;
pub mod json;
mod limits;
pub mod names;
pub mod stacks;
pub mod summary;
pub mod wire;
pub mod xspace;

use std::io::{Read, Seek};

pub use error::Error;
use events::{Contents, Trace};
use sliceprof_core::artifact::Format;
pub use summary::Summary;

pub fn can_read(format: Format) -> bool {
    format == Format::XSpace || json::can_read(format)
}

pub fn open<'a>(format: Format, file: impl Read + Seek + 'a) -> Result<(Trace<'a>, Contents), Error> {
    match format {
        Format::XSpace => Trace::open(Box::new(file)),
        _ if json::can_read(format) => json::open(file, json::Args::Needed),
        _ => Err(Error::Unsupported(format)),
    }
}

/// `step_name` chooses a loop by its step marker or main program; by default it is the one that takes most time.
pub fn summarize(format: Format, file: impl Read + Seek, step_name: Option<&str>) -> Result<Summary, Error> {
    let (mut trace, contents) = open(format, file)?;
    Ok(summary::build(&mut trace, &contents, step_name)?.0)
}
