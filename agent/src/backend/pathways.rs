//! The HTTP server that pathwaysutils puts in place of XLA's. The job writes its own files, to Cloud Storage.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use sliceprof_core::artifact::{Artifact, ArtifactPath, Format};
use sliceprof_core::link::Assignment;
use sliceprof_core::time::millis;
use sliceprof_core::{Address, ApiError, Outcome};
use sliceprof_logdir::{Location, Logdir};
use tokio::time::{Instant, sleep_until, timeout};

use super::Locality;
use super::{
    Prepared, Profiler, REPLY_TIMEOUT, RecordRequest, Recorded, Result, is_this_host, no_answer, went_away,
};
use crate::error::TargetError;

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY: usize = 64 << 10;
const MAX_DETAIL: usize = 500;
/// A result is kept in the coordinator's state, so its list must stay short.
const MAX_FILES: usize = 32;

/// Where the server's bearer token comes from.
#[derive(Clone, Debug, Default)]
pub struct Token {
    /// Read for each capture, so that it can be rotated. Unset means `PATHWAYS_PROFILING_AUTH_TOKEN`, as for the
    /// job itself, which need not be set.
    pub file: Option<PathBuf>,
    /// It may go to another host, although the server speaks no TLS.
    pub insecure: bool,
}

#[derive(Debug, thiserror::Error)]
enum TokenError {
    #[error("cannot read --pathways-token-file {0}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0} does not hold a token; it must be one line of ASCII")]
    Malformed(String),
}

impl Token {
    const VARIABLE: &str = "PATHWAYS_PROFILING_AUTH_TOKEN";

    pub fn check(&self) -> Result<(), ApiError> {
        self.read().map(drop).map_err(|error| ApiError::invalid(error.to_string()))
    }

    fn read(&self) -> Result<Option<String>, TokenError> {
        let (text, source) = match &self.file {
            None => (std::env::var(Self::VARIABLE).unwrap_or_default(), Self::VARIABLE.into()),
            Some(path) => (
                std::fs::read_to_string(path).map_err(|cause| TokenError::Unreadable(path.clone(), cause))?,
                format!("--pathways-token-file {}", path.display()),
            ),
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        match (token, &self.file) {
            ("", None) => Ok(None),
            _ if !token.is_empty() && token.bytes().all(|b| matches!(b, b' '..=b'~')) => {
                Ok(Some(token.into()))
            }
            _ => Err(TokenError::Malformed(source)),
        }
    }
}

/// A request with no fields records nothing, and the server checks the token before it misses them.
pub async fn prepare(token: &Token, locality: Locality, address: &Address) -> Result<Prepared> {
    // A node's agent dials any tenant's pods, and none of them may learn another's token.
    let is_trusted = (token.insecure && locality != Locality::NodePods) || is_this_host(address).await;
    let token = if is_trusted { token.read() } else { Ok(None) };
    let token = token.map_err(|error| TargetError::failed(error.to_string()))?;
    let server = Box::new(Server { http: client()?, address: address.clone(), token });

    let began = Instant::now();
    let message = match timeout(REPLY_TIMEOUT, server.post(json!({})))
        .await
        .map_err(|_| no_answer(address))?
    {
        Ok((StatusCode::UNPROCESSABLE_ENTITY, _)) => {
            return Ok(Prepared::unscheduled(server, began.elapsed()));
        }
        Ok((StatusCode::UNAUTHORIZED, _)) if is_trusted => return Err(server.unauthorized()),
        Ok((StatusCode::UNAUTHORIZED, _)) if locality != Locality::NodePods => {
            return Err(TargetError::failed(format!(
                "{address} wants a token, which would cross the network in plain text; capture on its host, or \
                 accept that with --insecure"
            )));
        }
        Ok((StatusCode::UNAUTHORIZED, _)) => {
            return Err(TargetError::failed(format!(
                "{address} wants a token, which an agent sends only within its own pod; run the agent as a sidecar"
            )));
        }
        Ok((status, _)) => {
            format!(
                "{address} answers, but not as a Pathways profiler server (HTTP {status}); check the port"
            )
        }
        Err(error) if error.is_connect() => format!(
            "cannot connect to {address}: {}; call pathwaysutils.initialize() and then \
             jax.profiler.start_server({}) in the job",
            root_cause(&error),
            address.port
        ),
        Err(error) => format!(
            "{address} answers, but not as a Pathways profiler server ({}); without Pathways, use --backend xla",
            root_cause(&error)
        ),
    };
    Err(TargetError::new(Outcome::Unreachable, message))
}

/// The token goes to the address that was named and nowhere else: no proxy, no redirect.
fn client() -> Result<Client> {
    let builder = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        // The server speaks no TLS, and the host may have no certificates to load.
        .tls_certs_only([])
        // It closes idle connections after 5 s, and a request that meets the close cannot be sent again.
        .pool_max_idle_per_host(0)
        .connect_timeout(REPLY_TIMEOUT)
        .tcp_keepalive(Duration::from_secs(10));
    builder.build().map_err(|cause| TargetError::failed(format!("cannot make an HTTP client: {cause}")))
}

struct Server {
    http: Client,
    address: Address,
    token: Option<String>,
}

/// Nothing can end a window early. The server ends it on its own timer, whether or not we still listen.
#[async_trait::async_trait]
impl Profiler for Server {
    async fn record(self: Box<Self>, request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)> {
        let RecordRequest { assignment, target, starts, duration, .. } = request;
        let folder = folder_for(assignment, target);
        sleep_until(starts).await;
        let began = Instant::now();
        let reply = self.post(json!({"duration_ms": millis(duration), "repository_path": folder})).await;
        let (status, detail) = reply.map_err(|error| went_away(&self.address, &root_cause(&error)))?;
        if status != StatusCode::OK {
            return Err(self.error_for(status, &detail, began.elapsed() < duration));
        }
        list_files(&folder).await
    }
}

impl Server {
    /// Gives the status, and the server's explanation if it has one.
    async fn post(&self, body: Value) -> reqwest::Result<(StatusCode, String)> {
        let mut request = self.http.post(format!("http://{}/profiling", self.address)).json(&body);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let (mut response, mut reply) = (request.send().await?, Vec::new());
        while reply.len() < MAX_REPLY
            && let Some(chunk) = response.chunk().await?
        {
            reply.extend(chunk);
        }
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let mut detail = reply.get("detail").and_then(Value::as_str).unwrap_or("no reason given").to_owned();
        if let Some(token) = &self.token {
            detail = detail.replace(token, "[token]");
        }
        Ok((response.status(), detail.chars().take(MAX_DETAIL).collect()))
    }

    fn error_for(&self, status: StatusCode, detail: &str, before_the_end: bool) -> TargetError {
        let address = &self.address;
        let is_busy =
            ["already being taken", "already been started"].iter().any(|text| detail.contains(text));
        match status {
            StatusCode::UNAUTHORIZED => self.unauthorized(),
            StatusCode::CONFLICT if is_busy => TargetError::new(
                Outcome::Busy,
                format!("another trace is being taken at {address}; capture again when it ends"),
            ),
            StatusCode::INTERNAL_SERVER_ERROR if before_the_end => TargetError::new(
                Outcome::Busy,
                format!(
                    "{address} would not start (HTTP 500), which from pathwaysutils up to 0.1.11 usually means that \
                     another trace is being taken; capture again when it ends, or see the job's log"
                ),
            ),
            StatusCode::BAD_REQUEST => TargetError::failed(format!(
                "{address} refuses the logdir: {detail}; choose one under the job's \
                 PATHWAYS_PROFILING_ALLOWED_GCS_BUCKETS"
            )),
            _ => TargetError::failed(format!(
                "the profiler at {address} failed (HTTP {}): {detail}; see the job's log, and check that the job \
                 may write to the logdir",
                status.as_u16()
            )),
        }
    }

    fn unauthorized(&self) -> TargetError {
        let cause = if self.token.is_some() { "refuses our token" } else { "wants a token" };
        TargetError::failed(format!(
            "{} {cause}; give the job's own in {} or --pathways-token-file, where the agent or the direct capture runs",
            self.address,
            Token::VARIABLE
        ))
    }
}

/// The job names no files, so each window gets a folder of its own to list.
pub(super) fn folder_for(assignment: &Assignment, target: &str) -> String {
    format!("{}/pathways/{}/{target}", assignment.logdir.trim_end_matches('/'), assignment.session)
}

pub(super) async fn list_files(folder: &str) -> Result<(Recorded, Vec<String>)> {
    let list = async { Ok(Logdir::open(Location::parse(folder)?)?.list(MAX_FILES + 1).await?) };
    let listed: Result<_, Box<dyn std::error::Error + Send + Sync>> =
        timeout(LIST_TIMEOUT, list).await.unwrap_or_else(|_| Err("the bucket does not answer".into()));
    let (found, warning) = match listed {
        Ok(found) if found.iter().all(|(_, bytes)| *bytes == 0) => {
            let message = format!(
                "the job reported success but wrote nothing to {folder}; check its log, and that it may write there"
            );
            return Err(TargetError::new(Outcome::Empty, message));
        }
        Ok(found) if found.len() > MAX_FILES => {
            (found, Some(format!("only the first {MAX_FILES} files of {folder} are listed")))
        }
        Ok(found) => (found, None),
        Err(cause) => (Vec::new(), Some(format!("the job wrote to {folder}, which is unchecked: {cause}"))),
    };
    let artifact = |(url, bytes): (String, u64)| {
        let format = Format::from_file_name(&url);
        Artifact { format, path: ArtifactPath::Url(url), bytes: Some(bytes), sha256: None }
    };
    Ok((Recorded::Stored(found.into_iter().take(MAX_FILES).map(artifact).collect()), Vec::from_iter(warning)))
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
