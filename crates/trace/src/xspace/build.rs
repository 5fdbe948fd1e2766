//! Encodes pieces of an XSpace, for tests and stand-in profilers. Each function gives one whole field.
//!
//! Protobuf merges messages that are joined end to end. So a piece is a message with only that field set, and
//! pieces can be joined with each other and with bytes that no profiler would write.

use prost::Message;

use self::xplane::{XEvent, XEventMetadata, XLine, XPlane, XSpace, XStat, XStatMetadata, x_event, x_stat};
use crate::wire::delimited;

#[allow(clippy::enum_variant_names, reason = "the names are XLA's")]
pub(crate) mod xplane {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.profiler.rs"));
}

const PLANES: u64 = 1;
const LINES: u64 = 3;

/// `stats` are metadata ids with whole numbers.
pub fn event(metadata_id: u64, offset_ps: u64, duration_ps: u64, stats: &[(u64, u64)]) -> Vec<u8> {
    let event = XEvent {
        metadata_id: metadata_id.cast_signed(),
        data: Some(x_event::Data::OffsetPs(offset_ps.cast_signed())),
        duration_ps: duration_ps.cast_signed(),
        stats: stats.iter().copied().map(stat).collect(),
    };
    XLine { events: vec![event], ..XLine::default() }.encode_to_vec()
}

pub fn line(name: &str, timestamp_ns: u64, events: &[u8]) -> Vec<u8> {
    let line = XLine { name: name.into(), timestamp_ns: timestamp_ns.cast_signed(), ..XLine::default() };
    delimited(LINES, &[&line.encode_to_vec(), events].concat())
}

/// Event and stat metadata are numbered from 1, in the order of their names. They follow `fields`, as in a real trace.
pub fn plane(name: &str, fields: &[u8], event_names: &[&str], stat_names: &[&str]) -> Vec<u8> {
    let event =
        |(id, name): (i64, &&str)| (id, XEventMetadata { id, name: (*name).into(), ..Default::default() });
    let stat =
        |(id, name): (i64, &&str)| (id, XStatMetadata { id, name: (*name).into(), ..Default::default() });
    let head = XPlane { name: name.into(), ..XPlane::default() };
    let metadata = XPlane {
        event_metadata: (1..).zip(event_names).map(event).collect(),
        stat_metadata: (1..).zip(stat_names).map(stat).collect(),
        ..XPlane::default()
    };
    delimited(PLANES, &[&head.encode_to_vec(), fields, &metadata.encode_to_vec()].concat())
}

pub fn task_environment(start_ns: u64, stop_ns: u64) -> Vec<u8> {
    let stats = XPlane { stats: [(1, start_ns), (2, stop_ns)].map(stat).into(), ..XPlane::default() };
    plane("Task Environment", &stats.encode_to_vec(), &[], &["profile_start_time", "profile_stop_time"])
}

pub fn hostname(name: &str) -> Vec<u8> {
    XSpace { hostnames: vec![name.into()], ..XSpace::default() }.encode_to_vec()
}

fn stat((id, value): (u64, u64)) -> XStat {
    XStat { metadata_id: id.cast_signed(), value: Some(x_stat::Value::Uint64Value(value)) }
}
