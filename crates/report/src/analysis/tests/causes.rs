//! Causes that come from what the hook adds to a trace.

use sliceprof_trace::summary::{CpuDelays, Device};

use super::*;

/// Each name with its milliseconds a step, all of them with the devices idle. Callers come first.
fn costs(times: &[(&str, u64)]) -> Vec<Cost> {
    let cost = |(depth, (name, ms)): (u32, &(&str, u64))| Cost {
        name: (*name).into(),
        category: CostCategory::StepThread.into(),
        ns_per_step: ms * 1_000_000,
        idle_ns_per_step: ms * 1_000_000,
        longest_idle_ns: ms * 1_000_000,
        depth,
        ..Cost::default()
    };
    (0..).zip(times).map(cost).collect()
}

/// A job whose host 2 needs 50 ms more a step, and has these events and samples.
fn sampled(events: &[(&str, u64)], own: &[(&str, u64)], peers: &[(&str, u64)]) -> Vec<Host> {
    let mut hosts = job(4, 10, |host, _| only(host == 2, 50.0));
    for (index, host) in hosts.iter_mut().enumerate() {
        host.summary.costs = costs(if index == 2 { events } else { &[] });
        host.summary.samples = costs(if index == 2 { own } else { peers });
    }
    hosts
}

fn cause(events: &[(&str, u64)], own: &[(&str, u64)], peers: &[(&str, u64)]) -> String {
    analysis(&sampled(events, own, peers)).findings.remove(0).cause
}

#[test]
fn the_cause_is_the_innermost_line_of_the_jobs_own_that_its_peers_do_not_share() {
    let own =
        [("main (t.py:9)", 52), ("save (t.py:4)", 51), ("write (orbax/io.py:1)", 50), ("log (t.py:7)", 45)];
    assert_eq!(cause(&[], &own, &[("log (t.py:7)", 45)]), "save (t.py:4)");
    assert_eq!(cause(&[], &[("main (t.py:9)", 47), ("save (t.py:4)", 50)], &[]), "save (t.py:4)");
    assert_eq!(cause(&[], &own[2..], &[("log (t.py:7)", 45)]), "write (orbax/io.py:1)");
    assert_eq!(cause(&[], &own[3..], &[("log (t.py:7)", 45)]), UNANNOTATED);
}

#[test]
fn a_function_that_loses_time_on_several_lines_is_named_by_its_worst() {
    let own = [("main (t.py:9)", 51), ("load (t.py:1)", 15), ("load (t.py:2)", 20), ("load (t.py:3)", 15)];
    assert_eq!(cause(&[], &own, &[]), "load (t.py:2)");
}

#[test]
fn samples_replace_a_wait_or_a_stage_of_the_compiler_but_no_annotation() {
    let own = [("stats (t.py:4)", 50), ("compilation of f", 48)];
    assert_eq!(cause(&[("my_stats", 50)], &own, &[]), "my_stats");
    assert_eq!(cause(&[("backend_compile", 45)], &own, &[]), "compilation of f at stats (t.py:4)");
    assert_eq!(cause(&[("np.asarray(jax.Array)", 50)], &own[..1], &[]), "stats (t.py:4)");
    assert_eq!(cause(&[("PjitFunction(step)", 50)], &own[..1], &[]), "stats (t.py:4)");
    assert_eq!(cause(&[("DevicePut", 50)], &own[..1], &[]), "DevicePut");
}

#[test]
fn a_frame_that_was_seen_only_after_the_gil_was_kept_is_named_with_that_doubt() {
    let own = [("parse (t.py:4)", 50), ("a call that keeps the GIL", 50), ("garbage collection", 45)];
    assert_eq!(cause(&[], &own[..2], &[]), "a call that keeps the GIL at or before parse (t.py:4)");
    assert_eq!(cause(&[], &own, &[]), "garbage collection at parse (t.py:4)");
}

#[test]
fn a_collection_explains_slow_ops_on_a_cpu_and_not_on_an_accelerator() {
    let cause = |device: Device| {
        let mut hosts = sampled(&[], &[("garbage collection", 50)], &[]);
        hosts[2].summary.steps.iter_mut().for_each(|step| step.compute_ns += 50_000_000);
        hosts[2].summary.set_device(device);
        analysis(&hosts).findings.remove(0).cause
    };
    assert_eq!([Device::Cpu, Device::Tpu].map(cause), ["garbage collection", "device compute"]);
}

#[test]
fn a_cpu_delay_is_told_only_where_it_sets_the_host_apart() {
    // Throttled, queued and running, in hundredths of the time.
    let line = |own: [u64; 3], peers: [u64; 3]| {
        let mut hosts = sampled(&[], &[], &[]);
        for (index, host) in hosts.iter_mut().enumerate() {
            let [throttled_ns, run_queue_ns, running_ns] = if index == 2 { own } else { peers }.map(Some);
            host.summary.cpu_delays =
                Some(CpuDelays { measured_ns: 100, throttled_ns, run_queue_ns, running_ns });
        }
        finding(&hosts).split_once("host time.").unwrap().1.to_owned()
    };
    assert_eq!(
        line([25, 25, 10], [0, 1, 10]),
        " Its CPU limit throttles it for 38.0 ms a step (peers: 0 ms)."
    );
    assert_eq!(
        line([0, 25, 10], [0, 1, 10]),
        " It waits for a free CPU for 38.0 ms a step (peers: 1.52 ms)."
    );
    // Its peers have as much; it only works more; it is too little to matter.
    assert_eq!(line([25, 25, 10], [20, 20, 10]), "");
    assert_eq!(line([0, 20, 60], [0, 1, 3]), "");
    assert_eq!(line([2, 2, 1], [0, 0, 1]), "");
}

#[test]
fn behind_an_unannotated_barrier_the_samples_name_the_late_host_and_without_them_it_cannot_be_told() {
    let mut hosts = job(4, 20, |_, _| 50.0);
    hosts.iter_mut().for_each(|host| host.summary.costs.clear());
    assert!(
        analysis(&hosts).notes[0].starts_with("Cannot tell whether a host is slow as well: hosts that wait")
    );

    for (index, host) in hosts.iter_mut().enumerate() {
        host.summary.samples = costs(&[(if index == 2 { "load (t.py:1)" } else { "barrier (t.py:5)" }, 50)]);
    }
    let first = analysis(&hosts).findings.remove(0);
    assert_eq!((first.kind, &*first.hosts[0], &*first.cause), (FindingKind::SlowHost, "w2", "load (t.py:1)"));
}

#[test]
fn ranks_that_take_turns_for_want_of_cores_are_told_so() {
    let cause = |run_queue_ns| {
        let mut hosts = job(4, 30, |host, step| only(step % 4 == host, 40.0));
        for host in &mut hosts {
            host.summary.cpu_delays =
                Some(CpuDelays { measured_ns: 100, throttled_ns: None, run_queue_ns, running_ns: Some(30) });
        }
        analysis(&hosts).findings.remove(0).cause
    };
    assert_eq!([Some(40), Some(2)].map(cause), ["the wait for a free CPU", UNANNOTATED]);
}
