//! `POST /profiling`, as a Pathways job serves it, so that pathwaysutils' client captures a whole slice.

use std::time::Duration;

use axum::Json;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::json;
use sliceprof_core::capture::View;
use sliceprof_core::spec::{JobRef, Length};
use sliceprof_core::{ApiError, Outcome, Spec, State};
use tonic::service::Routes;

use crate::access::Presented;
use crate::engine::NewCapture;
use crate::http::{read_json, status_of};
use crate::service::Service;

const MAX_BODY: usize = 16 << 10;

/// Pathways ignores other fields. Here an option that would have no effect is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfilingRequest {
    duration_ms: u64,
    repository_path: String,
}

/// An error in the shape that Pathways gives it.
struct HttpError(StatusCode, String);

/// The request has no field for a job, so the operator names the one that it captures.
pub fn add_routes(mut routes: Routes, service: Service, job: JobRef) -> Routes {
    let endpoint = axum::routing::post(async move |request: Request| capture(&service, job, request).await);
    let router = routes.axum_router_mut();
    *router = std::mem::take(router).route("/profiling", endpoint.layer(DefaultBodyLimit::max(MAX_BODY)));
    routes
}

/// Answers when the capture has ended. If the caller hangs up it goes on, as on Pathways.
async fn capture(service: &Service, job: JobRef, request: Request) -> Result<Response, HttpError> {
    let presented = Presented::in_http(request.headers(), request.extensions());
    let caller = service.access.caller(&presented).await?;
    caller.check(&job).await?;

    let unreadable = |cause: String| {
        let shape = r#"send JSON: {"duration_ms": 2000, "repository_path": "gs://BUCKET/PREFIX"}"#;
        HttpError(StatusCode::UNPROCESSABLE_ENTITY, format!("{cause}; {shape}"))
    };
    let body: ProfilingRequest = read_json(request).await.map_err(unreadable)?;

    let spec = Spec {
        length: Length::Duration(Duration::from_millis(body.duration_ms)),
        logdir: Some(body.repository_path.trim().into()),
        ..Spec::new(job)
    };
    let new = NewCapture { caller: caller.name, request_id: None, trigger: None, spec };
    let id = service.engine.create(new).await?;
    Ok(response(service.engine.ended(&id).await?))
}

/// The client reads nothing but the status, so 200 is kept for a capture of every host.
fn response(View { manifest, path, .. }: View) -> Response {
    let mut body = json!({"id": manifest.id, "state": manifest.state, "path": path});
    if manifest.state == State::Succeeded {
        body["response"] = "profiling completed".into();
        return Json(body).into_response();
    }
    let mut detail = manifest.message.unwrap_or_default();
    if let Some(target) = manifest.targets.iter().find(|target| !target.outcome.is_good()) {
        detail +=
            &format!("; {} is {}: {}", target.name, target.outcome, target.message.as_deref().unwrap_or(""));
    }
    body["detail"] = detail.into();
    let is_busy = path.is_none() && manifest.targets.iter().any(|target| target.outcome == Outcome::Busy);
    (if is_busy { StatusCode::CONFLICT } else { StatusCode::BAD_GATEWAY }, Json(body)).into_response()
}

impl From<ApiError> for HttpError {
    fn from(error: ApiError) -> Self {
        Self(status_of(&error), error.message)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Self(status, mut detail) = self;
        let needs_token = status == StatusCode::UNAUTHORIZED;
        if needs_token {
            detail += " (collect_profile takes its token from PATHWAYS_PROFILING_AUTH_TOKEN)";
        }
        let challenge = needs_token.then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(json!({"detail": detail}))).into_response()
    }
}
