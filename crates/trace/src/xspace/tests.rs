use std::io::{BufReader, Read};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sliceprof_core::HostInstant;

use super::build::{event, hostname, line, plane, task_environment};
use super::{Constants, Offsets, TraceInfo, scan};
use crate::wire::{delimited, number, put_varint};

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
    offsets.edit(bytes, shift, "worker-0", Constants::Blank).read_to_end(&mut out).unwrap();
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

/// A trace whose one program has an instruction for each literal. `None` is an instruction that has lost it.
/// The first also has a buffer with initial data.
fn with_program(literals: &[Option<Vec<u8>>], shift: u64, host: &str) -> Vec<u8> {
    let instruction = |literal: &Option<Vec<u8>>| {
        let literal = literal
            .iter()
            .flat_map(|elements| delimited(8, &[&delimited(1, b"shape"), &elements[..]].concat()));
        delimited(
            2,
            &[delimited(1, b"name"), delimited(2, b"constant"), literal.collect(), number(35, 7)].concat(),
        )
    };
    let module = delimited(1, &delimited(3, &Vec::from_iter(literals.iter().flat_map(instruction))));
    let initial_data = literals[0].iter().flat_map(|_| delimited(15, &[1; 1025]));
    let program = [module, delimited(3, &delimited(3, &Vec::from_iter(initial_data)))].concat();
    let stats = [delimited(5, &delimited(6, &program)), delimited(5, &delimited(6, &[0xff; 2000]))].concat();
    let fields = [line("thread", 1 + shift, &event(1, 1, 1, &[])), delimited(4, &delimited(2, &stats))];
    [plane("/host:metadata", &fields.concat(), &[], &["Hlo Proto"]), hostname(host)].concat()
}

#[test]
fn constants_over_a_kibibyte_are_blanked_however_they_are_encoded() {
    let integers = |field, count, value| {
        let mut packed = Vec::new();
        (0..count).for_each(|_| put_varint(&mut packed, value));
        delimited(field, &packed)
    };
    let floats = |count: usize| delimited(8, &vec![1; 4 * count]);
    let small =
        [floats(256), integers(4, 256, u64::MAX), integers(5, 128, 0), delimited(77, &[1; 1024])].map(Some);
    let tuple = delimited(10, &floats(200)).repeat(2);
    let large = [floats(257), integers(4, 257, 1), integers(5, 129, 0), delimited(77, &[1; 1025]), tuple];
    // The second is too long to be checked in memory.
    for literal in large.into_iter().flat_map(|one| [vec![one.clone()], vec![one, floats(1 << 19)]]) {
        let all = Vec::from_iter(literal.iter().cloned().map(Some).chain(small.clone()));
        let left = Vec::from_iter(literal.iter().map(|_| None).chain(small.clone()));
        let original = with_program(&all, 0, "vm");
        let (_, offsets) = scanned(&original, 100).unwrap();

        assert_eq!(offsets.large_constants() as usize, literal.len() + 1);
        assert!(edited(&original, &offsets, 500) == with_program(&left, 500, "worker-0"));
        let mut kept = Vec::new();
        offsets.edit(&original[..], 0, "vm", Constants::Keep).read_to_end(&mut kept).unwrap();
        assert!(kept == original);
    }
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
