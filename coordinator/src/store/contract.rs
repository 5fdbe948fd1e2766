//! One suite for both stores. etcd's half runs where `SLICEPROF_TEST_ETCD` names one, which scripts/test sees to.

use sliceprof_core::capture::{Capture, ExpectedTarget, Request, Target, Timing};
use sliceprof_core::{ErrorCode, RefInstant, Spec};

use super::captures::{self, Chunks};
use super::{Change, Embedded, Store, check_format};

fn put(key: &str, value: &[u8]) -> Change {
    Change::Put(key.into(), value.into())
}

async fn keys(store: &dyn Store, prefix: &str) -> Vec<String> {
    store.list(prefix).await.unwrap().into_iter().map(|(key, _)| key).collect()
}

async fn contract(store: &dyn Store) {
    keys_are_put_listed_in_order_and_deleted(store).await;
    a_commit_over_the_limits_changes_nothing(store).await;
    no_value_grows_with_the_number_of_targets(store).await;
    state_of_a_newer_release_is_refused_and_left_alone(store).await;
}

async fn keys_are_put_listed_in_order_and_deleted(store: &dyn Store) {
    assert_eq!(store.get("a/000").await, Ok(None));
    let many: Vec<_> = (0..250).map(|n| format!("a/{n:03}")).collect();
    for some in many.rchunks(125) {
        store.commit(some.iter().map(|key| put(key, key.as_bytes())).collect()).await.unwrap();
    }
    store.commit(vec![put("a", b"1"), put("a0", b"2"), Change::Delete("absent".into())]).await.unwrap();
    assert_eq!(keys(store, "a/").await, many);
    assert_eq!(store.get("a/007").await, Ok(Some(b"a/007".into())));

    store.commit(vec![Change::DeletePrefix("a/".into()), Change::Delete("a".into())]).await.unwrap();
    assert_eq!(keys(store, "a").await, ["a0"]);
}

async fn a_commit_over_the_limits_changes_nothing(store: &dyn Store) {
    let too_many = (0..129).map(|n| put(&format!("b/{n}"), b"")).collect();
    for changes in [too_many, vec![put("b/small", b""), put("b/large", &vec![0; 3 << 19])]] {
        assert_eq!(store.commit(changes).await.unwrap_err().kind, ErrorCode::Limit);
    }
    assert_eq!(keys(store, "b/").await, [""; 0]);
    store.commit(vec![put("b/largest", &vec![0; super::MAX_COMMIT_BYTES - 9])]).await.unwrap();
}

async fn no_value_grows_with_the_number_of_targets(store: &dyn Store) {
    let request = Request::new("big".into(), Spec::new("train".parse().unwrap()), RefInstant(0));
    let record = Capture::new(request, Timing::default()).record().clone();
    let target = |rank| Target::new(ExpectedTarget { rank, ..ExpectedTarget::default() });
    let targets: Vec<_> = (0..23_040).map(target).collect();

    let chunks = captures::save(store, &record, &targets, &Chunks::default()).await.unwrap();
    assert_eq!(captures::load_targets(store, "big").await.unwrap(), targets);
    assert!(keys(store, "targets/").await.len() > 3);

    // A mark on a chunk that does not change shows that it is not written again.
    let (untouched, mut targets) = ("targets/big/1/7", targets);
    let marked = [store.get(untouched).await.unwrap().unwrap(), b" ".into()].concat();
    store.commit(vec![put(untouched, &marked)]).await.unwrap();
    targets[20_000].expected.name = "changed".into();
    let chunks = captures::save(store, &record, &targets, &chunks).await.unwrap();
    assert_eq!(store.get(untouched).await.unwrap(), Some(marked));
    assert_eq!(captures::load_targets(store, "big").await.unwrap(), targets);

    targets[3].expected.name = "x".repeat(2 << 20);
    let chunks = captures::save(store, &record, &targets, &chunks).await.unwrap();
    assert_eq!(captures::load_targets(store, "big").await.unwrap(), targets);

    captures::save(store, &record, &targets[..1], &chunks).await.unwrap();
    assert_eq!(captures::load_targets(store, "big").await.unwrap(), targets[..1]);
    assert_eq!(captures::load_all(store).await.unwrap()[0].0, record);
    assert_eq!(keys(store, "targets/").await.len(), 1);

    captures::remove(store, "big").await.unwrap();
    assert_eq!([keys(store, "targets/").await, keys(store, "captures/").await].concat(), [""; 0]);
}

async fn state_of_a_newer_release_is_refused_and_left_alone(store: &dyn Store) {
    check_format(store).await.unwrap();
    check_format(store).await.unwrap();
    store.commit(vec![put("format", b"3")]).await.unwrap();
    assert!(check_format(store).await.unwrap_err().message.contains("newer sliceprof"));
    assert_eq!(store.get("format").await, Ok(Some(b"3".into())));
}

#[tokio::test]
async fn redb_keeps_the_contract() {
    let dir = tempfile::tempdir().unwrap();
    contract(&Embedded::open(dir.path()).await.unwrap()).await;
}

#[cfg(feature = "etcd")]
mod on_etcd {
    use std::time::Duration;

    use super::*;
    use crate::Etcd;
    use crate::store::etcd::Candidate;

    fn settings() -> Option<Etcd> {
        let Ok(endpoint) = std::env::var("SLICEPROF_TEST_ETCD") else {
            assert!(std::env::var_os("CI").is_none(), "CI must run the tests on etcd");
            eprintln!("skipped: SLICEPROF_TEST_ETCD names no etcd");
            return None;
        };
        Some(Etcd {
            endpoints: vec![endpoint],
            prefix: format!("/{}", crate::engine::new_id()),
            advertise: "here:1".into(),
            lease: Duration::from_secs(60),
            ca_file: None,
            identity_files: None,
            user: None,
        })
    }

    #[tokio::test]
    async fn etcd_keeps_the_contract() {
        let Some(settings) = settings() else { return };
        let candidate = Candidate::enter(&settings).await.unwrap();
        contract(&candidate.campaign().await.unwrap()).await;
    }

    #[tokio::test]
    async fn a_leader_whose_lease_is_gone_can_write_nothing() {
        let Some(settings) = settings() else { return };
        let (first, second) =
            (Candidate::enter(&settings).await.unwrap(), Candidate::enter(&settings).await.unwrap());
        let old = first.campaign().await.unwrap();
        old.commit(vec![put("key", b"old")]).await.unwrap();

        first.resign().await;
        let new = second.campaign().await.unwrap();

        assert!(
            old.commit(vec![put("key", b"stale")]).await.unwrap_err().message.contains("no longer leads")
        );
        assert_eq!(new.get("key").await, Ok(Some(b"old".into())));
    }
}
