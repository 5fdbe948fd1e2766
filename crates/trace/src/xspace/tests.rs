use std::io::{BufReader, Read};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sliceprof_core::HostInstant;

use super::build::{event, hostname, line, plane, task_environment};
use super::{Offsets, TraceInfo, scan};
use crate::wire::delimited;

/// Timestamps and event counts of lines, plane by plane.
type Shape = Vec<Vec<(u64, u64)>>;

fn shapes() -> impl Strategy<Value = Shape> {
    let line = (prop_oneof![Just(0), 0..200_u64, 0..1_u64 << 40], 0..12_u64);
    prop::collection::vec(prop::collection::vec(line, 0..5), 0..4)
}

/// An XSpace with a field from the future at every level.
fn space(shape: &Shape, shift: u64, host: &str) -> Vec<u8> {
    let unknown = delimited(99, b"from a newer framework");
    let mut bytes = unknown.clone();
    for lines in shape {
        let lines = lines.iter().flat_map(|&(timestamp, events)| {
            let events: Vec<u8> = (0..events).flat_map(|n| event(1, n * 1000, 1000, &[(1, n)])).collect();
            line("thread", timestamp + shift, &[events, unknown.clone()].concat())
        });
        bytes.extend(plane(
            "/device:TPU:0",
            &lines.chain(unknown.clone()).collect::<Vec<_>>(),
            &["op"],
            &["n"],
        ));
    }
    [bytes, task_environment(500, 900), hostname(host)].concat()
}

fn scanned(bytes: &[u8], buffer: usize) -> std::io::Result<(TraceInfo, Offsets)> {
    scan(BufReader::with_capacity(buffer, bytes), bytes.len() as u64)
}

fn edited(bytes: &[u8], offsets: &Offsets, shift: i64) -> Vec<u8> {
    let mut out = Vec::new();
    offsets.edit(bytes, shift, "worker-0").read_to_end(&mut out).unwrap();
    out
}

#[test]
fn the_info_is_read_from_the_trace() {
    let (info, _) = scanned(&space(&vec![vec![(7, 3)], vec![]], 0, "vm"), 4096).unwrap();
    let expected = TraceInfo {
        events: 3,
        start: Some(HostInstant(500)),
        stop: Some(HostInstant(900)),
        hostname: Some("vm".into()),
        device_planes: 1,
        device_span_ns: Some((7, 10)),
        ..TraceInfo::default()
    };
    assert_eq!(info, expected);
}

#[test]
fn a_line_with_no_timestamp_gets_one() {
    let bytes = space(&vec![vec![(0, 1)]], 0, "vm");
    let shifted = edited(&bytes, &scanned(&bytes, 64).unwrap().1, 5000);
    assert_eq!(scanned(&shifted, 64).unwrap().0.device_span_ns.unwrap().1, 5001);
}

#[test]
fn a_name_that_is_not_utf8_is_damage() {
    let error = scanned(&delimited(1, &delimited(2, b"\xff\xfe")), 64).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidData);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_only_edits_are_the_shift_and_the_host_name(shape in shapes(), shift in 0..1_u64 << 35, buffer in 1..300_usize) {
        let original = space(&shape, 1, "vm");
        let (info, offsets) = scanned(&original, buffer).unwrap();
        prop_assert_eq!(info.events, shape.iter().flatten().map(|line| line.1).sum::<u64>());
        prop_assert_eq!(edited(&original, &offsets, shift as i64), space(&shape, 1 + shift, "worker-0"));
    }

    #[test]
    fn a_stream_that_ends_early_is_refused(shape in shapes(), cut in any::<prop::sample::Index>()) {
        let whole = space(&shape, 0, "vm");
        prop_assert!(scan(&whole[..cut.index(whole.len())], whole.len() as u64).is_err());
    }

    #[test]
    fn damage_is_refused_or_survives_the_edit_however_it_is_buffered(
        shape in shapes(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = space(&shape, 0, "vm");
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let whole = scanned(&bytes, 1 << 16).ok();
        prop_assert_eq!(whole.as_ref().map(|w| w.0.clone()), scanned(&bytes, 3).ok().map(|w| w.0));
        if let Some((info, offsets)) = whole {
            prop_assert_eq!(scanned(&edited(&bytes, &offsets, 300), 64).unwrap().0.events, info.events);
        }
    }
}

#[test]
fn the_hooks_events_alone_are_no_events() {
    let events = |names: &[&str], lines: &[(&str, u64)]| {
        let lines: Vec<_> =
            lines.iter().flat_map(|(name, id)| line(name, 0, &event(*id, 5, 5, &[]))).collect();
        scanned(&plane("/host:CPU", &lines, names, &[]), 64).unwrap().0.events
    };
    assert_eq!(
        events(&["sliceprof: CPU", "sliceprof: garbage collection"], &[("sliceprof", 1), ("python", 2)]),
        0
    );
    assert_eq!(events(&["sliceprof: CPU", "$time sleep"], &[("sliceprof", 1), ("sliceprof", 2)]), 0);
    assert_eq!(events(&["sliceprof: CPU", "train"], &[("sliceprof", 1), ("python", 2)]), 1);
}
