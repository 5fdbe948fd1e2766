//! Encodes pieces of an XSpace, for tests and stand-in profilers. Each function gives one whole field.

use crate::wire::{delimited, number};

/// `stats` are metadata ids with whole numbers.
pub fn event(metadata_id: u64, offset_ps: u64, duration_ps: u64, stats: &[(u64, u64)]) -> Vec<u8> {
    let mut body = [number(1, metadata_id), number(2, offset_ps), number(3, duration_ps)].concat();
    body.extend(stats.iter().flat_map(|&(id, value)| stat(4, id, value)));
    delimited(4, &body)
}

pub fn line(name: &str, timestamp_ns: u64, events: &[u8]) -> Vec<u8> {
    let timestamp = if timestamp_ns == 0 { Vec::new() } else { number(3, timestamp_ns) };
    delimited(3, &[&delimited(2, name.as_bytes()), &timestamp, events].concat())
}

/// Event and stat metadata are numbered from 1, in the order of their names.
pub fn plane(name: &str, fields: &[u8], event_names: &[&str], stat_names: &[&str]) -> Vec<u8> {
    let mut body = [&delimited(2, name.as_bytes()), fields].concat();
    for (map, names) in [(4, event_names), (5, stat_names)] {
        for (id, name) in (1..).zip(names) {
            let metadata = [number(1, id), delimited(2, name.as_bytes())].concat();
            body.extend(delimited(map, &[number(1, id), delimited(2, &metadata)].concat()));
        }
    }
    delimited(1, &body)
}

pub fn task_environment(start_ns: u64, stop_ns: u64) -> Vec<u8> {
    let stats = [stat(6, 1, start_ns), stat(6, 2, stop_ns)].concat();
    plane("Task Environment", &stats, &[], &["profile_start_time", "profile_stop_time"])
}

pub fn hostname(name: &str) -> Vec<u8> {
    delimited(4, name.as_bytes())
}

fn stat(field: u64, id: u64, value: u64) -> Vec<u8> {
    delimited(field, &[number(1, id), number(3, value)].concat())
}
