//! What the agent offers to the job itself: JSON over HTTP/1.1, which Python speaks with no package installed.
//!
//! This is not a public API: the Python package and the agent must be of one release.

mod api;
mod caller;
mod captures;
mod lease;
mod steps;
mod traces;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post, put};
use sliceprof_core::ApiError;
use sliceprof_net::{BoundedListener, connections_that_fit};
use tokio::net::TcpListener;

use self::api::JobApi;
pub(crate) use self::api::{JobLink, note_tracing};
use crate::agent::Agent;

/// A process needs up to four.
const MAX_CONNECTIONS: usize = 1024;

/// Returns only if it cannot serve.
pub(crate) async fn serve(agent: &Arc<Agent>, bound: Option<TcpListener>) -> ApiError {
    let address = bound.as_ref().and_then(|bound| bound.local_addr().ok()).or(agent.config.listen);
    let Some(address) = address else { return std::future::pending().await };
    let routes = Router::new()
        .route("/v1/steps", post(steps::report))
        .route("/v1/lease", post(lease::take))
        .route("/v1/immune", post(lease::declare_immune))
        .route("/v1/captures", post(captures::start))
        .route("/v1/captures/{id}", get(captures::follow))
        .route("/v1/captures/{id}/stop", post(captures::stop))
        .route("/v1/traces", put(traces::receive))
        .with_state(Arc::new(JobApi { agent: agent.clone(), link: JobLink::default() }));
    let served = async {
        let capacity = MAX_CONNECTIONS.min(connections_that_fit() / 2);
        let listener = match bound {
            Some(bound) => bound,
            None => TcpListener::bind(address).await?,
        };
        let listener = BoundedListener::new(listener, capacity);
        tracing::info!(%address, "listening for the job");
        axum::serve(listener, routes.into_make_service_with_connect_info::<caller::Peer>()).await
    };
    let cause = served.await.map_or_else(|cause| cause.to_string(), |()| "the server ended".into());
    ApiError::precondition(format!("cannot listen on {address}: {cause}; choose another --listen"))
}
