//! An agent of a large job, whose coordinator has thousands of others at its door.

use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::prelude::*;
use crate::bucket::Bucket;
use crate::host::Host;
use crate::network::Link;

/// How often one agent of a job dials in ten minutes, if each connection is closed after `wait`, unanswered.
async fn attempts(hosts: u32, wait: Duration) -> u32 {
    let (folder, (port, link)) = (TempDir::new().unwrap(), tokio::sync::watch::channel(None));
    let (door, mut dialled) = tokio::sync::mpsc::channel(1);
    port.send_replace(Some(door));
    let setup = Setup { hosts, ..Setup::default() };
    let host = Host::new(0, &setup, folder.path(), Link::new(link, Duration::ZERO), Bucket::default());
    host.start().await;

    let mut count = 0;
    let turn_away = async {
        while let Some(_connection) = dialled.recv().await {
            count += 1;
            sleep(wait).await;
        }
    };
    timeout(10 * MINUTE, turn_away).await.unwrap_err();
    count
}

#[tokio::test(start_paused = true)]
async fn a_crowd_makes_way_for_a_coordinator_that_is_swamped() {
    let (alone, in_a_crowd) = (attempts(4, 4 * SECOND).await, attempts(9216, 4 * SECOND).await);

    assert!(alone >= 100 && in_a_crowd <= alone / 2, "{alone} and {in_a_crowd}");
}

#[tokio::test(start_paused = true)]
async fn a_crowd_keeps_dialling_a_coordinator_that_is_down() {
    let count = attempts(9216, Duration::ZERO).await;

    assert!(count >= 290, "{count}");
}
