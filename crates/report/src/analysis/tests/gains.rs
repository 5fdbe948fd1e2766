//! A share is what mending that one thing would gain.

use super::*;

fn gains(hosts: &[Host]) -> Vec<(FindingKind, f64)> {
    let findings = analysis(hosts).findings.into_iter();
    findings.map(|finding| (finding.kind, (10.0 * finding.lost_ms_per_step).round() / 10.0)).collect()
}

fn mean_step_ms(hosts: &[Host]) -> f64 {
    let steps = &hosts[0].summary.steps;
    steps[steps.len() - 1].end_ns as f64 / 1e6 / steps.len() as f64
}

#[test]
fn each_share_is_what_the_job_gains_when_that_fault_alone_is_taken_out() {
    let with = |slow, paused| {
        job(6, 40, |host, step| only(host == 1, slow) + only(host == 4 && step % 5 == 0, paused))
    };
    let both = with(18.0, 60.0);
    let Analysis { findings, stragglers, .. } = analysis(&both);

    for (index, mended) in [with(0.0, 60.0), with(18.0, 0.0)].iter().enumerate() {
        let gain_ms = mean_step_ms(&both) - mean_step_ms(mended);
        assert!((findings[index].lost_ms_per_step - gain_ms).abs() < 0.01, "{:?}", findings[index]);
        assert!((findings[index].share - gain_ms / mean_step_ms(&both)).abs() < 0.001);
        assert_eq!(stragglers[index].lost_ms_per_step, findings[index].lost_ms_per_step);
    }
    assert!(
        findings[0].summary.starts_with("w1 holds the job up by 14.4 ms a step on average (11% of the time)")
    );
    assert_eq!([findings[1].duration_ms, stragglers[1].late_ms], [Some(60.0); 2]);
}

#[test]
fn a_reader_that_catches_up_during_evaluations_costs_its_mean_over_their_cycle() {
    let mut hosts = job(4, 25, |host, step| only(host == 2 && step % 8 > 1, 80.0));
    for step in hosts.iter_mut().flat_map(|host| host.summary.steps.iter_mut().step_by(8)) {
        step.other_loop_ns = step.period_ns / 2;
    }
    assert_eq!(gains(&hosts), [(FindingKind::SlowHost, 60.0)]);
}

#[test]
fn a_late_host_costs_nothing_while_its_stage_would_wait_for_the_one_before() {
    let mut hosts = job(4, 20, |host, _| only(host == 2, 90.0));
    for (index, host) in hosts.iter_mut().enumerate() {
        host.summary.role.stage = Some(index as u32 / 2);
        host.summary.role.permute_ns_per_step = if index == 2 { 0 } else { 50_000_000 };
    }
    assert_eq!(gains(&hosts), [(FindingKind::SlowHost, 40.0)]);
}

#[test]
fn a_host_is_not_slow_because_its_queue_ran_dry_first() {
    let with_peers_reading_for = |ms: u64| {
        let mut hosts = job(4, 20, |host, _| only(host == 2, 50.0));
        for (index, host) in hosts.iter_mut().enumerate() {
            let (name, category) = ("read_batch".into(), CostCategory::OtherThread.into());
            let ns_per_step = 1_000_000 * if index == 2 { 152 } else { ms };
            host.summary.costs.push(Cost { name, category, ns_per_step, ..Cost::default() });
        }
        kinds(&hosts)
    };
    assert_eq!(with_peers_reading_for(151), [(FindingKind::HostBound, String::new())]);
    assert_eq!(with_peers_reading_for(20), [(FindingKind::SlowHost, "w2".into())]);
}
