//! Scripted ranks, through real meters into a real ledger.

mod script;

use std::time::Duration;

use self::script::{Job, Turn};
use super::*;

const SECOND: Duration = Duration::from_secs(1);
const STEP: Turn = Turn { device_ms: 100, host: None };

fn with_host(ms: u64, rank: u32, cause: Cause, place: &'static str) -> Turn {
    Turn { host: Some((ms, Some(rank), cause, place)), ..STEP }
}

fn hang_on(rank: u32) -> Result<Diagnosis, String> {
    Ok(Diagnosis::new(true, &[rank], "read (data.py:7)"))
}

fn kinds(status: &JobStatus) -> Vec<(IncidentKind, Vec<u32>, bool)> {
    status.incidents.iter().map(|it| (it.kind, it.ranks.clone(), it.is_ongoing)).collect()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "{found} is not within {tolerance} of {expected}");
}

#[test]
fn the_pace_is_right_from_a_millisecond_to_a_minute_and_a_healthy_job_has_nothing_to_say() {
    for (device_ms, steps) in [(1, 20_000), (51, 400), (6_600, 10), (60_000, 5)] {
        let mut job = Job::start(2);
        job.stall_after = 100 * SECOND;
        job.run(steps, Turn { device_ms, host: None });

        let status = job.status();
        assert_near(
            status.ranks[1].step_time.unwrap().as_secs_f64() * 1e3,
            device_ms as f64,
            device_ms as f64 * 0.01,
        );
        assert_eq!((status.phase, kinds(&status), status.findings), (Some(Phase::Training), vec![], vec![]));
        assert_eq!(job.stacks_asked, 0);
    }
}

#[test]
fn every_second_has_one_owner_and_chores_are_no_part_of_the_pace() {
    let mut job = Job::start(2);
    job.hold(6 * SECOND, None, Cause::Compilation, "compiling in main");
    for _ in 0..5 {
        job.run(100, with_host(20, 1, Cause::Input, "read"));
        job.run(1, with_host(2000, 0, Cause::Checkpoint, "save"));
    }
    job.run(20, with_host(20, 1, Cause::Input, "read"));

    let status = job.status();
    assert_near(status.goodput.total(), job.now.since(status.attempts[0].began).as_secs_f64(), 0.6);
    for (cause, seconds) in
        [(Cause::Startup, 3.0), (Cause::Compilation, 6.0), (Cause::Input, 10.4), (Cause::Checkpoint, 10.0)]
    {
        assert_near(status.goodput.of(cause), seconds, 0.7);
    }
    assert_near(status.ranks[0].step_time.unwrap().as_secs_f64(), 0.12, 0.002);
    assert_eq!(kinds(&status)[..4], [(); 4].map(|()| (IncidentKind::Pause, vec![0], false)));
}

#[test]
fn a_rank_that_has_starved_from_the_start_is_found_with_no_capture() {
    let mut job = Job::start(4);
    job.run(200, with_host(200, 1, Cause::Input, "read (data.py:7)"));

    let [found] = &job.status().findings[..] else { panic!("{:?}", job.status().findings) };
    assert_eq!(
        (found.kind, &found.ranks[..], &found.cause[..]),
        (FindingKind::SlowHost, &[1][..], "read (data.py:7)")
    );
    assert_near(found.share, 0.67, 0.02);
    assert_eq!(kinds(&job.status()), []);
}

#[test]
fn a_slowdown_lasts_as_long_as_its_fault_even_through_a_restart_of_the_coordinator() {
    let mut job = Job::start(2);
    job.run(100, STEP);
    job.run(50, with_host(400, 1, Cause::Stalled, "stopped"));
    job.restart_coordinator();
    job.run(50, with_host(400, 1, Cause::Stalled, "stopped"));
    assert_eq!(kinds(&job.status()), [(IncidentKind::Slowdown, vec![1], true)]);

    job.run(100, STEP);
    let status = job.status();
    assert_eq!(
        (kinds(&status), &status.incidents[0].cause[..]),
        (vec![(IncidentKind::Slowdown, vec![1], false)], "stopped")
    );
    assert_near(status.incidents[0].duration.as_secs_f64(), 50.0, 1.5);

    job.run(20, Turn { device_ms: 400, host: None });
    assert_eq!(
        (job.slowdowns, kinds(&job.status()).pop()),
        (2, Some((IncidentKind::Slowdown, vec![], true)))
    );
}

#[test]
fn a_capture_that_blames_nobody_erases_neither_the_culprit_nor_the_figures_of_a_slowdown() {
    let captured = |slow: Turn| {
        let mut job = Job::start(2);
        job.run(100, STEP);
        job.run(20, slow);
        // The capture ends after the next attempt has begun.
        job.end(&[0, 1], EndKind::Stopped);
        job.hold(2 * SECOND, None, Cause::Training, "");
        job.restart_ranks(2);
        job.run(20, STEP);
        let began = job.status().incidents[0].time;
        job.ledger.slowdown_captured(began, "id", Some(Diagnosis::new(false, &[], "No straggler.")));
        job.status().incidents.remove(0)
    };

    let on_host = captured(with_host(400, 1, Cause::Input, "read"));
    assert_eq!((&on_host.ranks[..], &on_host.cause[..]), (&[1][..], "read"));
    let on_devices = captured(Turn { device_ms: 400, host: None }).cause;
    assert!(on_devices.starts_with("No straggler; slow steps: "), "{on_devices}");
}

#[test]
fn ranks_beyond_those_that_are_kept_are_counted_right_or_not_at_all() {
    let mut ledger = Ledger::default();
    for rank in 0..100 {
        let mut report =
            Report { process: rank.into(), stage: Stage::Rank { rank, size: 100 }, ..Report::default() };
        (report.reading.recent.span, report.reading.recent.share) =
            (60 * SECOND, if rank < 40 { 0.5 } else { 0.0 });
        ledger.report(RefInstant(0), "agent", "host", report);
    }

    let found = ledger.findings(RefInstant(0), SECOND).remove(0);
    assert!(found.summary.ends_with("So do 39 more ranks."), "{}", found.summary);
    assert_eq!(list_ranks(&found.ranks), "ranks 0, 1, 2 and more");
    assert_eq!(list_ranks(&found.ranks[..5]), "ranks 0, 1, 2 and 2 more");
}

#[test]
fn steps_that_creep_up_are_a_slowdown() {
    let mut job = Job::start(2);
    (0..600).for_each(|step| job.run(1, Turn { device_ms: 50 + step / 5, host: None }));

    assert_eq!(kinds(&job.status()), [(IncidentKind::Slowdown, vec![], true)]);
}

#[test]
fn a_pause_that_all_ranks_share_blames_nobody_however_near_it_is_to_the_threshold() {
    let mut job = Job::start(2);
    for shared_ms in (200..400).step_by(10) {
        job.run(100, STEP);
        job.hold(Duration::from_millis(shared_ms), None, Cause::Compilation, "compiling");
        job.hold(Duration::from_millis(60), Some(1), Cause::Compilation, "compiling");
    }
    job.run(100, STEP);

    let mut found = kinds(&job.status());
    found.dedup();
    assert_eq!(found, [(IncidentKind::Pause, vec![], false)]);
}

#[test]
fn a_hang_is_one_incident_and_was_a_pause_if_the_job_goes_on() {
    let mut job = Job::start(2);
    job.run(100, STEP);
    job.hold(29 * SECOND, Some(1), Cause::Host, "wait");
    assert_eq!(job.stacks_asked, 0);
    job.hold(3 * SECOND, Some(1), Cause::Host, "wait");
    job.ledger.examined(job.now, Some("stacks".into()), hang_on(1));
    job.hold(68 * SECOND, Some(1), Cause::Host, "wait");
    let hung = job.status();
    assert_eq!(
        (hung.state, kinds(&hung), job.stacks_asked),
        (JobState::Stalled, vec![(IncidentKind::Hang, vec![1], true)], 1)
    );
    assert_near(hung.goodput.of(Cause::Stalled), 100.0, 1.0);
    for row in job.ledger.rows().unwrap().lines().skip(1) {
        assert_near(row.rsplit(',').next().unwrap().parse().unwrap(), 100.0, 1.0);
    }

    job.run(1200, STEP);
    let status = job.status();
    assert_eq!(
        (status.state, kinds(&status)),
        (JobState::Running, vec![(IncidentKind::Pause, vec![1], false)])
    );
    assert_near(status.goodput.of(Cause::Stalled), 100.0, 1.0);
}

#[test]
fn a_hang_outlasts_the_gaps_between_a_large_jobs_reports() {
    let mut job = Job::start(9216);
    job.ranks.truncate(2);
    job.stall_after = 5 * SECOND;
    job.run(100, STEP);
    job.hold(6 * SECOND, Some(1), Cause::Host, "wait");

    job.now = job.now + 9 * SECOND;
    job.ledger.examined(job.now, None, hang_on(1));
    job.ledger.tick(job.now, job.stall_after);

    assert_eq!((job.stacks_asked, kinds(&job.status())), (1, vec![(IncidentKind::Hang, vec![1], true)]));
}

#[test]
fn a_hang_before_the_first_step_is_examined_and_again_if_the_stacks_failed() {
    let mut job = Job::start(2);
    job.hold(62 * SECOND, Some(1), Cause::Host, "restore");
    job.ledger.examined(job.now, None, Err("the disk is full".into()));
    assert_eq!((job.stacks_asked, kinds(&job.status())), (1, vec![(IncidentKind::Pause, vec![], true)]));

    job.hold(64 * SECOND, Some(1), Cause::Host, "restore");
    job.ledger.examined(job.now, None, hang_on(1));
    assert_eq!((job.stacks_asked, kinds(&job.status())), (2, vec![(IncidentKind::Hang, vec![1], true)]));
}

#[test]
fn a_long_queue_whose_steps_cannot_be_seen_to_end_is_no_stall() {
    let mut job = Job::start(2);
    job.run(10, Turn { device_ms: 2000, host: None });
    job.unseen_steps = 29;
    job.hold(58 * SECOND, None, Cause::Training, "");
    job.unseen_steps = 0;
    job.run(100, Turn { device_ms: 2000, host: None });

    assert_eq!((job.stacks_asked, kinds(&job.status())), (0, vec![]));
}

#[test]
fn a_host_that_never_joins_is_named() {
    let mut job = Job::start(3);
    job.ranks.truncate(2);
    job.is_joining = true;
    job.hold(62 * SECOND, None, Cause::Host, "");

    let status = job.status();
    assert_eq!(
        (status.phase, kinds(&status)),
        (Some(Phase::Starting), vec![(IncidentKind::Hang, vec![2], true)])
    );
}

#[test]
fn each_attempt_has_the_rank_that_died_first_and_what_the_restart_cost() {
    let mut job = Job::start(3);
    for _ in 0..3 {
        job.run(300, STEP);
        job.end(&[0], EndKind::Aborted);
        job.end(&[2], EndKind::Killed);
        job.hold(2 * SECOND, None, Cause::Training, "");
        assert_eq!((job.status().phase, job.status().state), (Some(Phase::Failed), JobState::Stalled));
        job.end(&[1], EndKind::Killed);
        job.hold(11 * SECOND, None, Cause::Training, "");
        job.restart_ranks(3);
    }
    job.run(400, STEP);
    job.end(&[0, 1, 2], EndKind::Finished);
    job.hold(SECOND, None, Cause::Training, "");

    let status = job.status();
    assert_eq!(kinds(&status), [(); 3].map(|()| (IncidentKind::Crash, vec![2], false)));
    let phases = Vec::from_iter(status.attempts.iter().map(|attempt| attempt.phase));
    assert_eq!(phases, [Phase::Failed, Phase::Failed, Phase::Failed, Phase::Finished]);
    let life = status.attempts[3].ended.unwrap().since(status.attempts[0].began);
    assert_near(status.goodput.total(), life.as_secs_f64(), 0.01);
    for (cause, seconds) in
        [(Cause::Redone, 90.0), (Cause::Restart, 30.0), (Cause::Startup, 12.0), (Cause::Training, 40.0)]
    {
        assert_near(status.goodput.of(cause), seconds, 1.0);
    }
}

#[test]
fn ranks_that_are_ended_together_were_stopped_and_nobody_is_at_fault() {
    for kind in [EndKind::Killed, EndKind::Stopped, EndKind::Preempted] {
        let mut job = Job::start(3);
        job.run(50, STEP);
        job.end(&[0, 1, 2], kind);
        job.hold(2 * SECOND, None, Cause::Training, "");

        assert_eq!((job.status().phase, kinds(&job.status())), (Some(Phase::Stopped), vec![]));
    }
}

#[test]
fn a_rank_that_vanished_with_its_agent_is_named_and_not_the_peers_that_it_took_down() {
    let mut job = Job::start(3);
    job.run(50, STEP);
    job.ranks.remove(1);
    job.hold(SECOND, None, Cause::Training, "");
    job.end(&[0, 2], EndKind::Aborted);
    job.hold(6 * SECOND, None, Cause::Training, "");

    assert_eq!(kinds(&job.status()), [(IncidentKind::Crash, vec![1], false)]);
}

#[test]
fn a_job_that_shrinks_has_only_its_new_ranks() {
    let mut job = Job::start(4);
    job.run(50, STEP);
    job.end(&[0, 1, 2, 3], EndKind::Stopped);
    job.hold(5 * SECOND, None, Cause::Training, "");
    let lingering = job.ranks.split_off(2);
    job.restart_ranks(2);
    job.ranks.extend(lingering);
    job.run(50, STEP);

    assert_eq!((job.status().ranks.len(), job.status().attempts.len()), (2, 2));
}

#[test]
fn an_hour_without_the_coordinator_loses_nothing_and_counts_nothing_twice() {
    let mut job = Job::start(2);
    let turn = Turn { device_ms: 900, ..with_host(100, 1, Cause::Input, "read") };
    job.run(100, turn);
    job.is_cut_off = true;
    job.run(3600, turn);
    job.restart_coordinator();
    job.is_cut_off = false;
    job.run(100, turn);

    let status = job.status();
    assert_eq!((status.attempts.len(), kinds(&status)), (1, vec![]));
    assert_near(status.goodput.total(), 3803.0, 1.0);
    assert_near(status.goodput.of(Cause::Input), 380.0, 8.0);
    let rows = job.ledger.rows().unwrap();
    let stored = include_str!("../../fixtures/ledger-rows-1.csv");
    assert_eq!((rows.lines().next(), rows.lines().count()), (stored.lines().next(), 3));
}

#[test]
fn memory_that_keeps_growing_is_found_with_the_time_left_and_a_buffer_that_fills_is_not() {
    let findings = |used: fn(u64) -> u64| {
        let mut job = Job::start(2);
        for second in 0..90 {
            job.run(10, STEP);
            let memory = Memory { used: used(second) << 20, free: 6000 << 20 };
            job.ranks[1].meter.note_memory(MemoryKind::Device, SECOND * second as u32, memory);
        }
        Vec::from_iter(job.status().findings.into_iter().map(|found| (found.ranks, found.cause)))
    };
    let cause = "device memory grows by 600 MiB a minute, and at that rate runs out in 10 min";
    assert_eq!(findings(|second| 10 * second), [(vec![1], cause.into())]);
    assert_eq!(findings(|second| 10 * second.min(60)), []);
}

#[test]
fn a_job_whose_steps_cannot_be_seen_says_so() {
    let mut job = Job::start(1);
    job.is_active = true;
    job.hold(70 * SECOND, None, Cause::Host, "");

    let status = job.status();
    assert_eq!((status.phase, status.findings[0].kind), (Some(Phase::Starting), FindingKind::StepsUnseen));
}
