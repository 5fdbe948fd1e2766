//! What the endpoints that are not gRPC share.

use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use sliceprof_core::{ApiError, ErrorCode};
use tokio::time::timeout;

const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub fn status_of(error: &ApiError) -> StatusCode {
    match error.kind {
        ErrorCode::Invalid => StatusCode::BAD_REQUEST,
        ErrorCode::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::Conflict | ErrorCode::Precondition => StatusCode::CONFLICT,
        ErrorCode::Limit => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// The request's body, or why it cannot be read.
pub async fn read_json<T: DeserializeOwned>(request: Request) -> Result<T, String> {
    let body = timeout(BODY_TIMEOUT, Json::from_request(request, &())).await;
    let Json(body) = body.map_err(|_| "the body did not arrive")?.map_err(|refusal| refusal.body_text())?;
    Ok(body)
}

/// `text` as one segment of a URL.
pub fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}
