//! Whatever a trace or a summary holds, the analysis gives a finding and does not panic.

use std::io::Cursor;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sliceprof_core::artifact::Format;
use sliceprof_trace::xspace::build::{event, line, plane};
use sliceprof_trace::{Summary, summarize};

use crate::{Digest, Host, Job};

const NAMES: [&str; 5] = ["train", "load_batch", "psum.1", "epoch", "all-reduce-reassociate"];

fn summary(trace: &[u8]) -> Summary {
    summarize(Format::XSpace, Cursor::new(trace), None).unwrap()
}

fn healthy() -> Summary {
    const MS: u64 = 1_000_000_000;
    let step = |n: u64| {
        let part = |name, from_ms, ms, stats: &[_]| event(name, (10 * n + from_ms) * MS, ms * MS, stats);
        [part(1, 0, 10, &[(1, 1), (2, n)]), part(2, 0, 6, &[]), part(3, 7, 3, &[])].concat()
    };
    let thread = line("thread", 0, &Vec::from_iter((0..6).flat_map(step)));
    summary(&plane("/host:CPU", &thread, &NAMES, &["_r", "step_num"]))
}

fn survives(summary: Summary) {
    let host = |name: &str| Host {
        name: name.repeat(200),
        slice: Some(0),
        summary: summary.clone(),
        ..Host::default()
    };
    let healthy = Host { name: "c".into(), summary: healthy(), ..Host::default() };
    let (assessment, _) = Digest::of_traces(&[host("é"), host("\n"), healthy], &Job::default());
    assert!(assessment.finding.chars().count() < 300);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_times_at_all_give_a_summary_and_a_finding(
        events in vec((1..6_u64, any::<u64>(), any::<u64>(), 0..64_u32, 0..64_u32, 0..9_u64), 0..40),
        timestamp in prop_oneof![Just(0), any::<u64>()],
    ) {
        let event = |(id, at, length, a, b, number): (u64, u64, u64, u32, u32, u64)| event(id, at >> a, length >> b, &[(1, 1), (2, number), (3, 1), (4, 1), (5, number % 2), (6 + a as u64 % 2, at)][2 * (b as usize % 2)..]);
        let events: Vec<_> = events.into_iter().flat_map(event).collect();
        let lines = ["Steps", "XLA Modules", "XLA Ops", "Stream #1"].map(|name| line(name, timestamp, &events)).concat();
        for name in ["/host:CPU", "/device:TPU:0", "/device:GPU:0"] {
            let summary = summary(&plane(name, &lines, &NAMES, &["_r", "step_num", "hlo_op", "hlo_module", "program_id", "run_id", "_c"]));
            prop_assert_eq!(Summary::from_bytes(&summary.to_bytes()), Some(summary.clone()));
            survives(summary);
        }
    }

    #[test]
    fn a_damaged_summary_is_refused_or_harmless(damage in vec(any::<(prop::sample::Index, u8)>(), 1..5)) {
        let mut bytes = healthy().to_bytes();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        Summary::from_bytes(&bytes).into_iter().for_each(survives);
    }
}
