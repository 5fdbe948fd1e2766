use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Args, open, scan};
use crate::Error;
use crate::summary::{self, Device, Summary};

fn span(category: &str, name: &str, (pid, tid): (u32, u32), start_us: u64, us: u64, args: &str) -> String {
    format!(
        r#"{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid}, "ts": {start_us}, "dur": {us}, "args": {{{args}}}}}"#
    )
}

fn trace(events: &[String]) -> String {
    let head = r#""distributedInfo": {"rank": 3, "world_size": 8}"#;
    format!("{{{head}, \"traceEvents\": [\n{}\n], \"baseTimeNanoseconds\": 1000000000}}", events.join(",\n"))
}

fn summary(json: impl AsRef<[u8]>) -> Result<Summary, Error> {
    let (mut trace, contents) = open(json.as_ref(), Args::Needed)?;
    Ok(summary::build(&mut trace, &contents, None)?.0)
}

/// Steps of 100 ms: 20 of input, 50 of an op, and a collective of 40 that begins 10 before the op ends.
fn on_gloo(steps: u64) -> Vec<String> {
    let step = |n: u64| {
        let at = |ms: u64| 1000 * (1 + 100 * n + ms);
        [
            span("user_annotation", &format!("ProfilerStep#{}", n + 7), (9, 9), at(0), 100_000, ""),
            span("user_annotation", "sliceprof: read (data.py:12)", (9, 11), at(0), 20_000, ""),
            span("cpu_op", "aten::linear", (9, 9), at(20), 50_000, ""),
            span("cpu_op", "aten::addmm", (9, 9), at(21), 48_000, ""),
            span("user_annotation", "gloo:all_reduce", (9, 10), at(60), 40_000, ""),
        ]
    };
    (0..steps).flat_map(step).collect()
}

fn parts_ms(summary: &Summary) -> Vec<[u64; 3]> {
    let parts = summary.steps.iter().map(|step| [step.period_ns, step.compute_ns, step.wait_ns]);
    parts.map(|parts| parts.map(|ns| (ns + 500_000) / 1_000_000)).collect()
}

#[test]
fn a_step_on_the_cpu_waits_only_for_the_part_of_a_collective_that_no_op_hides() {
    let json = trace(&on_gloo(4));
    let found = summary(&json).unwrap();
    assert_eq!((found.device(), found.rank, found.whole_steps()), (Device::Cpu, Some(3), vec![7..=10]));
    assert_eq!(parts_ms(&found), [[100, 50, 30]; 4]);
    assert_eq!(
        (&*found.samples[0].name, found.samples[0].idle_ns_per_step),
        ("read (data.py:12)", 20_000_000)
    );
    let info = scan(json.as_bytes()).unwrap();
    assert_eq!(
        (info.events, info.start.unwrap().0, info.stop.unwrap().0),
        (16, 1_001_000_000, 1_401_000_000)
    );
}

#[test]
fn a_last_marker_with_nothing_in_it_is_no_step() {
    let stub = span("user_annotation", "ProfilerStep#10", (9, 9), 301_000, 40, "");
    assert_eq!(summary(trace(&[on_gloo(3), vec![stub]].concat())).unwrap().whole_steps(), [7..=9]);
}

#[test]
fn a_step_ends_with_the_kernels_that_it_launched_in_the_words_of_any_year() {
    for [marker, runtime, kernel] in
        [["Operator", "Runtime", "Kernel"], ["user_annotation", "cuda_runtime", "kernel"]]
    {
        // The host takes 10 ms for a step, and the GPU 50.
        let step = |n: u64| {
            let launch = format!(r#""correlation": {}"#, 100 + n);
            [
                span(marker, &format!("ProfilerStep#{n}"), (9, 9), 1000 + 10_000 * n, 10_000, ""),
                span(runtime, "cudaLaunchKernel", (9, 9), 1000 + 10_000 * n, 5, &launch),
                span(kernel, "gemm", (0, 7), 1000 + 50_000 * n, 50_000, &launch)
                    .replace(": 7,", ": \"stream 7\","),
            ]
        };
        let found = summary(trace(&Vec::from_iter((0..4).flat_map(step)))).unwrap();
        assert_eq!((found.device(), parts_ms(&found)), (Device::Gpu, vec![[50, 50, 0]; 4]));
    }
}

#[test]
fn without_a_schedule_the_optimizer_ends_each_step() {
    let events = on_gloo(4).into_iter().map(|event| match event.split_once("ProfilerStep#") {
        Some((before, after)) => {
            format!("{before}Optimizer.step#SGD.step{}", after.trim_start_matches(char::is_numeric))
        }
        None => event,
    });
    let found = summary(trace(&Vec::from_iter(events))).unwrap();
    assert_eq!((found.numbered, parts_ms(&found)), (false, vec![[100, 50, 30]; 3]));
}

#[test]
fn ranks_that_do_unequal_work_have_different_roles_only_in_a_pipeline() {
    let role = |layers: u64, exchange: &str| {
        let ops = (0..layers).map(|layer| span("cpu_op", "aten::relu", (9, 9), 2000 + 10 * layer, 5, ""));
        let events =
            [on_gloo(1), ops.collect(), vec![span("user_annotation", exchange, (9, 9), 5000, 5, "")]];
        summary(trace(&events.concat())).unwrap().role.point_to_point
    };
    assert_eq!(role(3, "gloo:all_reduce"), role(4, "gloo:all_reduce"));
    assert_ne!(role(3, "gloo:send"), role(4, "gloo:send"));
}

#[test]
fn the_order_of_more_events_than_are_sorted_in_memory_has_no_effect() {
    let mut events = on_gloo(8000);
    let in_order = summary(trace(&events)).unwrap();
    events.reverse();
    let reversed = summary(trace(&events)).unwrap();
    assert_eq!((in_order.events, in_order.step_count), (40_000, 8000));
    assert_eq!((reversed.steps, reversed.costs), (in_order.steps, in_order.costs));
}

#[test]
fn a_writers_slips_cost_at_most_the_event_that_has_them() {
    let (json, clean) = (trace(&on_gloo(3)), summary(trace(&on_gloo(3))).unwrap());
    assert_eq!(summary(format!("\u{feff}{}", json.replace("\n]", ",\n]"))).unwrap(), clean);

    let bad_utf8: Vec<_> =
        json.replace("addmm", "add?m").bytes().map(|byte| if byte == b'?' { 0xff } else { byte }).collect();
    assert_eq!(summary(bad_utf8).unwrap().steps, clean.steps);

    let odd_args = json.replace(r#""args": {}"#, r#""args": {"desc": , "rate": nan, "path": "C:\dir",}"#);
    assert_eq!(summary(odd_args).unwrap(), clean);

    let unescaped = summary(json.replacen("addmm", "add\"mm", 1)).unwrap();
    assert_eq!((unescaped.events, &unescaped.steps), (clean.events - 1, &clean.steps));
    assert_eq!(unescaped.warnings, ["events that are not valid JSON were left out: 1"]);
}

#[test]
fn a_trace_that_is_cut_short_anywhere_is_refused() {
    let json = trace(&on_gloo(1));
    for length in 0..json.len() {
        assert!(matches!(summary(&json[..length]), Err(Error::Corrupt { .. })), "{length}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_trace_is_read_or_refused_without_a_panic(
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(
            &["\"", "{", "}", "]", ",", "-", "é", "\\", "9999999999999", "e300", "\n"][..])), 1..6),
    ) {
        let mut json = trace(&on_gloo(2)).into_bytes();
        for (place, text) in damage {
            let at = place.index(json.len());
            json.splice(at..at, text.bytes());
        }
        if let Ok(found) = summary(json) {
            prop_assert_eq!(Summary::from_bytes(&found.to_bytes()), Some(found));
        }
    }
}
