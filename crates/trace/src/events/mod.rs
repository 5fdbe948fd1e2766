//! The events of a trace as planes, lines and stats, read in memory that does not grow with their number.
//!
//! They are read from XSpace's encoding. A format that cannot be read out of order is first put in a [`Store`].
//! A plane stores its names after its events, so a reader first maps the file ([`Contents`]),
//! then fetches the names it wants and walks the lines it wants. The rest is never decoded.

mod contents;
mod ids;
mod records;
mod sort;
mod source;
mod store;
#[cfg(test)]
mod tests;

pub use contents::{Contents, Line, Plane, Times, TorchProcess};
pub use ids::IdMap;
pub use records::{Event, EventMetadata, Stat, Stats, Value};
pub use source::ReadSeek;
pub(crate) use source::{Extent, Field, Source};
pub(crate) use store::{EncodedStats, Store};

use crate::error::{Error, Malformed};
use crate::wire::decode::{self, Payload};

/// An open trace.
pub struct Trace<'a> {
    pub(crate) source: Source<'a>,
}

impl<'a> Trace<'a> {
    pub(crate) fn open(file: Box<dyn ReadSeek + 'a>) -> Result<(Self, Contents), Error> {
        let mut trace = Self { source: Source::new(file)? };
        let mut contents = contents::read(&mut trace.source)?;
        // Protobuf takes an empty file, and some text, for a message with no fields.
        if contents.planes.is_empty() {
            return Err(Malformed::NoPlanes.at(0));
        }
        if let Some(plane) = contents.planes.iter().find(|plane| plane.name == "Task Environment") {
            let names = trace.stat_names(plane)?;
            let time = |name| plane.stat(names.id_of(name))?.integer();
            contents.times.start_ns = time("profile_start_time");
            contents.times.stop_ns = time("profile_stop_time");
        }
        Ok((trace, contents))
    }

    /// `origin_ns` becomes time zero.
    pub(crate) fn of_store(store: Store, origin_ns: i64) -> Result<(Self, Vec<Plane>), Error> {
        let (file, planes) = store.finish(origin_ns)?;
        Ok((Self { source: Source::new(Box::new(file))? }, planes))
    }

    /// The names of a plane's stats, which are also the strings that [`Value::Ref`] points to.
    pub fn stat_names(&mut self, plane: &Plane) -> Result<IdMap<String>, Error> {
        self.metadata(plane, contents::STAT_METADATA, |metadata| metadata.name.to_string())
    }

    /// Describes each kind of event in a plane. The caller keeps only what it needs of them, since
    /// on a TPU each holds the whole text of an HLO instruction.
    pub fn event_metadata<T>(
        &mut self,
        plane: &Plane,
        keep: impl FnMut(&EventMetadata) -> T,
    ) -> Result<IdMap<T>, Error> {
        self.metadata(plane, contents::EVENT_METADATA, keep)
    }

    /// The events of one line, in the order they were stored.
    pub fn events(&mut self, line: &Line) -> Events<'_, 'a> {
        let (unread, origin_ns) = (line.extent.clone(), line.timestamp_ns);
        Events { source: &mut self.source, unread, origin_ns, seen: 0 }
    }

    /// Where the bytes stat `stat` lies, for each kind of event whose name has a `key`. It may be too long to load.
    pub(crate) fn metadata_bytes<K>(
        &mut self,
        plane: &Plane,
        stat: i64,
        key: impl Fn(&str) -> Option<K>,
    ) -> Result<Vec<(K, Extent)>, Error> {
        let (source, mut entries, mut found) = (&mut self.source, plane.metadata.clone(), Vec::new());
        while let Some(mut entry) = source.next_nested(&mut entries, contents::EVENT_METADATA)? {
            let Some(mut metadata) = source.next_nested(&mut entry, 2)? else { continue };
            let Some(name) = source.next_nested(&mut metadata.clone(), 2)? else { continue };
            let Some(key) = key(&source.text(name)?) else { continue };
            while let Some(fields) = source.next_nested(&mut metadata, 5)? {
                if let (id, Some(bytes)) = keyed(source, fields, 6)?
                    && id == stat
                {
                    found.push((key, bytes));
                    break;
                }
            }
        }
        Ok(found)
    }

    /// One of a plane's two maps. A stat's metadata has its name in the same field as an event's.
    fn metadata<T>(
        &mut self,
        plane: &Plane,
        map: u64,
        mut keep: impl FnMut(&EventMetadata) -> T,
    ) -> Result<IdMap<T>, Error> {
        let (mut kept, mut entries) = (IdMap::for_about(plane.metadata_entries), plane.metadata.clone());
        while let Some(entry) = self.source.next_nested(&mut entries, map)? {
            let (id, value) = keyed(&mut self.source, entry.clone(), 2)?;
            let metadata = EventMetadata::decode(self.source.message(value.unwrap_or(entry.end..entry.end))?);
            kept.insert(id, keep(&metadata.map_err(|malformed| malformed.at(entry.start))?));
        }
        Ok(kept)
    }
}

/// A map entry or a stat: the id in field 1, and the bytes in field `number`.
fn keyed(source: &mut Source, mut fields: Extent, number: u64) -> Result<(i64, Option<Extent>), Error> {
    let (mut id, mut value) = (0, None);
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (1, Field::Integer(key)) => id = key,
            (found, Field::Bytes(bytes)) if found == number => value = Some(bytes),
            _ => {}
        }
    }
    Ok((id, value))
}

/// A cursor over one line. Each event borrows the read buffer, so this is not an `Iterator`.
pub struct Events<'t, 'a> {
    source: &'t mut Source<'a>,
    unread: Extent,
    origin_ns: i64,
    seen: u64,
}

impl Events<'_, '_> {
    /// The next event, or `None` at the end of the line.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Option<Event<'_>>, Error> {
        self.read_where(|_| true)
    }

    /// The next event whose metadata id is wanted. The others are stepped over undecoded.
    #[inline(always)]
    pub fn read_where(&mut self, wanted: impl Fn(i64) -> bool) -> Result<Option<Event<'_>>, Error> {
        loop {
            let extent = match self.next_in_buffer(&wanted) {
                Some(extent) => extent,
                None => match self.next_anywhere(&wanted)? {
                    Some(extent) => extent,
                    None if self.unread.is_empty() => return Ok(None),
                    None => continue,
                },
            };
            let at = extent.start;
            let event = Event::decode(self.source.message(extent)?, self.origin_ns);
            return event.map(Some).map_err(|malformed| malformed.at(at));
        }
    }

    /// The fast path, for events that lie whole in the buffer and begin with their id. It stops at anything else.
    #[inline(always)]
    fn next_in_buffer(&mut self, wanted: impl Fn(i64) -> bool) -> Option<Extent> {
        let mut rest = self.source.buffered(&self.unread);
        loop {
            let before = rest.len();
            let (contents::EVENTS, Payload::Bytes(event)) = decode::field(&mut rest).ok()? else {
                return None;
            };
            let (1, Payload::Varint(id)) = decode::field(&mut &*event).ok()? else { return None };
            self.unread.start += (before - rest.len()) as u64;
            self.seen += 1;
            if wanted(id.cast_signed()) {
                return Some(self.unread.start - event.len() as u64..self.unread.start);
            }
        }
    }

    /// Takes one field, and gives it if it is a wanted event.
    #[cold]
    fn next_anywhere(&mut self, wanted: &dyn Fn(i64) -> bool) -> Result<Option<Extent>, Error> {
        match self.source.next_field(&mut self.unread)? {
            Some((contents::EVENTS, Field::Bytes(extent))) => {
                self.seen += 1;
                let id = decode::integer(self.source.message(extent.clone())?, 1);
                Ok(wanted(id.map_err(|malformed| malformed.at(extent.start))?).then_some(extent))
            }
            Some((contents::TIMESTAMP, Field::Integer(timestamp))) if timestamp == self.origin_ns => Ok(None),
            Some((contents::TIMESTAMP, _)) => Err(Malformed::TwoTimestamps.at(self.unread.start)),
            _ => Ok(None),
        }
    }

    /// How many events the cursor has passed, wanted or not.
    pub fn seen(&self) -> u64 {
        self.seen
    }
}
