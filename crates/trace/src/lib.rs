//! Reads traces, in memory that does not grow with their number of events.
//!
//! [`open`] gives a file of any readable format as planes, lines and events, which is XSpace's data model.
//! The summary, the report's timeline and the Perfetto export read nothing else. So another format needs only
//! a module that converts it to an XSpace, as XProf does too, and an arm in `converter`.

mod error;
pub mod events;
mod limits;
pub mod names;
pub mod stacks;
pub mod summary;
pub mod wire;
pub mod xspace;

use std::io::{Read, Seek};

pub use error::Error;
use events::{Contents, ReadSeek, Trace};
use sliceprof_core::artifact::Format;
pub use summary::Summary;

type Converter = for<'a> fn(Box<dyn ReadSeek + 'a>) -> Result<Box<dyn ReadSeek + 'a>, Error>;

/// What makes an XSpace of a file of this format.
fn converter(format: Format) -> Option<Converter> {
    match format {
        Format::XSpace => Some(|file| Ok(file)),
        Format::NsysReport | Format::Stacks | Format::Other => None,
    }
}

pub fn can_read(format: Format) -> bool {
    converter(format).is_some()
}

pub fn open<'a>(format: Format, file: impl Read + Seek + 'a) -> Result<(Trace<'a>, Contents), Error> {
    let convert = converter(format).ok_or(Error::Unsupported(format))?;
    Trace::open(convert(Box::new(file))?)
}

/// `step_name` chooses a loop by its step marker or main program; by default it is the one that takes most time.
pub fn summarize(format: Format, file: impl Read + Seek, step_name: Option<&str>) -> Result<Summary, Error> {
    let (mut trace, contents) = open(format, file)?;
    Ok(summary::build(&mut trace, &contents, step_name)?.0)
}
