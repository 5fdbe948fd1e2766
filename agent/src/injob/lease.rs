//! Lends a process its own profiler, so that no capture of ours touches it while the process traces itself.
//!
//! The lease lasts as long as the reply does. The process ends it by closing the connection, or by dying, and need
//! not renew it: its interpreter may be stuck in an export for minutes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use sliceprof_core::ApiError;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::api::{HttpError, JobApi, note_tracing};
use super::caller::Caller;
use crate::leases::Holder;

/// Enough for the process's last lease to be seen to have ended. The job is waiting.
const LEASE_TIMEOUT: Duration = Duration::from_millis(100);
/// Writing is how we find a pod whose network vanished before it could close the connection.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Past this the profiler's own lock still keeps captures out.
const MAX_LEASE: Duration = Duration::from_secs(3600);

pub async fn take(State(api): State<Arc<JobApi>>, caller: Caller) -> Result<Body, HttpError> {
    let (address, _) = caller.identify(&api).await?;
    let lease = api.agent.leases.take(&address, Holder::Job, LEASE_TIMEOUT).await;
    let lease =
        lease.map_err(|holder| ApiError::conflict(format!("{holder} is using the profiler at {address}")))?;
    let (reply, closed) = open_reply();
    let hold = async move {
        let _ = timeout(MAX_LEASE, closed).await;
        drop(lease);
    };
    tokio::spawn(async move {
        tokio::join!(hold, note_tracing(&api.agent, &caller.process, true));
        note_tracing(&api.agent, &caller.process, false).await;
    });
    Ok(reply)
}

/// The process says that the host tracer cannot freeze it. That too lasts as long as the reply does, so that it
/// never passes to another process on the same port.
pub async fn declare_immune(State(api): State<Arc<JobApi>>, caller: Caller) -> Result<Body, HttpError> {
    let (address, _) = caller.identify(&api).await?;
    let (declaration, (reply, closed)) = (api.agent.backends.declare_immune(address), open_reply());
    tokio::spawn(async move {
        closed.await;
        drop(declaration);
    });
    Ok(reply)
}

/// A reply with no end, and a future that keeps it alive and completes once the caller has gone.
fn open_reply() -> (Body, impl Future<Output = ()>) {
    let (beats, reply) = mpsc::channel::<Result<&'static str, Infallible>>(1);
    let closed = async move {
        while beats.send(Ok("\n")).await.is_ok() {
            let _ = timeout(HEARTBEAT, beats.closed()).await;
        }
    };
    (Body::from_stream(ReceiverStream::new(reply)), closed)
}
