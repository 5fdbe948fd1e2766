//! What every request to the dashboard has: the shared caches, a viewer, and an answer or a refusal.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use moka::future::Cache;
use serde_json::json;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use tokio::sync::Semaphore;

use super::sessions::Sessions;
use super::views;
use crate::access::{Presented, Principal};
use crate::http::{escaped, status_of};
use crate::service::Service;

type ByJob<T> = Arc<[(JobRef, T)]>;

pub(super) struct Dashboard {
    pub service: Service,
    pub sessions: Sessions,
    /// Each job, and its row as JSON.
    pub rows: Cache<(), ByJob<String>>,
    pub pages: Cache<JobRef, Option<Arc<str>>>,
    pub faults: Cache<(), ByJob<Vec<views::Fault>>>,
    /// The turn to read traces for a full report.
    pub reading: Arc<Semaphore>,
}

pub(super) type Shared = State<Arc<Dashboard>>;
pub(super) type Answer = Result<Response, Refusal>;

/// Who asks: by what the API accepts, or else by the token that the browser signed in with.
pub(super) struct Viewer {
    pub caller: Principal,
    pub has_session: bool,
}

impl FromRequestParts<Arc<Dashboard>> for Viewer {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, dashboard: &Arc<Dashboard>) -> Result<Self, Refusal> {
        let mut presented = Presented::in_http(&request.headers, &request.extensions);
        let session = dashboard.sessions.token(&request.headers).filter(|_| presented.token.is_none());
        let has_session = session.is_some();
        presented.token = presented.token.or(session);
        Ok(Self { caller: dashboard.service.access.caller(&presented).await?, has_session })
    }
}

impl Viewer {
    pub fn answer(&self, json: String) -> Answer {
        let name = self.has_session.then(|| [("sliceprof-signed-in-as", escaped(&self.caller.name))]);
        Ok(([(header::CONTENT_TYPE, "application/json")], name, json).into_response())
    }

    pub async fn visible<'a, T>(&self, all: &'a [(JobRef, T)]) -> Result<Vec<&'a (JobRef, T)>, ApiError> {
        let mut visible = Vec::new();
        for item in all {
            if self.caller.covers(&item.0).await? {
                visible.push(item);
            }
        }
        Ok(visible)
    }
}

pub(super) struct Refusal(pub ApiError);

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (status_of(&self.0), Json(json!({"error": self.0.message}))).into_response()
    }
}
