//! One pass over an XSpace: is it whole, what does it hold, and where would an edit go?

use std::io::{self, BufRead};

use sliceprof_core::HostInstant;

use super::constants::{Blanks, Message};
use super::edit::{Line, Offsets, Plane};
use super::leaf::{self, Metadata};
use super::splice::Span;
use crate::error::Malformed;
use crate::limits::MAX_PARTS;
use crate::names;
use crate::wire::Header::{Delimited, Varint};
use crate::wire::decode::{Payload, field};
use crate::wire::{Header, Stream};

const TASK_ENVIRONMENT: &str = "Task Environment";
/// A leaf larger than this, which in practice is an HLO module, is searched for constants and not checked.
const MAX_LEAF: u64 = 1 << 20;
const PLANE_STATS: [&str; 4] =
    ["profile_start_time", "profile_stop_time", "dropped_traces", "dropped_events"];
const MAX_NOTES: usize = 4;
const MAX_PLANE_STATS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceInfo {
    /// Without the threads of the hook of `sliceprof run`, and zero if all are its events: it records a hung job too.
    pub events: u64,
    /// When the profiler really started and stopped. Some traces do not say.
    pub start: Option<HostInstant>,
    pub stop: Option<HostInstant>,
    pub hostname: Option<String>,
    /// Device planes that hold events.
    pub device_planes: u32,
    /// Where the first device event begins and the last one ends, in nanoseconds from the trace's start.
    pub device_span_ns: Option<(i64, i64)>,
    pub dropped_events: bool,
    /// The profiler's own errors and warnings.
    pub notes: Vec<String>,
}

/// Reads exactly `length` bytes. Damage is an error of kind `InvalidData`.
pub fn scan(mut source: impl BufRead, length: u64) -> io::Result<(TraceInfo, Offsets)> {
    scan_any(&mut source, length)
}

/// Not generic, so that it is compiled in this crate, which is optimised for speed, and not in its caller's.
fn scan_any(source: &mut dyn BufRead, length: u64) -> io::Result<(TraceInfo, Offsets)> {
    let mut scanner =
        Scanner { stream: Stream::new(source), leaf: Vec::new(), info: TraceInfo::default(), parts: 0 };
    let offsets = scanner.space(length)?;
    Ok((scanner.info, offsets))
}

struct Scanner<R> {
    stream: Stream<R>,
    leaf: Vec<u8>,
    info: TraceInfo,
    /// Planes, lines, host names and large constants seen.
    parts: usize,
}

impl<R: BufRead> Scanner<R> {
    fn space(&mut self, end: u64) -> io::Result<Offsets> {
        let mut offsets = Offsets { length: end, ..Offsets::default() };
        while let Some((span, number, value)) = self.field(end)? {
            match (number, value) {
                (1, Delimited(length)) => offsets.planes.push(self.plane(span, length)?),
                (2 | 3, Delimited(length)) => {
                    let note = self.text(length)?;
                    self.info.dropped_events |= note.to_ascii_lowercase().contains("dropped");
                    if self.info.notes.len() < MAX_NOTES {
                        self.info.notes.push(note);
                    }
                }
                (4, Delimited(length)) => {
                    self.count_parts(1)?;
                    let name = self.text(length)?;
                    self.info.hostname.get_or_insert(name);
                    offsets.hostnames.push(span.start..span.end + length);
                }
                (_, Delimited(length)) => self.stream.skip(length)?,
                _ => {}
            }
        }
        Ok(offsets)
    }

    fn plane(&mut self, header: Span, length: u64) -> io::Result<Plane> {
        self.count_parts(1)?;
        let end = header.end + length;
        let events_before = self.info.events;
        let mut plane = Plane { header, length, lines: Vec::new(), blanks: Blanks::default() };
        let (mut name, mut events) = (String::new(), None);
        let (mut stats, mut known_stats) = (Vec::new(), Vec::new());
        // A plane names only the events that it holds.
        let mut is_all_hook = None;
        while let Some((span, number, value)) = self.field(end)? {
            let Delimited(length) = value else { continue };
            match number {
                2 => name = self.text(length)?,
                3 => {
                    let (line, of_line) = self.line(span, length)?;
                    plane.lines.push(line);
                    events = union(events, of_line);
                }
                4 => {
                    let kind = |entry: &[u8]| {
                        let (_, name) = leaf::metadata_entry(Metadata::Event, entry)?;
                        Some((name.ends_with("Buffers Dropped"), names::from_hook(name).is_some()))
                    };
                    let entry = (span, number, length);
                    let kind =
                        self.searched_leaf(Message::EventMetadataEntry, entry, &mut plane.blanks, kind)?;
                    let (dropped, from_hook) = kind.unwrap_or_default();
                    self.info.dropped_events |= dropped;
                    is_all_hook = Some(is_all_hook.unwrap_or(true) && from_hook);
                }
                5 => {
                    let known = |entry: &[u8]| {
                        let (id, name) = leaf::metadata_entry(Metadata::Stat, entry)?;
                        Some(PLANE_STATS.into_iter().find(|known| *known == name).map(|known| (id, known)))
                    };
                    known_stats.extend(
                        self.leaf(length, known)?.flatten().filter(|_| known_stats.len() < MAX_PLANE_STATS),
                    );
                }
                6 => {
                    let stat = self.searched_leaf(
                        Message::Stat,
                        (span, number, length),
                        &mut plane.blanks,
                        leaf::stat,
                    )?;
                    stats.extend(stat.filter(|_| stats.len() < MAX_PLANE_STATS));
                }
                _ => self.stream.skip(length)?,
            }
        }

        for (id, known) in known_stats {
            let value = stats.iter().find(|(stat, _)| *stat == id).and_then(|(_, value)| *value);
            let instant = value.and_then(|nanos| nanos.try_into().ok()).map(HostInstant);
            match known {
                "profile_start_time" if name == TASK_ENVIRONMENT => self.info.start = instant,
                "profile_stop_time" if name == TASK_ENVIRONMENT => self.info.stop = instant,
                "dropped_traces" | "dropped_events" => {
                    self.info.dropped_events |= value.is_some_and(|count| count > 0)
                }
                _ => {}
            }
        }
        if is_all_hook == Some(true) {
            self.info.events = events_before;
        }
        if name.starts_with("/device:") && self.info.events > events_before {
            self.info.device_planes += 1;
            self.info.device_span_ns = union(self.info.device_span_ns, events);
        }
        if name == TASK_ENVIRONMENT {
            plane.lines.clear();
        }
        Ok(plane)
    }

    /// Also gives the span of the line's events, in nanoseconds.
    fn line(&mut self, header: Span, length: u64) -> io::Result<(Line, Option<(i64, i64)>)> {
        self.count_parts(1)?;
        let end = header.end + length;
        let mut line = Line { timestamp_field: header.end..header.end, header, length, timestamp: 0 };
        let (mut events, events_before, mut is_hook_thread) = (None, self.info.events, false);
        loop {
            events = union(events, self.buffered_events(end)?);
            let Some((span, number, value)) = self.field(end)? else { break };
            match (number, value) {
                (3, Varint(timestamp)) => (line.timestamp_field, line.timestamp) = (span, timestamp as i64),
                (4, Delimited(length)) => {
                    events = union(events, self.leaf(length, leaf::event_span)?);
                    self.info.events += 1;
                }
                (2 | 11, Delimited(length)) => is_hook_thread |= names::is_hook_thread(&self.text(length)?),
                (_, Delimited(length)) => self.stream.skip(length)?,
                _ => {}
            }
        }
        if is_hook_thread {
            self.info.events = events_before;
        }
        let nanos = |picos: u64| line.timestamp.saturating_add(picos as i64 / 1000);
        let events = events.map(|(first, last)| (nanos(first), nanos(last)));
        Ok((line, events))
    }

    /// The fast path: checks in place the events that lie whole in the buffer. Anything else is left to the caller.
    fn buffered_events(&mut self, end: u64) -> io::Result<Option<(u64, u64)>> {
        let left = end.saturating_sub(self.stream.position());
        if left == 0 {
            return Ok(None);
        }
        let held = self.stream.peek(left)?;
        let (mut rest, mut count, mut first, mut last) = (held, 0, u64::MAX, 0);
        loop {
            let mut after = rest;
            let Ok((4, Payload::Bytes(event))) = field(&mut after) else { break };
            let Some((begins, ends)) = leaf::event_span(event) else { break };
            (rest, count, first, last) = (after, count + 1, first.min(begins), last.max(ends));
        }
        let checked = held.len() - rest.len();
        self.stream.consume(checked);
        self.info.events += count;
        Ok((count > 0).then_some((first, last)))
    }

    /// The next field, with the span of its tag and its number or length.
    fn field(&mut self, end: u64) -> io::Result<Option<(Span, u64, Header)>> {
        let start = self.stream.position();
        Ok(self.stream.field(end)?.map(|(number, value)| (start..self.stream.position(), number, value)))
    }

    fn leaf<T>(&mut self, length: u64, read: impl FnOnce(&[u8]) -> Option<T>) -> io::Result<Option<T>> {
        if length > MAX_LEAF {
            return self.stream.skip(length).map(|()| None);
        }
        self.leaf.clear();
        self.stream.pass(length, |piece| self.leaf.extend_from_slice(piece))?;
        read(&self.leaf).map(Some).ok_or_else(|| self.stream.malformed(Malformed::Record))
    }

    /// As [`Self::leaf`], for one that may hold a program. `field` is its header, number and length.
    fn searched_leaf<T>(
        &mut self,
        message: Message,
        field: (Span, u64, u64),
        blanks: &mut Blanks,
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let (start, length, found_before) = (field.0.end, field.2, blanks.count);
        let value = if length > MAX_LEAF {
            blanks.search(&mut self.stream, message, field)?;
            None
        } else {
            let value = self.leaf(length, read)?;
            blanks.search(&mut Stream::at(&self.leaf[..], start), message, field)?;
            value
        };
        self.count_parts(blanks.count - found_before).map(|()| value)
    }

    fn text(&mut self, length: u64) -> io::Result<String> {
        let start = |bytes: &[u8]| Some(leaf::text(bytes)?.chars().take(300).collect());
        Ok(self.leaf(length, start)?.unwrap_or_default())
    }

    fn count_parts(&mut self, count: usize) -> io::Result<()> {
        self.parts += count;
        if self.parts > MAX_PARTS { Err(self.stream.malformed(Malformed::TooManyParts)) } else { Ok(()) }
    }
}

fn union<T: Ord + Copy>(one: Option<(T, T)>, other: Option<(T, T)>) -> Option<(T, T)> {
    one.zip(other).map(|(one, other)| (one.0.min(other.0), one.1.max(other.1))).or(one).or(other)
}
