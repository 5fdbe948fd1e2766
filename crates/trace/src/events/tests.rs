use std::io::Cursor;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::source::MAX_RECORD;
use super::*;
use crate::wire::{delimited, number};

fn integer(field: u64, value: i64) -> Vec<u8> {
    number(field, value.cast_unsigned())
}

fn nested(field: u64, payload: impl AsRef<[u8]>) -> Vec<u8> {
    delimited(field, payload.as_ref())
}

fn open(bytes: &[u8]) -> Result<(Trace<'_>, Contents), Error> {
    Trace::open(Box::new(Cursor::new(bytes)))
}

/// A metadata id, an offset and a duration in nanoseconds, and the length of a text stat.
type Written = (i64, i64, i64, usize);

fn event((id, offset, duration, text): Written) -> Vec<u8> {
    let stat = nested(4, [integer(1, 7), nested(5, "x".repeat(text))].concat());
    let unknown = nested(99, "from a newer writer");
    nested(
        4,
        [integer(1, id), integer(2, offset * 1000), integer(3, duration * 1000), stat, unknown].concat(),
    )
}

fn file(timestamp: i64, events: &[Written], header_last: bool) -> Vec<u8> {
    let mut line = [
        [nested(2, "main"), integer(3, timestamp)].concat(),
        events.iter().copied().flat_map(event).collect(),
    ];
    if header_last {
        line.reverse();
    }
    let entry = |map, id, name| nested(map, [integer(1, id), nested(2, nested(2, name))].concat());
    let plane = [nested(2, "/host:CPU"), entry(5, 7, "text"), nested(3, line.concat()), entry(4, -5, "step")];
    [nested(1, plane.concat()), nested(4, "worker")].concat()
}

fn read_all(bytes: &[u8]) -> Result<Vec<Written>, Error> {
    let (mut trace, contents) = open(bytes)?;
    let mut found = Vec::new();
    for plane in contents.planes {
        trace.stat_names(&plane)?;
        trace.event_metadata(&plane, |metadata| metadata.stats.clone().count())?;
        for line in &plane.lines {
            let mut events = trace.events(line);
            while let Some(event) = events.read()? {
                let text = match event.stats.pick([Some(7)]) {
                    [Some(Value::Text(text))] => text.len(),
                    _ => 0,
                };
                found.push((event.metadata_id, event.start_ns, event.duration_ps / 1000, text));
            }
        }
    }
    Ok(found)
}

fn events(longest_text: usize) -> impl Strategy<Value = Vec<Written>> {
    vec((any::<i64>(), 0..1_i64 << 50, 0..1_i64 << 40, 0..longest_text), 0..24)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 128, ..Config::default() })]

    #[test]
    fn every_event_is_read_wherever_the_buffer_ends(
        timestamp in -1_i64 << 40..1_i64 << 61, written in events(40_000), header_last: bool,
    ) {
        let expected: Vec<_> = written.iter().map(|&(id, at, length, text)| (id, at + timestamp, length, text)).collect();
        prop_assert_eq!(read_all(&file(timestamp, &written, header_last))?, expected);
    }

    #[test]
    fn a_file_cut_inside_a_plane_is_corrupt(written in events(9), cut: prop::sample::Index) {
        let bytes = file(1, &written, false);
        let kept = 1 + cut.index(bytes.len() - nested(4, "worker").len() - 1);
        let is_corrupt = matches!(read_all(&bytes[..kept]), Err(Error::Corrupt { .. }));
        prop_assert!(is_corrupt);
    }

    #[test]
    fn damage_is_read_or_called_corrupt(written in events(9), damage in vec(any::<(prop::sample::Index, u8)>(), 1..6)) {
        let mut bytes = file(i64::MAX - 5, &written, false);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        prop_assert!(!matches!(read_all(&bytes), Err(Error::Io(_))));
    }
}

#[test]
fn names_are_found_on_either_side_of_the_lines() {
    let bytes = file(0, &[(-5, 1, 2, 3)], false);
    let (mut trace, contents) = open(&bytes).unwrap();
    let plane = &contents.planes[0];

    assert_eq!(
        (&*plane.name, &*plane.lines[0].name, &*contents.hostnames[0]),
        ("/host:CPU", "main", "worker")
    );
    assert_eq!(trace.stat_names(plane).unwrap().id_of("text"), Some(7));
    let names = trace.event_metadata(plane, |metadata| metadata.name.to_string()).unwrap();
    assert_eq!(names.get(-5).unwrap(), "step");
}

#[test]
fn an_event_with_a_huge_stat_keeps_its_times() {
    let bytes = file(0, &[(1, 10, 20, 2 * MAX_RECORD), (2, 30, 40, 5)], false);
    assert_eq!(read_all(&bytes).unwrap(), [(1, 10, 20, 0), (2, 30, 40, 5)]);
}

#[test]
fn unwanted_events_are_counted_and_not_returned() {
    let bytes = file(0, &[(1, 0, 0, 0), (2, 5, 0, 0), (1, 9, 0, 0)], false);
    let (mut trace, contents) = open(&bytes).unwrap();
    let mut events = trace.events(&contents.planes[0].lines[0]);

    assert_eq!(events.read_where(|id| id == 2).unwrap().unwrap().start_ns, 5);
    assert!(events.read_where(|id| id == 2).unwrap().is_none());
    assert_eq!(events.seen(), 3);
}
