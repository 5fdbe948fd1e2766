//! Finds a TPU's workers on Google Cloud. Nothing here runs unless `--tpu` or `--tpu-vm` asks for it.

pub mod metadata;
pub mod tpu_api;

use std::time::Duration;

use reqwest::{RequestBuilder, StatusCode};
use sliceprof_core::ApiError;

const TIMEOUT: Duration = Duration::from_secs(10);
const TRIES: u32 = 3;
const RETRY: Duration = Duration::from_millis(200);
/// Far above the description of the largest TPU.
const MAX_REPLY: usize = 8 << 20;

fn client(builder: reqwest::ClientBuilder) -> Result<reqwest::Client, ApiError> {
    let built = builder.timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
    built
        .map_err(|cause| ApiError::unavailable(format!("cannot make an HTTP client: {}", root_cause(&cause))))
}

/// Tries again after faults that may pass. The error is the last one's cause.
async fn get(request: impl Fn() -> RequestBuilder) -> Result<(StatusCode, String), String> {
    let once = async || {
        let broken = |cause: reqwest::Error| root_cause(&cause);
        let (mut response, mut body) = (request().send().await.map_err(broken)?, Vec::new());
        let status = response.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(format!("HTTP {status}"));
        }
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend(chunk);
            if body.len() > MAX_REPLY {
                return Err("the reply is far too large".into());
            }
        }
        Ok((status, String::from_utf8_lossy(&body).into_owned()))
    };
    for tries in 1..TRIES {
        if let Ok(reply) = once().await {
            return Ok(reply);
        }
        tokio::time::sleep(RETRY * tries).await;
    }
    once().await
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
