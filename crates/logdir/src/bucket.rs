//! A bucket's HTTP client, which waits as long as real buckets need.
//!
//! A new bucket takes minutes to scale to a whole slice, and a new pod's metadata server takes seconds to give tokens.
//! `object_store`'s own retries last under a second, ignore `Retry-After`, and hide the status from the caller.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use http::StatusCode;
use object_store::ClientConfigKey::{ReadTimeout, Timeout};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::gcp::GoogleConfigKey;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// For one request. Its token, which has four minutes left when it is signed, outlasts this.
const MAX_DELAY: Duration = Duration::from_secs(180);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(16))
    .with_jitter()
    .without_max_times();
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// For so long a pod may get no token, and still be going to.
const POD_WARM_UP: Duration = Duration::from_secs(120);

/// A service sets it as it starts, by making its [`crate::Logdirs`].
pub(crate) static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Why a request was given up.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("{0}")]
    Denied(String),
    #[error("no token can be had: {0}")]
    NoToken(String),
    #[error("the bucket is overloaded (HTTP {0})")]
    Overloaded(StatusCode),
}

/// A request is waiting to be sent again.
#[derive(Clone, Debug, Default)]
pub struct Delay {
    pub cause: String,
    pub pause: Duration,
}

/// `timeout` is the longest wait for a reply, and then for its next bytes, unless the environment sets another.
/// `delays` is told of each wait.
pub fn open_bucket(
    scheme: &str,
    bucket: &str,
    timeout: &str,
    delays: watch::Sender<Delay>,
) -> object_store::Result<Arc<dyn ObjectStore>> {
    // These are for broken connections, and few: callers retry whole files, and say meanwhile what is wrong.
    let retry =
        RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
    let timeout = |variable| std::env::var(variable).unwrap_or_else(|_| timeout.into());
    if scheme == "s3" {
        let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
        let builder = builder.with_config(AmazonS3ConfigKey::Client(Timeout), timeout("AWS_TIMEOUT"));
        return Ok(Arc::new(builder.with_http_connector(Connector(delays)).build()?));
    }
    let builder = sliceprof_gcp::storage_builder().with_bucket_name(bucket).with_retry(retry);
    let builder = builder.with_config(GoogleConfigKey::Client(Timeout), timeout("GOOGLE_TIMEOUT"));
    Ok(Arc::new(builder.with_http_connector(Connector(delays)).build()?))
}

#[derive(Debug)]
struct Connector(watch::Sender<Delay>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // A download goes on for as long as bytes come.
        let silence = options.get_config_value(&ReadTimeout).or_else(|| options.get_config_value(&Timeout));
        let options = options.clone().with_timeout_disabled();
        let options =
            silence.into_iter().fold(options, |options, limit| options.with_config(ReadTimeout, limit));
        let inner = ReqwestConnector::default().connect(&options)?;
        Ok(HttpClient::new(BackingOff { inner, delays: self.0.clone() }))
    }
}

#[derive(Debug)]
struct BackingOff {
    inner: HttpClient,
    delays: watch::Sender<Delay>,
}

#[async_trait::async_trait]
impl HttpService for BackingOff {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (began, mut pauses, wants_token) = (Instant::now(), BACKOFF.build(), asks_for_token(&request));
        loop {
            let reply = self.inner.execute(request.clone()).await;
            let is_overloaded = reply.as_ref().is_ok_and(|reply| is_overload(reply.status()));
            let asked_for = reply.as_ref().ok().and_then(retry_after).unwrap_or_default();
            let mut kind = HttpErrorKind::Unknown;
            let rejection = match reply {
                Ok(reply) if wants_token && !reply.status().is_success() => {
                    Rejection::NoToken(format!("{} answers {}", request.uri(), describe(reply).await))
                }
                Err(cause) if wants_token => {
                    kind = cause.kind();
                    Rejection::NoToken(format!("{} does not answer", request.uri()))
                }
                Ok(reply) if is_overloaded => Rejection::Overloaded(reply.status()),
                Ok(reply) if matches!(reply.status().as_u16(), 401 | 403) => {
                    Rejection::Denied(describe(reply).await)
                }
                reply => return reply,
            };
            let pause = pauses.next().unwrap_or_default().max(asked_for);
            if !(is_overloaded || wants_token && is_new_pod()) || began.elapsed() + pause > MAX_DELAY {
                return Err(HttpError::new(kind, rejection));
            }
            self.delays.send_replace(Delay { cause: rejection.to_string(), pause });
            sleep(pause).await;
        }
    }
}

fn asks_for_token(request: &HttpRequest) -> bool {
    let path = request.uri().path();
    // Where AWS_IMDSV1_FALLBACK is set, object_store must see this request's refusal itself.
    let has_fallback = path == "/latest/api/token" && std::env::var_os("AWS_IMDSV1_FALLBACK").is_some();
    (path.ends_with("/token") || path.starts_with("/latest/meta-data/")) && !has_fallback
}

fn is_overload(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
}

fn is_new_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && STARTED.elapsed() < POD_WARM_UP
}

fn retry_after(reply: &HttpResponse) -> Option<Duration> {
    let seconds = reply.headers().get(http::header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}

async fn describe(reply: HttpResponse) -> String {
    let (status, body) = (reply.status(), reply.into_body().bytes().await.unwrap_or_default());
    format!("{status}: {}", String::from_utf8_lossy(&body[..body.len().min(2048)]).trim())
}
