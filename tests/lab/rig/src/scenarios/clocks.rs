//! A wall clock is stepped during the window.

use super::prelude::*;

#[tokio::test(start_paused = true)]
async fn a_step_of_the_coordinators_clock_changes_nothing() {
    for step in [Clock::step_ahead, Clock::step_back] {
        let rig = Rig::start(Setup::default()).await;
        let (id, began) = (rig.recording(window(8 * SECOND)).await, elapsed());

        step(&rig.coordinator.clock, 10 * MINUTE);

        assert_eq!(rig.ended(&id).await.outcomes(), [Captured, Captured]);
        assert!(elapsed() - began < 10 * SECOND);
        // The next capture is on the clock as it now is.
        let next = rig.capture(window(SECOND)).await.manifest;
        let offset = next.targets[0].clock_offset_us.unwrap().unsigned_abs();
        assert!(offset.abs_diff(600_000_000) < 5000, "{offset}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_of_a_job_hosts_clock_is_told() {
    let rig = Rig::start(Setup { hosts: 3, ..Setup::default() }).await;
    let id = rig.recording(window(8 * SECOND)).await;
    pass(SECOND).await;

    rig.hosts[0].clock.step_ahead(30 * SECOND);
    rig.hosts[1].clock.step_back(30 * SECOND);

    let targets = rig.ended(&id).await.manifest.targets;
    let [ahead, back, steady] = [0, 1, 2].map(|rank| targets[rank].warnings.join("\n"));
    assert!(
        ahead.contains("ahead by about 30 s")
            && ahead.contains("only about 1.")
            && ahead.contains("of the 8 s"),
        "{ahead}"
    );
    assert!(back.contains("back by about 30 s"), "{back}");
    assert_eq!(steady, "");
}
