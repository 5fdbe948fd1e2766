use std::io::Cursor;

use sliceprof_core::artifact::Format;

use super::*;
use crate::summarize;
use crate::xspace::build::{event, line, plane};

const MS: u64 = 1_000_000_000;
const NAMES: [&str; 5] = ["train", "load_batch", "psum.1", "epoch", "all-reduce-reassociate"];

fn marker(name: u64, number: u64, start_ms: u64, length_ms: u64) -> Vec<u8> {
    event(name, start_ms * MS, length_ms * MS, &[(1, 1), (2, number)])
}

fn host_trace(lines: &[Vec<u8>]) -> Vec<u8> {
    let lines: Vec<_> = lines.iter().flat_map(|events| line("thread", 0, events)).collect();
    plane("/host:CPU", &lines, &NAMES, &["_r", "step_num"])
}

/// Steps of 10 ms: 6 of loading and 3 in a collective.
fn job(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let step = |number: u64| {
        let at = number * 10;
        [marker(1, number, at, 10), event(2, at * MS, 6 * MS, &[]), event(3, (at + 7) * MS, 3 * MS, &[])]
            .concat()
    };
    host_trace(&[numbers.into_iter().flat_map(step).collect()])
}

fn summary(trace: &[u8]) -> Summary {
    summarize(Format::XSpace, Cursor::new(trace), None).unwrap()
}

#[test]
fn whole_steps_come_in_runs_with_their_period() {
    let summary = summary(&job([5, 6, 7, 10, 11]));
    assert_eq!(summary.whole_steps(), [5..=7, 10..=11]);
    assert_eq!(summary.step_period(), Some(Duration::from_millis(10)));
}

#[test]
fn the_period_includes_the_time_between_markers() {
    let steps = (0..4).flat_map(|number| marker(1, number, number * 25, 10)).collect();
    assert_eq!(summary(&host_trace(&[steps])).step_period(), Some(Duration::from_millis(25)));
}

#[test]
fn one_step_has_its_own_length_for_a_period() {
    assert_eq!(summary(&job([9])).step_period(), Some(Duration::from_millis(10)));
}

#[test]
fn an_outer_loop_is_not_taken_for_the_steps() {
    let steps = [marker(4, 1, 0, 40), marker(1, 70, 0, 10), marker(1, 71, 10, 10), marker(1, 72, 20, 10)];
    assert_eq!(summary(&host_trace(&[steps.concat()])).whole_steps(), [70..=72]);
}

#[test]
fn threads_that_wait_together_count_once_and_compiler_passes_not_at_all() {
    let waiting = event(3, 2 * MS, 4 * MS, &[]);
    let compiling = event(5, 6 * MS, 4 * MS, &[]);
    let summary = summary(&host_trace(&[marker(1, 0, 0, 10), waiting.clone(), waiting, compiling]));
    assert!(summary.steps[0].wait_ns.abs_diff(4_000_000) < 100_000);
}

#[test]
fn a_long_trace_has_a_small_summary_of_steps_that_its_peers_keep_too() {
    let (one, other) = (summary(&job(0..4000)), summary(&job(7..4010)));
    let numbers = |summary: &Summary| summary.steps.iter().map(|step| step.number).collect::<Vec<_>>();
    let (ours, theirs) = (numbers(&one), numbers(&other));

    assert!(one.to_bytes().len() <= MAX_ENCODING);
    assert_eq!((one.whole_steps(), one.events), (vec![0..=3999], 12_000));
    assert!(ours.iter().filter(|number| theirs.contains(number)).count() > 450);
    assert!((200..313).contains(&ours.iter().filter(|number| *number % 2 == 0).count()));
}

#[test]
fn the_first_step_is_whole_if_its_marker_is_though_the_loop_pauses_between_markers() {
    let markers: Vec<_> = (0..5).flat_map(|step| marker(1, 50 + step, 4 + 10 * step, 8)).collect();
    let op = |step: u64| event(2, (8 + 10 * step) * MS, 3 * MS, &[(3, 0), (4, 7), (5, step)]);
    let lines = [line("python", 0, &markers), line("xla", 0, &Vec::from_iter((0..5).flat_map(op)))].concat();
    let summary =
        summary(&plane("/host:CPU", &lines, &NAMES, &["_r", "step_num", "hlo_op", "program_id", "run_id"]));

    assert_eq!((summary.source(), summary.whole_steps()), (StepSource::ProgramRuns, vec![50..=54]));
}

#[test]
fn of_too_many_runs_the_first_are_read_though_they_lie_on_several_threads() {
    let op = |run: u64| event(2, run * MS, MS / 2, &[(1, 0), (2, 7), (3, run)]);
    let thread = |first: u64| line("thread", 0, &Vec::from_iter((first..60_000).step_by(3).flat_map(op)));
    let lines = [thread(0), thread(1), thread(2)].concat();
    let summary = summary(&plane("/host:CPU", &lines, &NAMES, &["hlo_op", "program_id", "run_id"]));

    assert!((10_000..20_000).contains(&summary.step_count));
    assert!(summary.steps.iter().all(|step| step.period_ns == 1_000_000));
    assert!(summary.warnings[0].contains("later steps were not read"));
}

#[test]
fn the_hooks_events_are_summed_apart_and_change_nothing_else() {
    let names = [
        &NAMES[..],
        &["sliceprof: wait (barrier.py:7)", "sliceprof: CPU", "$time sleep", "sliceprof: sampling begins"],
    ]
    .concat();
    let step = |n: u64| {
        [
            marker(1, n, n * 10, 10),
            event(2, n * 10 * MS, 6 * MS, &[]),
            event(3, (n * 10 + 7) * MS, 3 * MS, &[]),
        ]
    };
    let thread = line("python", 0, &Vec::from_iter((0..10).flat_map(step)).concat());
    // Sampling begins at 50 ms. A call kept the GIL from 60 to 70 ms, and its frame was seen until 80, in two pieces.
    let sampled = [
        event(9, 50 * MS, 1, &[]),
        event(7, 50 * MS, 50 * MS, &[(4, 9)]),
        event(6, 70 * MS, 5 * MS, &[(3, 10_000_000)]),
        event(6, 75 * MS, 5 * MS, &[]),
        event(8, 0, 100 * MS, &[]),
    ];
    let of = |lines: &[u8]| {
        summary(&plane("/host:CPU", lines, &names, &["_r", "step_num", "began_late_ns", "run_queue_ns"]))
    };
    let (plain, hooked) =
        (of(&thread), of(&[thread.clone(), line("sliceprof", 0, &sampled.concat())].concat()));

    let [sample] = &hooked.samples[..] else { panic!("{:?}", hooked.samples) };
    assert_eq!((sample.name.as_str(), sample.ns_per_step), ("wait (barrier.py:7)", 4_000_000));
    let delays = CpuDelays { measured_ns: 50_000_000, run_queue_ns: Some(9), ..CpuDelays::default() };
    assert_eq!(hooked.cpu_delays, Some(delays));
    assert_eq!(Summary { samples: Vec::new(), cpu_delays: None, events: plain.events, ..hooked }, plain);
}
