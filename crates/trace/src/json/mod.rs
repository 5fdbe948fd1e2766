//! Reads traces in Chrome's JSON: Kineto's, which PyTorch writes, and the copy of an XSpace that JAX writes.
//!
//! The file is read once, from its start to its end. Its events decide whose it is: Kineto's have a category.

mod args;
mod event;
pub(crate) mod kineto;
mod stream;
#[cfg(test)]
mod tests;
mod tokens;
mod xla;

use std::io::Read;

use sliceprof_core::HostInstant;
use sliceprof_core::artifact::Format;

pub use self::args::Args;
use self::event::Event;
use self::kineto::Kineto;
use self::xla::Xla;
use crate::Error;
use crate::events::{Contents, Trace};
use crate::summary::planes::accelerator;
use crate::xspace::TraceInfo;

pub fn can_read(format: Format) -> bool {
    matches!(format, Format::Kineto | Format::TraceJson)
}

/// Whether a file that begins so is a trace. Kineto's events may come only after long lists of devices and ranks.
pub fn is_trace(beginning: &[u8]) -> bool {
    let text = String::from_utf8_lossy(beginning);
    let keys = ["\"traceEvents\"", "\"deviceProperties\"", "\"distributedInfo\"", "\"ph\""];
    text.trim_start_matches('\u{feff}').trim_start().starts_with(['{', '['])
        && keys.iter().any(|key| text.contains(key))
}

/// Times count from the trace's first event. In a Kineto trace, [`crate::events::Times::start_ns`] says when that was.
pub fn open(mut file: impl Read, args: Args) -> Result<(Trace<'static>, Contents), Error> {
    let mut readers = Readers { kineto: Kineto::new(args)?, xla: Xla::new(args) };
    let damaged = stream::walk(&mut file, &mut readers)?;
    let Readers { kineto, xla } = readers;
    let (trace, mut contents) = if xla.has_planes() { xla.finish()? } else { kineto.finish()? };
    if contents.planes.is_empty() {
        return Err(Error::NoEvents);
    }
    if damaged > 0 {
        contents.warnings.insert(0, format!("events that are not valid JSON were left out: {damaged}"));
    }
    Ok((trace, contents))
}

/// Reads a Kineto trace through, which proves it whole, as [`crate::xspace::scan`] does an XSpace.
pub fn scan(file: impl Read) -> Result<TraceInfo, Error> {
    let (_, contents) = open(file, Args::Needed)?;
    Ok(TraceInfo {
        events: contents.torch.map_or(0, |process| process.events),
        start: contents.times.start_ns.map(HostInstant),
        stop: contents.times.stop_ns.map(HostInstant),
        hostname: contents.hostnames.into_iter().next(),
        device_planes: contents.planes.iter().filter_map(accelerator).count() as u32,
        notes: contents.warnings,
        ..TraceInfo::default()
    })
}

struct Readers {
    kineto: Kineto,
    xla: Xla,
}

impl stream::Visitor for Readers {
    fn event(&mut self, event: &Event) -> Result<(), Error> {
        match &*event.ph {
            "M" => {
                self.kineto.metadata(event);
                self.xla.metadata(event)
            }
            "X" if event.cat.is_empty() => self.xla.span(event),
            "X" => self.kineto.span(event),
            "i" | "I" => {
                self.kineto.instant(event);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn field(&mut self, name: &str, value: &str) {
        self.kineto.field(name, value);
    }
}
