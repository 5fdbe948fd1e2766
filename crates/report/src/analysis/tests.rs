use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sliceprof_trace::summary::{self, Cost, CostCategory, Marker, Step, StepSource, Summary};

use super::*;

mod causes;
mod gains;

fn analysis(hosts: &[Host]) -> Analysis<'_> {
    Analysis::of(hosts, &Job::default(), &Hints::default())
}

fn finding(hosts: &[Host]) -> String {
    analysis(hosts).line
}

fn kinds(hosts: &[Host]) -> Vec<(FindingKind, String)> {
    analysis(hosts).findings.into_iter().map(|finding| (finding.kind, finding.hosts.join(" "))).collect()
}

/// A synchronous job: each step lasts as long as its slowest host needs, and the others wait.
/// A host needs 100 ms, and what `late` gives for that host and step, which it spends loading.
fn job(hosts: usize, steps: usize, mut late: impl FnMut(usize, usize) -> f64) -> Vec<Host> {
    let ns = |ms: f64| (ms * 1e6) as u64;
    let late: Vec<Vec<_>> =
        (0..steps).map(|step| (0..hosts).map(|host| ns(late(host, step))).collect()).collect();
    let periods: Vec<_> = late.iter().map(|late| ns(102.0) + late.iter().max().unwrap()).collect();
    let host = |host: usize| {
        let mut end_ns = 0;
        let step = |(step, &period_ns): (usize, &u64)| {
            end_ns += period_ns as i64;
            let wait_ns = period_ns - ns(100.0) - late[step][host];
            let step = Step::between(100 + step as i64, end_ns - period_ns as i64, end_ns);
            Step { wait_ns, compute_ns: ns(98.0), ..step }
        };
        let loading = ns(2.0) + late.iter().map(|late| late[host]).sum::<u64>() / steps as u64;
        let summary = Summary {
            steps: periods.iter().enumerate().map(step).collect(),
            costs: vec![Cost {
                name: "load_batch".into(),
                category: CostCategory::StepThread.into(),
                ns_per_step: loading,
                idle_ns_per_step: loading,
                longest_idle_ns: loading,
                ..Cost::default()
            }],
            numbered: true,
            collective_ns: Some(1),
            source: Some(StepSource::ProgramRuns.into()),
            marker: Some(Marker { name: "train".into(), line_id: 0 }),
            loop_stats: Some(summary::LoopStats {
                has_numbers: true,
                until_ns: end_ns,
                active_until_ns: end_ns,
                ..Default::default()
            }),
            ..Summary::default()
        };
        Host { name: format!("w{host}"), slice: Some((host * 2 / hosts) as u32), summary, ..Host::default() }
    };
    (0..hosts).map(host).collect()
}

#[test]
fn a_job_whose_program_is_only_a_collective_is_host_bound_and_not_healthy() {
    let mut hosts = job(3, 7, |_, _| 0.0);
    hosts.iter_mut().flat_map(|host| &mut host.summary.steps).for_each(|step| step.compute_ns = 0);

    assert_eq!(kinds(&hosts), [(FindingKind::HostBound, String::new())]);
}

/// Mostly a fraction of a millisecond, with a tail that has no variance, as on a busy machine.
fn jitter(seed: u64) -> impl FnMut() -> f64 {
    let mut random = StdRng::seed_from_u64(seed);
    move || random.random_range(1e-4..1.0_f64).powf(-0.6) - 1.0
}

/// The hosts that are named for being late again and again.
fn slow(hosts: &[Host]) -> Vec<(String, f64)> {
    let mut stragglers = analysis(hosts).stragglers;
    // The jitter's tail holds true pauses.
    stragglers.retain(|slow| slow.slow_steps > 1);
    stragglers.into_iter().map(|slow| (slow.host, slow.lost_ms_per_step.round())).collect()
}

fn only(condition: bool, ms: f64) -> f64 {
    if condition { ms } else { 0.0 }
}

#[test]
fn the_finding_names_the_host_the_loss_and_the_cause() {
    assert_eq!(
        finding(&job(4, 10, |host, _| only(host == 2, 30.0))),
        "w2 holds the job up by 30.0 ms of every 132 ms step (23%): load_batch takes 32.0 ms there, 2.00 ms on its peers."
    );
}

#[test]
fn two_slow_hosts_are_both_named_even_among_three_or_four() {
    for hosts in [3, 4, 64] {
        let job = job(hosts, 10, |host, _| only(host == 0, 15.0) + only(host == 2, 30.0));
        assert_eq!(slow(&job), [("w2".into(), 30.0), ("w0".into(), 15.0)]);
    }
}

#[test]
fn a_host_that_is_slow_on_some_steps_costs_their_average() {
    for (slow_of_five, lost) in [(1, 10.0), (2, 20.0), (3, 30.0), (4, 40.0)] {
        let job = job(4, 20, |host, step| only(host == 1 && step % 5 < slow_of_five, 50.0));
        assert_eq!(slow(&job), [("w1".into(), lost)]);
        assert!(finding(&job).contains(&format!("on {} of 20 steps", 4 * slow_of_five)));
        assert_eq!(
            kinds(&job),
            [(if slow_of_five > 2 { FindingKind::SlowHost } else { FindingKind::Pause }, "w1".into())]
        );
    }
}

#[test]
fn half_of_2304_hosts_are_named_as_their_slice() {
    let mut jitter = jitter(1);
    let job = job(2304, 12, |host, _| only(host >= 1152, 25.0) + jitter() / 10.0);
    assert!(finding(&job).starts_with("Slice 1 (1152 hosts, worst w"), "{}", finding(&job));
}

#[test]
fn a_pause_of_every_host_blames_nobody() {
    assert_eq!(
        kinds(&job(4, 20, |_, step| only(step % 4 == 0, 80.0))),
        [(FindingKind::HostBound, String::new())]
    );
}

#[test]
fn one_long_step_is_a_pause_with_its_host_step_and_length() {
    let job = job(4, 20, |host, step| only((host, step) == (3, 7), 500.0));
    assert!(
        finding(&job).starts_with("w3 pauses the job for 500 ms at step 107 (20% of the time)"),
        "{}",
        finding(&job)
    );
}

#[test]
fn behind_an_unannotated_barrier_the_host_whose_batch_comes_last_is_slow_unless_its_peers_set_their_own_pace()
{
    let slow_with = |self_paced: &[usize]| {
        let mut job = job(4, 20, |_, _| 70.0);
        for (index, host) in job.iter_mut().enumerate() {
            let loop_stats = host.summary.loop_stats.as_mut().unwrap();
            loop_stats.self_paced = self_paced.contains(&index);
            loop_stats.batch_lead_ns = Some(if index == 2 { 1_000_000 } else { 71_000_000 });
        }
        slow(&job)
    };
    // A starved host does set its own pace, and one that waits for it can seem to.
    assert_eq!(slow_with(&[1, 2]), [("w2".into(), 70.0)]);
    assert_eq!(slow_with(&[0, 1]), []);
}

#[test]
fn a_pause_behind_an_unannotated_barrier_is_that_of_the_one_host_whose_marker_is_late() {
    let late = |hosts: &[usize]| {
        let mut job = job(4, 20, |_, step| only(step == 7, 500.0));
        for host in hosts {
            let summary = &mut job[*host].summary;
            let start = summary::LateStart { begin_ns: summary.steps[7].begin_ns(), delay_ns: 500_000_000 };
            summary.loop_stats.as_mut().unwrap().late_starts.push(start);
        }
        kinds(&job)
    };
    assert_eq!(late(&[2]), [(FindingKind::Pause, "w2".into())]);
    assert_eq!(late(&[0, 1, 2, 3]), [(FindingKind::HostBound, String::new())]);
}

#[test]
fn hosts_that_take_turns_are_not_named() {
    for (hosts, every) in [(3, 5), (4, 1), (64, 2)] {
        let job = job(hosts, 30, |host, step| only(step % every == 0 && step / every % hosts == host, 150.0));
        assert_eq!(kinds(&job), [(FindingKind::RotatingPauses, String::new())]);
        assert!((analysis(&job).findings[0].lost_ms_per_step - 150.0 / every as f64).abs() < 1.0);
    }
}

#[test]
fn a_job_may_have_several_findings_whose_shares_do_not_overlap() {
    let job = job(4, 20, |host, step| only(host == 1, 30.0) + only((host, step) == (2, 9), 2030.0));
    let shares: Vec<_> = analysis(&job).findings.iter().map(|finding| finding.share).collect();

    assert_eq!(kinds(&job), [(FindingKind::Pause, "w2".into()), (FindingKind::SlowHost, "w1".into())]);
    assert!(
        (shares[0] - 2000.0 / 4640.0).abs() < 0.01 && (shares[1] - 570.0 / 4640.0).abs() < 0.001,
        "{shares:?}"
    );
    assert!(finding(&job).ends_with("Also: w1 holds the job up by 28.5 ms a step (12%)."));
}

#[test]
fn the_loss_is_no_more_than_the_other_hosts_loops_allow() {
    let mut job = job(4, 10, |host, _| only(host == 2, 50.0));
    job.iter_mut().for_each(|host| host.summary.loop_stats.as_mut().unwrap().host_need_ns = 132_000_000);
    assert_eq!(slow(&job), [("w2".into(), 20.0)]);
}

#[test]
fn an_unread_host_or_an_unaccounted_window_is_not_healthy() {
    let hosts = job(4, 20, |_, _| 0.0);
    let verdict = |unread: &[&str], ms| {
        let job = Job {
            unread: unread.iter().map(|name| (*name).into()).collect(),
            window: Some(Duration::from_millis(ms)),
            ..Job::default()
        };
        Analysis::of(&hosts, &job, &Hints::default()).verdict
    };
    assert_eq!(verdict(&[], 2100), Verdict::Healthy);
    assert_eq!(verdict(&["w4"], 2100), Verdict::Inconclusive);
    assert_eq!(verdict(&[], 3000), Verdict::Inconclusive);
    assert_eq!(verdict(&[], 6000), Verdict::Stalled);
}

#[test]
fn a_trace_that_ends_before_its_window_shows_no_silence() {
    let line = |recorded_ms: [u64; 4], was_stopped_on_a_host| {
        let mut hosts = job(4, 20, |_, _| 0.0);
        for (host, ms) in hosts.iter_mut().zip(recorded_ms) {
            host.summary.loop_stats.as_mut().unwrap().recorded_ns = ms * 1_000_000;
        }
        let job = Job { window: Some(Duration::from_secs(60)), was_stopped_on_a_host, ..Job::default() };
        Analysis::of(&hosts, &job, &Hints::default()).line
    };
    assert!(line([60_000; 4], false).starts_with("Steps of 102 ms had stopped after step 119"));
    assert!(line([2100; 4], false).starts_with("No straggler"));
    // A TPU's profiler takes seconds to stop, and its trace counts them.
    assert!(line([6000; 4], true).starts_with("Cannot tell"));
    assert!(line([60_000, 2100, 60_000, 60_000], true).contains("the trace of w1 ends early"));
}

#[test]
fn noise_alone_raises_under_one_alarm_in_a_hundred() {
    for (hosts, steps) in [(2, 50), (4, 5), (4, 100), (32, 4), (32, 30)] {
        let mut jitter = jitter(2);
        let alarms = (0..300).filter(|_| !slow(&job(hosts, steps, |_, _| jitter())).is_empty()).count();
        assert!(alarms < 3, "{alarms} of 300 at {hosts} hosts and {steps} steps");
    }
}

#[test]
fn a_tenth_of_a_step_is_found_through_the_same_noise() {
    let mut jitter = jitter(3);
    for run in 0..100 {
        let found = slow(&job(8, 30, |host, _| only(host == run % 8, 10.0) + jitter()));
        assert!(matches!(&found[..], [(host, 9.0..=11.0)] if *host == format!("w{}", run % 8)), "{found:?}");
    }
}

#[test]
fn too_few_steps_or_too_much_noise_is_not_called_healthy() {
    let mut jitter = jitter(4);
    assert_ne!(analysis(&job(4, 6, |_, _| 60.0 * jitter())).verdict, Verdict::Healthy);
    for job in [job(4, 2, |host, _| only(host == 1, 50.0)), job(1, 9, |_, _| 0.0), vec![]] {
        assert!(finding(&job).starts_with("Cannot tell"), "{}", finding(&job));
    }
}

#[test]
fn a_host_whose_collectives_went_unrecorded_is_not_blamed() {
    let mut job = job(4, 10, |host, _| only(host == 3, 3.0));
    let summary = &mut job[0].summary;
    summary.collective_ns = None;
    summary.steps.iter_mut().for_each(|step| step.wait_ns = 0);
    assert!(finding(&job).starts_with("Cannot tell whether a host is slow: w0 lacks"), "{}", finding(&job));
}

#[test]
fn steps_without_shared_numbers_are_matched_by_time() {
    let mut job = job(4, 20, |host, step| only(host == 1, 20.0) + (step % 3 * 30) as f64);
    for (missed, host) in job.iter_mut().enumerate() {
        let summary = &mut host.summary;
        summary.numbered = false;
        summary.steps.drain(..missed);
        summary.steps.iter_mut().zip(0..).for_each(|(step, number)| step.number = number);
    }
    assert_eq!(slow(&job), [("w1".into(), 20.0)]);
    assert_eq!(analysis(&job).grid.numbers.len(), 17);
}
