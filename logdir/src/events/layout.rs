//! Where the planes and lines of a file lie.

use std::ops::Range;

use super::Error;
use super::records::{Stat, Stats};
use super::source::Source;

pub(super) const EVENT_METADATA: u64 = 4;
pub(super) const STAT_METADATA: u64 = 5;
pub(super) const TIMESTAMP: u64 = 3;
pub(super) const EVENTS: u64 = 4;

/// Host names, warnings and a plane's own stats are few and short; more than this is not kept.
const MAX_NOTES: usize = 64;
const MAX_PLANE_STAT: u64 = 4096;

#[derive(Debug, Default)]
pub struct Layout {
    pub planes: Vec<Plane>,
    pub hostnames: Vec<String>,
    /// The errors and warnings that the profiler left in the file.
    pub warnings: Vec<String>,
}

/// A device, the host's threads, or facts about the whole trace.
#[derive(Debug, Default)]
pub struct Plane {
    pub name: String,
    pub lines: Vec<Line>,
    stats: Vec<Vec<u8>>,
    /// Covers every entry of both metadata maps.
    pub(super) metadata: Range<u64>,
}

impl Plane {
    pub fn stats(&self) -> impl Iterator<Item = Stat<'_>> {
        self.stats.iter().filter_map(|stat| Stats::one(stat))
    }
}

/// A thread, a stream, or one view of a device.
#[derive(Debug, Default)]
pub struct Line {
    pub id: i64,
    pub name: String,
    pub timestamp_ns: i64,
    /// From the first event to the end of the line.
    pub(super) extent: Range<u64>,
}

pub(super) fn read(source: &mut Source) -> Result<Layout, Error> {
    let mut layout = Layout::default();
    source.seek(0);
    while let Some(field) = source.field(source.size())? {
        match (field.number, field.extent()) {
            (1, Some(extent)) => layout.planes.push(plane(source, extent)?),
            (2 | 3, Some(text)) if layout.warnings.len() < MAX_NOTES => {
                layout.warnings.push(source.text(text)?);
            }
            (4, Some(text)) if layout.hostnames.len() < MAX_NOTES => {
                layout.hostnames.push(source.text(text)?);
            }
            _ => {}
        }
    }
    Ok(layout)
}

fn plane(source: &mut Source, extent: Range<u64>) -> Result<Plane, Error> {
    let mut plane = Plane::default();
    let mut at = extent.start;
    source.seek(at);
    while let Some(field) = source.field(extent.end)? {
        match (field.number, field.extent()) {
            (2, Some(text)) => plane.name = source.text(text)?,
            (3, Some(extent)) => plane.lines.push(line(source, extent)?),
            (EVENT_METADATA | STAT_METADATA, Some(entry)) => {
                plane.metadata = if plane.metadata.is_empty() { at } else { plane.metadata.start }..entry.end;
            }
            (6, Some(stat)) if plane.stats.len() < MAX_NOTES && stat.end - stat.start <= MAX_PLANE_STAT => {
                plane.stats.push(source.message(stat)?.to_vec());
            }
            _ => {}
        }
        at = source.position();
    }
    Ok(plane)
}

/// Writers put a line's name and timestamp before its events, which then need not be walked. Only
/// when one of them is not there can it come later.
fn line(source: &mut Source, extent: Range<u64>) -> Result<Line, Error> {
    let (mut id, mut name, mut display_name, mut timestamp, mut first_event) = (0, None, None, None, None);
    let mut at = extent.start;
    source.seek(at);
    while let Some(field) = source.field(extent.end)? {
        match (field.number, field.integer(), field.extent()) {
            (1, Some(value), _) => id = value,
            (2, _, Some(text)) => name = Some(source.text(text)?),
            (11, _, Some(text)) => display_name = Some(source.text(text)?),
            (TIMESTAMP, Some(value), _) => timestamp = Some(value),
            (EVENTS, _, Some(_)) => {
                first_event.get_or_insert(at);
                if name.is_some() && timestamp.is_some() {
                    break;
                }
            }
            _ => {}
        }
        at = source.position();
    }
    source.seek(extent.end);
    Ok(Line {
        id,
        name: name.or(display_name).unwrap_or_default(),
        timestamp_ns: timestamp.unwrap_or(0),
        extent: first_event.unwrap_or(extent.end)..extent.end,
    })
}
