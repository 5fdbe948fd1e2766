//! The coordinator, its store or the logdir is away for longer than the deadlines.

use sliceprof_core::Spec;
use sliceprof_core::spec::Length;

use super::prelude::*;

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_is_down_past_every_deadline_loses_no_trace() {
    for (relay, outage) in [(true, 6 * MINUTE), (false, 6 * MINUTE), (true, DAY), (false, DAY)] {
        let rig = Rig::start(Setup { relay, ..Setup::default() }).await;
        let id = rig.recording(window(2 * SECOND)).await;

        rig.coordinator.kill();
        skip(outage).await;
        rig.coordinator.start();

        let view = rig.ended(&id).await;
        assert_eq!(view.outcomes(), [Captured, Captured], "relay {relay}, {outage:?}");
        assert_eq!(rig.bucket.manifest(&view.manifest.session).await, Some(view.manifest));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_frozen_or_full_past_every_deadline_loses_no_trace() {
    for (health, outage) in
        [(Health::Stalled, 50 * SECOND), (Health::Stalled, 10 * MINUTE), (Health::Full, 10 * MINUTE)]
    {
        let rig = Rig::start(Setup { relay: true, ..Setup::with_delivery_timeout(2 * MINUTE) }).await;
        rig.hosts[1].profiler.export_in(10 * SECOND);
        let id = rig.recording(Spec { export_timeout: Some(20 * SECOND), ..window(2 * SECOND) }).await;

        rig.store.health.set(health);
        pass(outage).await;
        rig.store.health.set(Health::Up);

        assert_eq!(rig.ended(&id).await.outcomes(), [Captured, Captured], "{health:?}, {outage:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_slow_save_never_makes_the_hosts_miss_their_window() {
    for saves_before in 1..5 {
        let rig = Rig::start(Setup::default()).await;
        let stall_one = async {
            for _ in 0..saves_before {
                rig.store.landed.notified().await;
            }
            rig.store.health.set(Health::Stalled);
            pass(SECOND).await;
            rig.store.health.set(Health::Up);
        };

        let (view, ()) = tokio::join!(rig.capture(window(SECOND / 10)), stall_one);

        assert_eq!(view.outcomes(), [Captured, Captured], "after {saves_before} saves");
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_does_not_change_the_finding() {
    let rig = Rig::start(Setup::default()).await;
    rig.hosts[1].profiler.export_in(10 * SECOND);
    let undisturbed = rig.capture(window(2 * SECOND)).await.manifest;
    // The host that is done first is the last to return.
    rig.hosts[0].link.set_redial(5 * SECOND);
    let id = rig.recording(window(2 * SECOND)).await;
    pass(6 * SECOND).await;

    rig.coordinator.kill();
    pass(MINUTE).await;
    rig.coordinator.start();

    let manifest = rig.ended(&id).await.manifest;
    let words = |finding: Option<String>| finding.unwrap().replace(char::is_numeric, "");
    assert_eq!(words(manifest.finding), words(undisturbed.finding));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_lands_unanswered_makes_one_capture() {
    let rig = Rig::start(Setup::default()).await;
    rig.store.health.set(Health::Unanswered);
    let heal = async {
        rig.store.landed.notified().await;
        rig.store.health.set(Health::Up);
    };

    let (view, ()) = tokio::join!(rig.capture(window(SECOND)), heal);
    rig.coordinator.kill();
    rig.coordinator.start();
    pass(MINUTE).await;

    assert_eq!(view.outcomes(), [Captured, Captured]);
    assert_eq!((rig.store.records().len(), rig.hosts[0].profiler.sessions().len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_undelivered_capture_outlasts_the_history_and_the_retention() {
    let rig =
        Rig::start(Setup { history: 2, retention: HOUR, ..Setup::with_delivery_timeout(2 * MINUTE) }).await;
    let id = rig.recording(window(2 * SECOND)).await;
    rig.bucket.health.set(Health::Failing);
    assert_eq!(rig.ended(&id).await.outcomes(), [Undelivered, Undelivered]);

    for _ in 0..4 {
        assert_eq!(rig.capture(window(SECOND)).await.manifest.state, State::Failed);
    }
    pass(MINUTE).await;
    assert_eq!(rig.store.records().len(), 3);
    skip(DAY).await;
    pass(MINUTE).await;

    assert_eq!(rig.store.records().iter().map(|record| record.rebuilt).collect::<Vec<_>>(), [false]);
    assert_eq!(rig.fetch(&id).await.outcomes(), [Captured, Captured]);
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_the_logdir_would_not_take_is_written_when_it_does() {
    let rig = Rig::start(Setup::with_delivery_timeout(2 * MINUTE)).await;
    let id = rig.recording(window(2 * SECOND)).await;
    rig.coordinator.bucket_path.set(Health::Full);
    let session = rig.ended(&id).await.manifest.session;
    assert_eq!(rig.bucket.manifest(&session).await, None);

    rig.coordinator.bucket_path.set(Health::Up);
    pass(MINUTE).await;

    let manifest = rig.ended(&id).await.manifest;
    assert_eq!((manifest.state, manifest.finding.is_some()), (State::Succeeded, true));
    assert_eq!(rig.bucket.manifest(&session).await, Some(manifest));
}

#[tokio::test(start_paused = true)]
async fn fetch_reaches_the_traces_of_a_capture_whose_state_was_wiped() {
    let rig = Rig::start(Setup { hosts: 3, relay: true, ..Setup::default() }).await;
    let id = rig.recording(window(20 * SECOND)).await;
    let wipe = async {
        pass(SECOND).await;
        rig.hosts[2].link.health.set(Health::Failing);
        rig.hosts.iter().for_each(|host| host.link.set_redial(5 * SECOND));
        rig.coordinator.kill();
        rig.store.wipe();
        pass(SECOND).await;
        rig.coordinator.start();
    };

    let waiting = rig.client.until(&id, sliceprof_core::capture::Phase::Done, &sliceprof_client::Quiet);
    let error = tokio::join!(waiting, wipe).0.unwrap_err();
    pass(MINUTE).await;
    let without_one = rig.fetch(&id).await;
    rig.hosts[2].link.health.set(Health::Up);
    pass(MINUTE).await;

    assert_eq!(error.kind, sliceprof_core::ErrorCode::Unavailable);
    assert!(error.message.contains(&format!("sliceprof fetch {id}")), "{error}");
    assert_eq!(without_one.outcomes(), [Captured, Captured, Lost]);
    assert_eq!(without_one.view.manifest.state, State::Partial);
    assert!(without_one.view.manifest.targets[0].warnings[0].contains("ended early"));
    assert_eq!(rig.fetch(&id).await.outcomes(), [Captured; 3]);
}

#[tokio::test(start_paused = true)]
async fn agents_that_take_longer_than_the_warm_up_to_return_are_not_missing() {
    let rig = Rig::start(Setup { hosts: 14, ..Setup::default() }).await;
    for (host, place) in rig.hosts.iter().zip(0..) {
        host.link.set_redial(place * 500 * MILLISECOND);
    }
    rig.coordinator.kill();
    pass(SECOND).await;
    rig.coordinator.start();

    assert_eq!(rig.capture(window(SECOND)).await.outcomes(), [Captured; 14]);
}

#[tokio::test(start_paused = true)]
async fn a_window_that_another_was_to_replace_can_be_fetched_if_none_follows() {
    let rig = Rig::start(Setup::default()).await;
    let id = rig
        .recording(Spec { length: Length::Steps { count: 10, max_step_time: None }, ..window(SECOND) })
        .await;

    // The window ends early, so it holds too few steps, and the logdir is down when the next is to begin.
    rig.hosts[0].clock.step_ahead(2 * SECOND);
    rig.bucket.health.set(Health::Failing);

    assert_eq!(rig.ended(&id).await.outcomes(), [Undelivered, Undelivered]);
    assert_eq!(rig.fetch(&id).await.outcomes(), [Captured, Captured]);
}
