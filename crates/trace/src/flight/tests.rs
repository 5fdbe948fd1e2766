use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Dump, State};

#[test]
fn a_pickle_that_names_code_nests_without_end_or_doubles_itself_is_refused() {
    let error = |pickle: &[u8]| Dump::read(pickle).unwrap_err().to_string();
    assert!(error(b"\x80\x02cos\nsystem\nX\x04\0\0\0true\x85R.").contains("names a class"));
    assert!(error(&[&b"\x80\x02N"[..], &[0x85; 100_000], b"."].concat()).contains("nested"));
    let doubling = b"h\0h\0h\0\x87q\0".repeat(30);
    assert!(error(&[&b"\x80\x02Nq\0"[..], &doubling, b"."].concat()).contains("more than sliceprof reads"));
}

#[test]
fn the_sends_of_a_batch_that_has_ended_are_not_pending() {
    let send = |number: u32| {
        format!(
            r#"{{"pg_id": 1, "process_group": ["4", "pipeline"], "collective_seq_id": 0, "p2p_seq_id": {number},
                "profiling_name": "nccl:send 0->1", "is_p2p": true, "state": "scheduled"}}"#
        )
    };
    let status = r#"{"1": {"last_enqueued_collective": "8", "last_completed_collective": "7"}}"#;
    let json = format!(r#"{{"pg_status": {status}, "entries": [{}, {}]}}"#, send(7), send(8));
    let states: Vec<_> =
        Dump::read(json.as_bytes()).unwrap().entries.iter().map(|entry| entry.state).collect();
    assert_eq!(states, [State::Completed, State::Scheduled]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), cases: 2000, failure_persistence: None, ..Config::default() })]

    #[test]
    fn opcodes_in_any_order_give_no_entries_and_no_panic(
        opcodes in prop::collection::vec(prop::sample::select(
            vec![&b"("[..], b"]", b"}", b"N", b"t", b"\x86", b"e", b"u", b"a", b"s", b"q\0", b"h\0", b"\x94", b"\x8c\x06frames"]), 0..24),
    ) {
        let pickle = [&b"\x80\x02"[..], &opcodes.concat(), b"."].concat();
        prop_assert!(Dump::read(&pickle[..]).map_or(true, |dump| dump.entries.is_empty()));
    }
}
