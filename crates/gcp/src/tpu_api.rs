//! From a TPU's name to its workers, through the Cloud TPU API.

use std::time::Duration;

use object_store::RetryConfig;
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use sliceprof_core::{ApiError, ErrorCode};

use crate::credentials::storage_builder;
use crate::http::{TIMEOUT, client, get, root_cause, variable};
use crate::metadata::{Metadata, MetadataError};

const DEFAULT_ENDPOINT: &str = "https://tpu.googleapis.com";
/// The variable that points gcloud elsewhere, as for a private endpoint.
const ENDPOINT_VARIABLE: &str = "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU";

/// It has no `Debug`, so that the token cannot reach a log.
pub struct TpuApi {
    http: Client,
    endpoint: String,
    token: String,
    project: String,
    zone: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    state: String,
    network_endpoints: Vec<Endpoint>,
}

/// Its `port` is the runtime's, not the profiler's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    ip_address: Option<String>,
}

impl TpuApi {
    /// The project and the zone default to this VM's.
    pub async fn open(project: Option<&str>, zone: Option<&str>) -> Result<Self, ApiError> {
        let ask_for = |flag| move |error: MetadataError| ApiError::invalid(format!("{error}; give {flag}"));
        let project = match project {
            Some(project) => project.into(),
            None => Metadata::new()?.project().await.map_err(ask_for("--gcp_project and --tpu_zone"))?,
        };
        let zone = match zone {
            Some(zone) => zone.into(),
            None => Metadata::new()?.zone().await.map_err(ask_for("--tpu_zone"))?,
        };
        check_path_part("--gcp_project", &project)?;
        check_path_part("--tpu_zone", &zone)?;
        let endpoint =
            variable(ENDPOINT_VARIABLE).unwrap_or(DEFAULT_ENDPOINT.into()).trim_end_matches('/').into();
        let http = client(Client::builder())
            .map_err(|cause| ApiError::unavailable(format!("cannot make an HTTP client: {cause}")))?;
        Ok(Self { http, endpoint, token: token().await?, project, zone })
    }

    /// The workers' internal addresses.
    pub async fn workers(&self, name: &str) -> Result<Vec<String>, ApiError> {
        check_path_part("--tpu", name)?;
        let Self { endpoint, project, zone, .. } = self;
        let url = format!("{endpoint}/v2/projects/{project}/locations/{zone}/nodes/{name}");
        let tpu = format!("TPU {name} in zone {zone} of project {project}");
        let failed = |cause: &dyn std::fmt::Display| {
            ApiError::unavailable(format!("cannot look up {tpu}: {cause}; try again, or give --service_addr"))
        };

        let (status, body) =
            get(|| self.http.get(&url).bearer_auth(&self.token)).await.map_err(|cause| failed(&cause))?;
        let refuse = |kind, message| Err(ApiError::new(kind, message));
        let node: Node = match status {
            StatusCode::OK => serde_json::from_str(&body).map_err(|_| failed(&"the reply is not a node"))?,
            StatusCode::NOT_FOUND => {
                let message = format!("there is no {tpu}; check --tpu, --tpu_zone and --gcp_project");
                return refuse(ErrorCode::NotFound, message);
            }
            _ => {
                let message = format!(
                    "the Cloud TPU API refuses to describe {tpu} (HTTP {status}: {}); these credentials need \
                     tpu.nodes.get and the cloud-platform scope. On the TPU's own VMs, --tpu-vm needs neither",
                    self.explanation(&body)
                );
                return refuse(ErrorCode::Forbidden, message);
            }
        };
        if node.state != "READY" {
            let message = format!("{tpu} is {}, not READY; capture when it is running", node.state);
            return refuse(ErrorCode::Precondition, message);
        }
        let hosts: Option<Vec<_>> =
            node.network_endpoints.into_iter().map(|worker| worker.ip_address).collect();
        hosts.filter(|hosts| !hosts.is_empty()).ok_or_else(|| failed(&"its workers have no addresses"))
    }

    fn explanation(&self, body: &str) -> String {
        let reply: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
        let text =
            reply.pointer("/error/message").and_then(|text| text.as_str()).unwrap_or("no reason given");
        if self.token.is_empty() { text.into() } else { text.replace(&self.token, "[token]") }
    }
}

/// From the same chain as for a `gs://` logdir: a key in the environment, gcloud's login, or the VM's account.
async fn token() -> Result<String, ApiError> {
    let retry =
        RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
    let fetch = async {
        // The builder wants a bucket's name. No request goes to it.
        let store = storage_builder().with_bucket_name("unused").with_retry(retry).build()?;
        store.credentials().get_credential().await
    };
    let cause = match tokio::time::timeout(TIMEOUT * 2, fetch).await {
        Ok(Ok(credential)) => return Ok(credential.bearer.clone()),
        Ok(Err(error)) => root_cause(&error),
        Err(_) => "no answer".into(),
    };
    Err(ApiError::new(
        ErrorCode::Unauthenticated,
        format!(
            "found no Google credentials to look up --tpu with ({cause}); run `gcloud auth application-default \
             login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        ),
    ))
}

/// A project may have a domain, as in `example.com:ml`.
fn check_path_part(flag: &str, text: &str) -> Result<(), ApiError> {
    let is_plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:".contains(&b));
    if is_plain && text.len() <= 128 && text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(ApiError::invalid(format!("{flag} {text:?} is not a name; give the short one, as gcloud lists it")))
}
