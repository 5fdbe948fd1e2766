//! Reads the events of an XSpace file, in memory that does not grow with their number.
//!
//! A plane stores its names after its events, so a reader first maps the file ([`Trace::layout`]),
//! then fetches the names it wants and walks the lines it wants. The rest is never decoded.

mod blob;
mod ids;
mod layout;
mod records;
mod source;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Seek};

pub use blob::{Blob, Part};
pub use ids::IdMap;
pub use layout::{Layout, Line, Plane};
pub use records::{Event, EventMetadata, Stat, Stats, Value};
use source::Source;

use crate::wire::Malformed;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the trace cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("the trace is corrupt or cut short: {cause} near byte {offset}; copy or capture it again")]
    Corrupt { offset: u64, cause: &'static str },
}

/// An open XSpace file.
pub struct Trace<'a> {
    source: Source<'a>,
}

impl<'a> Trace<'a> {
    pub fn open(file: impl Read + Seek + 'a) -> Result<Self, Error> {
        Ok(Self { source: Source::new(Box::new(file))? })
    }

    /// Finds the planes and their lines.
    pub fn layout(&mut self) -> Result<Layout, Error> {
        layout::read(&mut self.source)
    }

    /// The names of a plane's stats, which are also the strings that [`Value::Ref`] points to.
    pub fn stat_names(&mut self, plane: &Plane) -> Result<IdMap<String>, Error> {
        let mut names = IdMap::default();
        self.entries(plane, layout::STAT_METADATA, &mut |id, record| {
            names.insert(id, records::stat_name(record)?);
            Ok(())
        })?;
        Ok(names)
    }

    /// Describes each kind of event in a plane. The caller keeps only what it needs of them, since
    /// on a TPU each holds the whole text of an HLO instruction.
    pub fn event_metadata<T>(
        &mut self,
        plane: &Plane,
        mut keep: impl FnMut(&EventMetadata) -> T,
    ) -> Result<IdMap<T>, Error> {
        let mut kept = IdMap::default();
        self.entries(plane, layout::EVENT_METADATA, &mut |id, record| {
            kept.insert(id, keep(&EventMetadata::decode(record)?));
            Ok(())
        })?;
        Ok(kept)
    }

    /// The events of one line, in the order they were stored.
    pub fn events(&mut self, line: &Line) -> Events<'_, 'a> {
        self.source.seek(line.extent.start);
        Events { source: &mut self.source, end: line.extent.end, origin_ns: line.timestamp_ns, seen: 0 }
    }

    fn entries(&mut self, plane: &Plane, map: u64, visit: &mut EntryVisitor) -> Result<(), Error> {
        let source = &mut self.source;
        source.seek(plane.metadata.start);
        while let Some(field) = source.field(plane.metadata.end)? {
            if field.number == map
                && let Some(entry) = field.extent()
            {
                let (mut key, mut value) = (0, entry.end..entry.end);
                source.seek(entry.start);
                while let Some(part) = source.field(entry.end)? {
                    match (part.number, part.integer(), part.extent()) {
                        (1, Some(id), _) => key = id,
                        (2, _, Some(extent)) => value = extent,
                        _ => {}
                    }
                }
                let at = value.start;
                visit(key, source.message(value)?).map_err(|malformed| malformed.at(at))?;
                source.seek(entry.end);
            }
        }
        Ok(())
    }
}

type EntryVisitor<'a> = dyn FnMut(i64, &[u8]) -> Result<(), Malformed> + 'a;

/// A cursor over one line. Each event borrows the read buffer, so this is not an `Iterator`.
pub struct Events<'t, 'a> {
    source: &'t mut Source<'a>,
    end: u64,
    origin_ns: i64,
    seen: u64,
}

impl Events<'_, '_> {
    /// The next event, or `None` at the end of the line.
    pub fn read(&mut self) -> Result<Option<Event<'_>>, Error> {
        self.read_where(&|_| true)
    }

    /// The next event whose metadata id is wanted. The others are stepped over undecoded.
    pub fn read_where(&mut self, wanted: &dyn Fn(i64) -> bool) -> Result<Option<Event<'_>>, Error> {
        while let Some(field) = self.source.field(self.end)? {
            if field.number == layout::EVENTS
                && let Some(extent) = field.extent()
            {
                self.seen += 1;
                let at = extent.start;
                let id = records::metadata_id(self.source.message(extent.clone())?);
                if wanted(id.map_err(|malformed| malformed.at(at))?) {
                    let event = Event::decode(self.source.message(extent)?, self.origin_ns);
                    return event.map(Some).map_err(|malformed| malformed.at(at));
                }
            } else if field.number == layout::TIMESTAMP && field.integer() != Some(self.origin_ns) {
                return Err(Malformed("a line with two different timestamps").at(self.source.position()));
            }
        }
        Ok(None)
    }

    /// How many events the cursor has passed, wanted or not.
    pub fn seen(&self) -> u64 {
        self.seen
    }
}
