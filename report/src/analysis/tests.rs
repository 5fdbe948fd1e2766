use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::summary::{Cost, Facts, Place, Step};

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
            Step {
                number: 100 + step as i64,
                end_ns,
                length_ns: period_ns,
                period_ns,
                wait_ns,
                compute_ns: ns(80.0),
            }
        };
        let loading = ns(20.0) + late.iter().map(|late| late[host]).sum::<u64>() / steps as u64;
        let facts = Facts {
            steps: periods.iter().enumerate().map(step).collect(),
            costs: vec![Cost {
                name: "load_batch".into(),
                place: Place::StepThread.into(),
                ns_per_step: loading,
            }],
            numbered: true,
            collective_ns: Some(1),
            ops_until_ns: i64::MAX,
            ..Facts::default()
        };
        Host {
            name: format!("w{host}"),
            rank: None,
            shift_ns: 0,
            slice: Some((host * 2 / hosts) as u32),
            summary: Summary::new(facts),
        }
    };
    (0..hosts).map(host).collect()
}

/// Mostly a fraction of a millisecond, with a tail that has no variance, as on a busy machine.
fn jitter(seed: u64) -> impl FnMut() -> f64 {
    let mut random = StdRng::seed_from_u64(seed);
    move || random.random_range(1e-4..1.0_f64).powf(-0.6) - 1.0
}

fn slow(hosts: &[Host]) -> Vec<(String, f64)> {
    let stragglers = Analysis::of(hosts, &[]).stragglers;
    stragglers.into_iter().map(|slow| (slow.host, slow.lost_ms_per_step.round())).collect()
}

fn only(condition: bool, ms: f64) -> f64 {
    if condition { ms } else { 0.0 }
}

#[test]
fn the_finding_names_the_host_the_loss_and_the_cause() {
    assert_eq!(
        finding(&job(4, 10, |host, _| only(host == 2, 30.0))),
        "w2 holds the job up by 30.0 ms of every 132 ms step (23%): load_batch takes 50.0 ms there, 20.0 ms on its peers."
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
    }
}

#[test]
fn half_of_2304_hosts_are_named_as_their_slice() {
    let mut jitter = jitter(1);
    let job = job(2304, 12, |host, _| only(host >= 1152, 25.0) + jitter() / 10.0);
    assert!(finding(&job).starts_with("Slice 1 (1152 hosts, worst w"), "{}", finding(&job));
}

#[test]
fn a_pause_of_every_host_or_one_bad_step_blames_nobody() {
    for job in [
        job(4, 20, |_, step| only(step % 4 == 0, 80.0)),
        job(4, 20, |host, step| only(host + step == 0, 500.0)),
    ] {
        assert_eq!(Analysis::of(&job, &[]).verdict, Verdict::Healthy);
    }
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
    for job in [
        job(4, 2, |host, _| only(host == 1, 50.0)),
        job(4, 6, |_, _| 60.0 * jitter()),
        job(1, 9, |_, _| 0.0),
        vec![],
    ] {
        assert!(finding(&job).starts_with("Cannot tell"), "{}", finding(&job));
    }
}

#[test]
fn a_host_whose_collectives_went_unrecorded_is_not_blamed() {
    let mut job = job(4, 10, |host, _| only(host == 3, 3.0));
    let facts = &mut job[0].summary.facts;
    facts.collective_ns = None;
    facts.steps.iter_mut().for_each(|step| step.wait_ns = 0);
    assert!(finding(&job).starts_with("No straggler: 3 of 4 hosts"), "{}", finding(&job));
}

#[test]
fn steps_without_shared_numbers_are_matched_by_time() {
    let mut job = job(4, 20, |host, step| only(host == 1, 20.0) + (step % 3 * 30) as f64);
    for (missed, host) in job.iter_mut().enumerate() {
        let facts = &mut host.summary.facts;
        facts.numbered = false;
        facts.steps.drain(..missed);
        facts.steps.iter_mut().zip(0..).for_each(|(step, number)| step.number = number);
    }
    assert_eq!(slow(&job), [("w1".into(), 20.0)]);
    assert_eq!(Analysis::of(&job, &[]).grid.numbers.len(), 17);
}
