//! What the agent offers to the job itself: JSON over HTTP/1.1, which Python speaks with no package installed.
//!
//! This is not a public API, but the Python package and the agent are upgraded apart, so fields are only ever added.

mod caller;
mod captures;
mod hand_in;
mod lease;
mod steps;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_proto::link::job_link_client::JobLinkClient;
use sliceprof_proto::{BoundedListener, Connection, connections_that_fit, error_from_status};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::Agent;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A process needs up to four.
const MAX_CONNECTIONS: usize = 1024;
/// A manifest grows with the job.
const MAX_REPLY: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub listen: Option<SocketAddr>,
}

/// Returns only if it cannot serve.
pub(crate) async fn serve(agent: &Arc<Agent>) -> ApiError {
    let Some(address) = agent.config.injob.listen else { return std::future::pending().await };
    let routes = Router::new()
        .route("/v1/steps", post(steps::report))
        .route("/v1/lease", post(lease::take))
        .route("/v1/immune", post(lease::declare_immune))
        .route("/v1/captures", post(captures::start))
        .route("/v1/captures/{id}", get(captures::follow))
        .route("/v1/captures/{id}/stop", post(captures::stop))
        .route("/v1/traces", put(hand_in::receive))
        .with_state(Arc::new(Door { agent: agent.clone(), reporting: parking_lot::Mutex::default() }));
    let served = async {
        let capacity = MAX_CONNECTIONS.min(connections_that_fit() / 2);
        let listener = BoundedListener::new(TcpListener::bind(address).await?, capacity);
        tracing::info!(%address, "listening for the job");
        axum::serve(listener, routes.into_make_service_with_connect_info::<caller::Ends>()).await
    };
    let cause = served.await.map_or_else(|cause| cause.to_string(), |()| "the server ended".into());
    ApiError::new(
        ErrorCode::Precondition,
        format!("cannot listen on {address}: {cause}; choose another --listen"),
    )
}

type Client = JobLinkClient<Connection>;

struct Door {
    agent: Arc<Agent>,
    /// Kept only while a process here reports the job's steps, so that other hosts cost the coordinator nothing.
    reporting: parking_lot::Mutex<Option<Client>>,
}

impl Door {
    /// A connection apart from the link, so that nothing a job does can delay a clock exchange.
    async fn connect(&self) -> Result<Client, ApiError> {
        Ok(Client::new(self.agent.config.coordinator.connect().await?).max_decoding_message_size(MAX_REPLY))
    }
}

/// Waits for the coordinator's answer, in bounded time.
async fn answer<T>(
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T, ApiError> {
    let answer = timeout(CALL_TIMEOUT, call)
        .await
        .map_err(|_| ApiError::unavailable("the coordinator does not answer"))?;
    answer.map(tonic::Response::into_inner).map_err(error_from_status)
}

/// A refusal on its way to the job.
struct Refused(ApiError);

impl From<ApiError> for Refused {
    fn from(refusal: ApiError) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let status = match self.0.kind {
            ErrorCode::Invalid => StatusCode::BAD_REQUEST,
            ErrorCode::NotFound => StatusCode::NOT_FOUND,
            ErrorCode::Unauthenticated | ErrorCode::Forbidden => StatusCode::FORBIDDEN,
            ErrorCode::Conflict => StatusCode::CONFLICT,
            ErrorCode::Limit => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::Precondition => StatusCode::PRECONDITION_FAILED,
            ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(serde_json::json!({ "error": self.0.message }))).into_response()
    }
}
