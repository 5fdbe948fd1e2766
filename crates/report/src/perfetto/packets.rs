//! Perfetto's `TracePacket`, with the field numbers of `perfetto_trace.proto`.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use sliceprof_trace::events::{Event, EventMetadata, IdMap, Value};
use sliceprof_trace::wire::put_varint;

mod packet {
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE_ID: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const INTERNED_DATA: u64 = 12;
    pub const SEQUENCE_FLAGS: u64 = 13;
    pub const TRACK_DESCRIPTOR: u64 = 60;
    pub const STATE_CLEARED: u64 = 1;
    pub const NEEDS_STATE: u64 = 2;
}
mod track {
    pub const UUID: u64 = 1;
    pub const NAME: u64 = 2;
    pub const PROCESS: u64 = 3;
    pub const PARENT: u64 = 5;
    pub const PID: u64 = 1;
    pub const PROCESS_NAME: u64 = 6;
}
mod event {
    pub const ANNOTATION: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const NAME_IID: u64 = 10;
    pub const TRACK: u64 = 11;
    pub const BEGIN: u64 = 1;
    pub const END: u64 = 2;
    pub const INSTANT: u64 = 3;
}
mod annotation {
    pub const NAME_IID: u64 = 1;
    pub const UNSIGNED: u64 = 3;
    pub const SIGNED: u64 = 4;
    pub const DOUBLE: u64 = 5;
    pub const TEXT: u64 = 6;
    pub const TEXT_IID: u64 = 17;
}
mod interned {
    pub const EVENT_NAME: u64 = 2;
    pub const ANNOTATION_NAME: u64 = 3;
    pub const ANNOTATION_TEXT: u64 = 29;
    pub const IID: u64 = 1;
    pub const TEXT: u64 = 2;
}

/// A kind of event: its interned name, and the annotations that all its events share.
pub(super) struct InternedEvent {
    name: u64,
    annotations: Message,
}

/// A plane's interned names. Each stat's serves both as an annotation's name and as its text.
pub(super) struct PlaneNames {
    iids: IdMap<u64>,
    long_name: u64,
    pub events: IdMap<InternedEvent>,
}

/// Each process is a sequence of its own, since interned names last as long as their sequence.
pub(super) struct Writer {
    out: BufWriter<Box<dyn Write>>,
    /// The first failure to write. Later packets are dropped, and [`Self::flush`] reports it.
    failure: Option<io::Error>,
    scratch: Message,
    sequence: u64,
    last_id: u64,
    pub events: u64,
}

impl Writer {
    pub fn new(out: BufWriter<Box<dyn Write>>) -> Self {
        Self { out, failure: None, scratch: Message::default(), sequence: 0, last_id: 0, events: 0 }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.failure.take().map_or_else(|| self.out.flush(), Err)
    }

    pub fn process(&mut self, name: &str) -> u64 {
        self.sequence += 1;
        let (uuid, pid) = (self.next_id(), self.sequence);
        self.packet(packet::STATE_CLEARED, |out| {
            out.nested(packet::TRACK_DESCRIPTOR, |out| {
                out.number(track::UUID, uuid);
                out.nested(track::PROCESS, |out| {
                    _ = out.number(track::PID, pid).text(track::PROCESS_NAME, name)
                });
            });
        });
        uuid
    }

    pub fn track(&mut self, process: u64, name: &str) -> u64 {
        let uuid = self.next_id();
        self.packet(packet::NEEDS_STATE, |out| {
            out.nested(packet::TRACK_DESCRIPTOR, |out| {
                out.number(track::UUID, uuid).number(track::PARENT, process).text(track::NAME, name);
            });
        });
        uuid
    }

    pub fn intern_stats(&mut self, names: IdMap<String>) -> PlaneNames {
        let mut iids = IdMap::default();
        for (id, name) in names.iter() {
            iids.insert(id, self.intern(&[interned::ANNOTATION_NAME, interned::ANNOTATION_TEXT], name));
        }
        let long_name = self.intern(&[interned::ANNOTATION_NAME], "long_name");
        PlaneNames { iids, long_name, events: IdMap::default() }
    }

    /// An event goes by its display name, as in XProf. What all its events share is written once.
    pub fn intern_event(&mut self, metadata: &EventMetadata, stats: &PlaneNames) -> InternedEvent {
        let mut annotations = Message::default();
        let mut shared = |writer: &mut Self, name, text: &str| {
            let text = writer.intern(&[interned::ANNOTATION_TEXT], text);
            annotations.nested(event::ANNOTATION, |out| {
                out.number(annotation::NAME_IID, name).number(annotation::TEXT_IID, text);
            });
        };
        let mut name = &metadata.name;
        if !metadata.display_name.is_empty() && metadata.display_name != metadata.name {
            shared(self, stats.long_name, name);
            name = &metadata.display_name;
        }
        for stat in metadata.stats.clone() {
            if let (Some(&name), Value::Text(text)) = (stats.iids.get(stat.id), stat.value) {
                shared(self, name, &String::from_utf8_lossy(text));
            }
        }
        for stat in metadata.stats.clone().filter(|stat| !matches!(stat.value, Value::Text(_))) {
            annotations.annotation(stats, stat.id, stat.value);
        }
        InternedEvent { name: self.intern(&[interned::EVENT_NAME], name), annotations }
    }

    pub fn begin(&mut self, track: u64, span: Range<u64>, event: Event, names: &PlaneNames) {
        self.events += 1;
        self.event(track, span.start, if span.is_empty() { event::INSTANT } else { event::BEGIN }, |out| {
            if let Some(kind) = names.events.get(event.metadata_id) {
                out.number(event::NAME_IID, kind.name).0.extend_from_slice(&kind.annotations.0);
            }
            event.stats.for_each(|stat| out.annotation(names, stat.id, stat.value));
        });
    }

    pub fn end(&mut self, track: u64, at: u64) {
        self.event(track, at, event::END, |_| ());
    }

    fn event(&mut self, track: u64, at: u64, kind: u64, rest: impl FnOnce(&mut Message)) {
        self.packet(packet::NEEDS_STATE, |out| {
            out.number(packet::TIMESTAMP, at);
            out.nested(packet::TRACK_EVENT, |out| {
                rest(out.number(event::TYPE, kind).number(event::TRACK, track))
            });
        });
    }

    fn intern(&mut self, tables: &[u64], text: &str) -> u64 {
        let iid = self.next_id();
        self.packet(packet::NEEDS_STATE, |out| {
            out.nested(packet::INTERNED_DATA, |out| {
                for table in tables {
                    out.nested(*table, |out| _ = out.number(interned::IID, iid).text(interned::TEXT, text));
                }
            });
        });
        iid
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn packet(&mut self, flags: u64, body: impl FnOnce(&mut Message)) {
        // Sequence 1 is reserved for Perfetto's own service.
        let sequence = self.sequence + 1;
        self.scratch.0.clear();
        self.scratch.nested(1, |out| {
            body(out.number(packet::SEQUENCE_ID, sequence).number(packet::SEQUENCE_FLAGS, flags))
        });
        if self.failure.is_none() {
            self.failure = self.out.write_all(&self.scratch.0).err();
        }
    }
}

/// Encodes into one buffer, so that an event costs no allocation.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn number(&mut self, field: u64, value: u64) -> &mut Self {
        put_varint(&mut self.0, field << 3);
        put_varint(&mut self.0, value);
        self
    }

    fn text(&mut self, field: u64, text: &str) -> &mut Self {
        self.nested(field, |out| out.0.extend_from_slice(text.as_bytes()));
        self
    }

    fn nested(&mut self, field: u64, body: impl FnOnce(&mut Self)) {
        put_varint(&mut self.0, field << 3 | 2);
        let start = self.0.len();
        body(self);
        let end = self.0.len();
        put_varint(&mut self.0, (end - start) as u64);
        let prefix = self.0.len() - end;
        self.0[start..].rotate_right(prefix);
    }

    /// Bytes are serialised protos that only XProf can read, and are left out.
    fn annotation(&mut self, stats: &PlaneNames, id: i64, value: Value) {
        let Some(&name) = stats.iids.get(id).filter(|_| !matches!(value, Value::Bytes(_))) else { return };
        self.nested(event::ANNOTATION, |out| {
            out.number(annotation::NAME_IID, name);
            match value {
                Value::Unsigned(value) => _ = out.number(annotation::UNSIGNED, value),
                Value::Signed(value) => _ = out.number(annotation::SIGNED, value.cast_unsigned()),
                Value::Text(text) => _ = out.text(annotation::TEXT, &String::from_utf8_lossy(text)),
                Value::Ref(text) if let Some(&text) = stats.iids.get(text) => {
                    _ = out.number(annotation::TEXT_IID, text)
                }
                Value::Double(value) => {
                    put_varint(&mut out.0, annotation::DOUBLE << 3 | 1);
                    out.0.extend_from_slice(&value.to_le_bytes());
                }
                Value::Ref(_) | Value::Bytes(_) => {}
            }
        });
    }
}
