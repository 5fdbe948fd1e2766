//! A session's trace files, read or not.

use sliceprof_core::artifact::Format;
use sliceprof_trace::events::{Contents, Trace};
use sliceprof_trace::flight::{self, Dump};
use sliceprof_trace::json::{self, Args};
use sliceprof_trace::stacks::Stacks;

use super::path::StorePath;
use super::reader;

#[derive(Clone, Debug)]
pub struct TraceFile {
    /// The file's name without its suffix.
    pub host: String,
    pub format: Format,
    pub bytes: u64,
    pub(super) path: StorePath,
}

impl TraceFile {
    /// This and the trace's methods block. Call them on a blocking thread of a tokio runtime.
    pub fn open(&self) -> Result<(Trace<'static>, Contents), sliceprof_trace::Error> {
        self.open_with(Args::Needed)
    }

    pub fn open_with(&self, args: Args) -> Result<(Trace<'static>, Contents), sliceprof_trace::Error> {
        match json::can_read(self.format) {
            true => json::open(reader::stream(&self.path, self.bytes)?, args),
            false => sliceprof_trace::open(self.format, reader::open(&self.path, self.bytes)?),
        }
    }

    /// Blocks, as [`TraceFile::open`] does.
    pub fn read_dump(&self) -> Result<Dump, flight::Error> {
        Dump::read(reader::stream(&self.path, self.bytes)?)
    }

    /// Blocks, as [`TraceFile::open`] does.
    pub fn read_stacks(&self) -> std::io::Result<Stacks> {
        Stacks::read(reader::open(&self.path, self.bytes)?)
    }

    pub fn file(&self) -> String {
        self.path.name()
    }
}

/// A host whose file is there, but is not one that can be opened as a trace.
#[derive(Clone, Debug)]
pub struct Unread {
    pub host: String,
    pub file: String,
    pub cause: String,
}

/// Lists the first three, and counts the rest.
pub(super) fn first_few(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(3).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
