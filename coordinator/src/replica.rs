//! One of several coordinators on etcd: it leads when elected, and otherwise passes connections to the leader.
//!
//! Passing bytes on, TLS and all, means that any client works through any replica or a balancer over all of them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::ApiError;
use sliceprof_net::{Accepted, BoundedListener, User, connections_that_fit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::server::Server;
use crate::store::etcd::Candidate;
use crate::{Etcd, term};

const LEADER_POLL: Duration = Duration::from_millis(300);
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn run(server: Arc<Server>, settings: &Etcd) -> Result<(), ApiError> {
    term::repeat(&server, || follow_then_lead(&server, settings)).await
}

/// For the life of one lease.
async fn follow_then_lead(server: &Arc<Server>, settings: &Etcd) -> Result<(), ApiError> {
    let candidate = Candidate::enter(settings).await?;
    let lapsed = || Err(ApiError::unavailable("this replica's lease in etcd has lapsed"));
    let result = async {
        let store = tokio::select! {
            won = candidate.campaign() => won?,
            failed = follow(server, &candidate, &settings.advertise) => return failed,
            () = candidate.lapsed.cancelled() => return lapsed(),
            () = server.shutdown.cancelled() => return Ok(()),
        };
        tracing::info!("elected leader");
        candidate.lapsed.run_until_cancelled(term::lead(server.clone(), store)).await.unwrap_or_else(lapsed)
    };
    let result = result.await;
    candidate.resign().await;
    result
}

async fn follow(server: &Server, candidate: &Candidate, own_address: &str) -> Result<(), ApiError> {
    // Each takes two files.
    let mut listener = BoundedListener::new(server.listener()?, connections_that_fit() / 2);
    let leader = watch::Sender::new(None);
    let track = async {
        loop {
            let current = candidate.leader().await.filter(|address| address != own_address);
            server.health.set_ready(current.is_some());
            leader.send_if_modified(|known| std::mem::replace(known, current.clone()) != current);
            sleep(LEADER_POLL).await;
        }
    };
    let forward = async {
        let mut connections = JoinSet::new();
        loop {
            // Until a leader is known, callers wait in the listen queue: it may be this replica that serves them.
            let _ = leader.subscribe().wait_for(Option::is_some).await;
            let (caller, from) = listener.next().await;
            while connections.try_join_next().is_some() {}
            // The leader will see this replica's user, and not the caller's.
            if !server.config.is_private() || User::calling(caller.socket()).is_some_and(User::is_trusted) {
                connections.spawn(proxy(caller, from.ip(), leader.subscribe()));
            }
        }
    };
    tokio::select! {
        never = track => never,
        never = forward => never,
    }
}

async fn proxy(
    mut caller: Accepted,
    from: IpAddr,
    mut leader: watch::Receiver<Option<String>>,
) -> Option<()> {
    let address = leader.borrow_and_update().clone()?;
    let pipe = async {
        // Who it is, only the leader can tell.
        let first = caller.read_u8().await.ok()?;
        caller.standing().prove(&from.to_string());
        let mut upstream = timeout(DIAL_TIMEOUT, TcpStream::connect(&address)).await.ok()?.ok()?;
        upstream.set_nodelay(true).ok()?;
        upstream.write_u8(first).await.ok()?;
        tokio::io::copy_bidirectional(&mut caller, &mut upstream).await.ok().map(drop)
    };
    tokio::select! {
        ended = pipe => ended,
        _ = leader.wait_for(|now| now.as_ref().is_some_and(|now| *now != address)) => None,
    }
}
