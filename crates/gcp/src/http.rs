//! GET requests with a deadline, retries and a bound on the reply.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::{Client, ClientBuilder, RequestBuilder, StatusCode};

pub const TIMEOUT: Duration = Duration::from_secs(10);
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(2);
/// Far above the description of the largest TPU.
const MAX_REPLY: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("{}", root_cause(.0))]
    Transport(#[from] reqwest::Error),
    #[error("HTTP {0}")]
    Overloaded(StatusCode),
    #[error("the reply is far too large")]
    TooLarge,
}

pub fn client(builder: ClientBuilder) -> Result<Client, HttpError> {
    Ok(builder.timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build()?)
}

pub async fn get(request: impl Fn() -> RequestBuilder) -> Result<(StatusCode, String), HttpError> {
    let once = || async {
        let (mut response, mut body) = (request().send().await?, Vec::new());
        let status = response.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(HttpError::Overloaded(status));
        }
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
            if body.len() > MAX_REPLY {
                return Err(HttpError::TooLarge);
            }
        }
        Ok((status, String::from_utf8_lossy(&body).into_owned()))
    };
    once.retry(BACKOFF).await
}

/// An environment variable, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
