//! What the handlers share: the way to the coordinator, and errors as HTTP.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_net::Connection;
use sliceprof_proto::error_from_status;
use sliceprof_proto::link::job_link_client::JobLinkClient;
use sliceprof_proto::link::{Process, StepReply, StepReport, TracingNote};
use tokio::time::timeout;

use crate::agent::Agent;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A manifest grows with the job.
const MAX_REPLY: usize = 64 << 20;

type Client = JobLinkClient<Connection>;

pub struct JobApi {
    pub agent: Arc<Agent>,
    pub link: JobLink,
}

/// Kept only while a process here reports the job's steps, so that other hosts cost the coordinator nothing.
#[derive(Default)]
pub struct JobLink(parking_lot::Mutex<Option<Client>>);

impl JobLink {
    pub async fn report_steps(&self, agent: &Agent, report: StepReport) -> Result<StepReply, ApiError> {
        let kept = self.0.lock().take();
        let mut client = match kept {
            Some(client) => client,
            None => connect(agent).await?,
        };
        let reply = answer(client.report_steps(report)).await?;
        if reply.pause_ms == 0 {
            *self.0.lock() = Some(client);
        }
        Ok(reply)
    }
}

impl JobApi {
    pub async fn connect(&self) -> Result<Client, ApiError> {
        connect(&self.agent).await
    }
}

/// A connection apart from the link, so that nothing a job does can delay a clock exchange.
async fn connect(agent: &Agent) -> Result<Client, ApiError> {
    Ok(Client::new(agent.config.coordinator.connect().await?).max_decoding_message_size(MAX_REPLY))
}

/// Keeps the slow-step trigger from taking the trace's cost for a slowdown.
pub async fn note_tracing(agent: &Agent, process: &Process, is_tracing: bool) {
    let note = TracingNote { process: Some(process.clone()), is_tracing };
    if let Err(refusal) = async { answer(connect(agent).await?.note_tracing(note)).await }.await {
        tracing::debug!("could not tell the coordinator of the job's own trace: {refusal}");
    }
}

/// Waits for the coordinator's answer, in bounded time.
pub async fn answer<T>(
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T, ApiError> {
    let answer = timeout(CALL_TIMEOUT, call)
        .await
        .map_err(|_| ApiError::unavailable("the coordinator does not answer"))?;
    answer.map(tonic::Response::into_inner).map_err(error_from_status)
}

/// An error on its way to the job.
pub struct HttpError(ApiError);

impl From<ApiError> for HttpError {
    fn from(refusal: ApiError) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for HttpError {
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
