//! An agent is cut off, restarts, or finds its spool changed.

use std::fs;

use sliceprof_core::capture::Phase;

use super::prelude::*;

#[tokio::test(start_paused = true)]
async fn a_slow_export_outlasts_a_broken_link() {
    let rig = Rig::start(Setup::default()).await;
    rig.hosts[0].profiler.export_in(2 * MINUTE);
    let id = rig.recording(window(2 * SECOND)).await;

    rig.hosts[0].link.health.set(Health::Failing);
    assert_eq!(rig.ended(&id).await.outcomes(), [Lost, Captured]);
    rig.hosts[0].link.health.set(Health::Up);
    pass(2 * MINUTE).await;

    assert_eq!(rig.fetch(&id).await.outcomes(), [Captured, Captured]);
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_missed_a_cancel_stops_its_profiler_when_it_is_back() {
    let rig = Rig::start(Setup::default()).await;
    let (id, host) = (rig.recording(window(HOUR)).await, &rig.hosts[0]);
    host.link.health.set(Health::Failing);
    rig.client.cancel(&id).await.unwrap();
    rig.ended(&id).await;

    host.link.health.set(Health::Up);
    pass(10 * SECOND).await;

    assert_eq!((host.profiler.is_locked(), host.spooled()), (false, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_trace_stored_by_an_agent_that_is_cut_off_is_in_the_manifest() {
    let rig = Rig::start(Setup::default()).await;
    let id = rig.recording(window(2 * SECOND)).await;

    rig.hosts[0].link.health.set(Health::Stalled);

    let view = rig.ended(&id).await;
    assert_eq!(view.outcomes(), [Captured, Captured]);
    assert_eq!(rig.bucket.manifest(&view.manifest.session).await, Some(view.manifest));
}

#[tokio::test(start_paused = true)]
async fn a_trace_stored_after_lost_gets_a_manifest_of_its_own() {
    let rig = Rig::start(Setup::default()).await;
    rig.hosts[0].profiler.export_in(2 * MINUTE);
    let id = rig.recording(window(2 * SECOND)).await;
    rig.hosts[0].link.health.set(Health::Failing);
    let first = rig.ended(&id).await;

    pass(10 * MINUTE).await;

    let (amended, session) = (rig.ended(&id).await, &first.manifest.session);
    assert_eq!((first.outcomes(), amended.outcomes()), (vec![Lost, Captured], vec![Captured, Captured]));
    let files = rig.bucket.session(session).await;
    assert_eq!(serde_json::from_slice(&files["manifest.json"]).ok(), Some(first.manifest.clone()));
    assert_eq!(serde_json::from_slice(&files["manifest.2.json"]).ok(), Some(amended.manifest));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_spool_entry_is_never_stored() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        Vec::clear,
        |trace| trace.truncate(trace.len() / 2),
        |trace| {
            *trace.iter_mut().find(|byte| **byte == b'<').unwrap() = b'>';
        },
    ];
    // A running agent has read its entries through once, and from then on checks only their length.
    for (damage, restarts) in [(0, false), (1, false), (0, true), (1, true), (2, true)] {
        let rig = Rig::start(Setup::default()).await;
        let (id, host) = (rig.recording(window(2 * SECOND)).await, &rig.hosts[0]);
        rig.bucket.health.set(Health::Failing);
        pass(MINUTE).await;

        let mut trace = fs::read(&host.spooled()[0]).unwrap();
        damages[damage](&mut trace);
        fs::write(&host.spooled()[0], trace).unwrap();
        if restarts {
            host.restart().await;
        }
        rig.bucket.health.set(Health::Up);

        let view = rig.ended(&id).await;
        assert_eq!(view.outcomes(), [Lost, Captured], "damage {damage}, restart {restarts}");
        assert!(view.manifest.targets[0].message.as_ref().unwrap().contains("damaged"));
        assert_eq!(rig.bucket.session(&view.manifest.session).await.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_restarts_as_its_capture_ends_empties_its_spool() {
    let rig = Rig::start(Setup::default()).await;
    rig.hosts[1].profiler.export_in(5 * SECOND);
    let (id, host) = (rig.recording(window(2 * SECOND)).await, &rig.hosts[0]);
    pass(4 * SECOND).await;

    host.kill().await;
    assert_eq!(rig.reached(&id, Phase::Done).await.unwrap().outcomes(), [Captured, Captured]);
    assert_eq!(host.spooled().len(), 1);
    host.start().await;
    pass(SECOND).await;

    assert_eq!(host.spooled().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn what_else_is_in_the_spools_folder_is_left_alone() {
    let rig = Rig::start(Setup::default()).await;
    let spool = rig.hosts[0].state_dir.join("spool");
    fs::create_dir(spool.join("lost+found")).unwrap();
    let others = ["notes.txt", "old.trace", "settings.json"];
    let leftovers = [".draft-abc", "id.1.worker-0.trace", "id.2.worker-0.json"];
    others.iter().chain(&leftovers).for_each(|name| fs::write(spool.join(name), "x").unwrap());

    rig.hosts[0].restart().await;
    skip(40 * DAY).await;
    rig.all_connected().await;

    assert_eq!(rig.capture(window(SECOND)).await.outcomes(), [Captured, Captured]);
    assert!(others.iter().chain(&["lost+found"]).all(|name| spool.join(name).exists()));
    assert!(!leftovers.iter().any(|name| spool.join(name).exists()));
}
