//! Where the planes and lines of a file lie.

use super::records::{Stats, Value};
use super::source::Field::{Bytes, Integer};
use super::source::{Extent, Source};
use crate::Error;
use crate::limits::Allowances;

pub(super) const EVENT_METADATA: u64 = 4;
pub(super) const STAT_METADATA: u64 = 5;
pub(super) const TIMESTAMP: u64 = 3;
pub(super) const EVENTS: u64 = 4;

/// Host names, warnings and a plane's own stats are few and short; more than this is not kept.
const MAX_NOTES: usize = 64;
const MAX_PLANE_STAT: u64 = 4096;
/// Readers keep a stat's name whole, and only the start of an event's.
const KEPT_OF_EVENT_NAME: u64 = 128;

#[derive(Debug, Default)]
pub struct Contents {
    pub times: Times,
    pub planes: Vec<Plane>,
    pub hostnames: Vec<String>,
    /// The errors and warnings that the profiler left in the file.
    pub warnings: Vec<String>,
    /// Set if PyTorch's profiler wrote the trace, and so its words are not XLA's.
    pub torch: Option<TorchProcess>,
}

/// What a Kineto trace says of its process.
#[derive(Debug, Clone, Default)]
pub struct TorchProcess {
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// The numbers of its first and last `ProfilerStep`.
    pub steps: Option<(i64, i64)>,
    /// Without those of the hook of `sliceprof run`.
    pub events: u64,
    pub gpu: Option<String>,
    pub peak_bytes: Option<u64>,
    pub capacity_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Times {
    /// When the profiler started and stopped, in Unix time on the host's own clock. Some traces do not say.
    pub start_ns: Option<i64>,
    pub stop_ns: Option<i64>,
    /// The earliest timestamp of a line. Zero stands for none, which is what an empty line has.
    pub first_line_ns: i64,
    /// What a capture has added to every line. Only its manifest says so.
    pub shifted_ns: i64,
}

/// A device, the host's threads, or facts about the whole trace.
#[derive(Debug, Default)]
pub struct Plane {
    pub name: String,
    pub lines: Vec<Line>,
    pub(super) stats: Vec<Vec<u8>>,
    /// Covers every entry of both metadata maps.
    pub(super) metadata: Extent,
    pub(super) metadata_entries: usize,
}

impl Plane {
    pub fn stat(&self, id: Option<i64>) -> Option<Value<'_>> {
        self.stats
            .iter()
            .filter_map(|stat| Stats::one(stat))
            .find(|stat| Some(stat.id) == id)
            .map(|stat| stat.value)
    }
}

/// A thread, a stream, or one view of a device.
#[derive(Debug, Default)]
pub struct Line {
    pub id: i64,
    pub name: String,
    pub timestamp_ns: i64,
    /// From the first event to the end of the line.
    pub(super) extent: Extent,
}

pub(super) fn read(source: &mut Source) -> Result<Contents, Error> {
    let (mut contents, mut fields) = (Contents::default(), source.whole());
    let mut allowances = Allowances::default();
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (1, Bytes(fields)) => contents.planes.push(plane(source, fields, &mut allowances)?),
            (2 | 3, Bytes(text)) if contents.warnings.len() < MAX_NOTES => {
                contents.warnings.push(source.text(text)?);
            }
            (4, Bytes(text)) if contents.hostnames.len() < MAX_NOTES => {
                contents.hostnames.push(source.text(text)?);
            }
            _ => {}
        }
    }
    let timestamps = contents.planes.iter().flat_map(|plane| &plane.lines).map(|line| line.timestamp_ns);
    contents.times.first_line_ns = timestamps.filter(|timestamp| *timestamp != 0).min().unwrap_or(0);
    Ok(contents)
}

fn plane(source: &mut Source, mut fields: Extent, allowances: &mut Allowances) -> Result<Plane, Error> {
    allowances.planes.take(1)?;
    let (mut plane, mut at) = (Plane::default(), fields.start);
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (2, Bytes(text)) => plane.name = source.text(text)?,
            (3, Bytes(fields)) => {
                let line = line(source, fields)?;
                allowances.lines.take(1)?;
                allowances.text.take(line.name.len() as u64)?;
                plane.lines.push(line);
            }
            (map @ (EVENT_METADATA | STAT_METADATA), Bytes(entry)) => {
                let length = entry.end - entry.start;
                allowances.names.take(1)?;
                allowances.text.take(if map == STAT_METADATA {
                    length
                } else {
                    length.min(KEPT_OF_EVENT_NAME)
                })?;
                plane.metadata_entries += 1;
                plane.metadata = if plane.metadata.is_empty() { at } else { plane.metadata.start }..entry.end;
            }
            (6, Bytes(stat)) if plane.stats.len() < MAX_NOTES && stat.end - stat.start <= MAX_PLANE_STAT => {
                allowances.text.take(stat.end - stat.start)?;
                plane.stats.push(source.message(stat)?.to_vec());
            }
            _ => {}
        }
        at = fields.start;
    }
    allowances.text.take(plane.name.len() as u64).map(|()| plane)
}

/// Writers put a line's name and timestamp before its events, which then need not be walked. Only
/// when one of them is not there can it come later.
fn line(source: &mut Source, mut fields: Extent) -> Result<Line, Error> {
    let (mut id, mut name, mut display_name, mut timestamp, mut first_event) = (0, None, None, None, None);
    let mut at = fields.start;
    while let Some(field) = source.next_field(&mut fields)? {
        match field {
            (1, Integer(value)) => id = value,
            (2, Bytes(text)) => name = Some(source.text(text)?),
            (11, Bytes(text)) => display_name = Some(source.text(text)?),
            (TIMESTAMP, Integer(value)) => timestamp = Some(value),
            (EVENTS, Bytes(_)) => {
                first_event.get_or_insert(at);
                if name.is_some() && timestamp.is_some() {
                    break;
                }
            }
            _ => {}
        }
        at = fields.start;
    }
    Ok(Line {
        id,
        name: name.or(display_name).unwrap_or_default(),
        timestamp_ns: timestamp.unwrap_or(0),
        extent: first_event.unwrap_or(fields.end)..fields.end,
    })
}
