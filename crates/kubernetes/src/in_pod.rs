//! Reaches the coordinator from a pod that has only what every pod has, a token and the API server's address.
//!
//! The coordinator's Service says whether it takes pods' own tokens. Asking the API server for it needs no cluster DNS,
//! which a hostNetwork pod may lack, and keeps the token from going to any address that the cluster does not vouch for.
//! The Service also holds the coordinator's CA, since a pod can mount no Secret of another namespace.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config, ResourceExt};
use serde_json::Value;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Address, ApiError};
use sliceprof_net::{Credentials, Dialer, Locator};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::client::KubeError;
use crate::discovery::run_agent_prefix;

const TOKEN_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Where `helm install sliceprof --namespace sliceprof` puts it.
const USUAL_SERVICE: (&str, &str) = ("sliceprof-coordinator", "sliceprof");
const URL_ANNOTATION: &str = "sliceprof.dev/run-url";
const CA_ANNOTATION: &str = "sliceprof.dev/ca";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// Every pod of a job asks, so an answer is kept long.
const ANSWER_TTL: Duration = Duration::from_secs(120);
const OUTAGE_TTL: Duration = Duration::from_secs(5);

/// How the agent's name must begin, if its token is a pod's. Only the coordinator verifies the token.
pub fn agent_name_prefix(credentials: &Credentials) -> Option<String> {
    let token =
        std::fs::read_to_string(credentials.token_file.as_deref().unwrap_or(Path::new(TOKEN_FILE))).ok()?;
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    let claim = |path| claims["kubernetes.io"].pointer(path)?.as_str();
    Some(run_agent_prefix(claim("/namespace")?, claim("/pod/name")?, claim("/pod/uid")?))
}

/// In a LeaderWorkerSet, this pod's group as a job of its own. The group's StatefulSet is named after its leader.
pub fn own_group() -> Option<JobRef> {
    let leader = std::env::var("LWS_LEADER_ADDRESS").ok()?;
    let [name, _subdomain, namespace] = leader.split('.').collect::<Vec<_>>()[..] else { return None };
    format!("{namespace}/statefulset/{name}").parse().ok()
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(TOKEN_FILE).exists()
}

/// For a sidecar or a client with a token of its own. `None` outside a pod, if the user has said how to use TLS, or
/// for a `url` that is no Service of this cluster.
pub fn with_cluster_ca(url: &str, credentials: &Credentials) -> Option<Dialer> {
    let has_tls_files = credentials.ca_file.is_some() || credentials.identity_files.is_some();
    if !is_in_pod() || credentials.token_file.is_none() || has_tls_files || url.contains(',') {
        return None;
    }
    Some(ServiceLocator::dialer(service_in(url)?, Some(url), credentials))
}

/// For `sliceprof run`, which sends the pod's token. `None` outside a pod, with credentials of the user's own, or
/// for a `url` that is no Service of this cluster.
pub fn dialer(url: Option<&str>, credentials: &Credentials) -> Option<Dialer> {
    if !is_in_pod() || credentials.token_file.is_some() || credentials.identity_files.is_some() {
        return None;
    }
    Some(ServiceLocator::dialer(url.map_or(Some(USUAL_SERVICE), service_in)?, url, credentials))
}

/// Whether the chart is installed in its usual place, and takes pods under `sliceprof run`.
pub async fn has_usual_coordinator() -> Result<bool, ApiError> {
    let service = read_service(USUAL_SERVICE.0, USUAL_SERVICE.1).await?;
    Ok(service.is_some_and(|service| service.annotations().contains_key(URL_ANNOTATION)))
}

/// `None` if there is none that pods may read.
async fn read_service(name: &str, namespace: &str) -> Result<Option<Service>, KubeError> {
    let config = Config::incluster().map_err(|cause| KubeError::Unreachable(cause.to_string()))?;
    let services = Api::namespaced(Client::try_from(config)?, namespace);
    match timeout(REQUEST_TIMEOUT, services.get(name)).await?.map_err(KubeError::from) {
        Err(KubeError::Forbidden(_) | KubeError::NotFound(_)) => Ok(None),
        found => found.map(Some),
    }
}

/// The name and namespace in `[SCHEME://]NAME.NAMESPACE.svc[.DOMAIN][:PORT]`.
fn service_in(url: &str) -> Option<(&str, &str)> {
    match host_in(url).split('.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] => Some((name, namespace)),
        _ => None,
    }
}

fn host_in(url: &str) -> &str {
    url.trim().rsplit("://").next().and_then(|rest| rest.split([':', '/']).next()).unwrap_or_default()
}

#[derive(Debug)]
struct ServiceLocator {
    name: String,
    namespace: String,
    credentials: Credentials,
    /// As the user gave it.
    url: Option<String>,
    /// The last answer, and until when it holds.
    last: Mutex<Option<(Result<Dialer, ApiError>, Instant)>>,
}

#[async_trait::async_trait]
impl Locator for ServiceLocator {
    async fn locate(&self) -> Result<Dialer, ApiError> {
        let mut last = self.last.lock().await;
        let (answer, expires) = match last.take() {
            Some(known) if Instant::now() < known.1 => known,
            expired => match read_service(&self.name, &self.namespace).await {
                Ok(service) => (self.through(service), Instant::now() + ANSWER_TTL),
                Err(outage) => {
                    let earlier = expired.and_then(|(answer, _)| answer.ok());
                    let earlier =
                        earlier.or_else(|| self.credentials.token_file.as_ref().and(self.through(None).ok()));
                    (earlier.ok_or_else(|| outage.into()), Instant::now() + OUTAGE_TTL)
                }
            },
        };
        last.insert((answer, expires)).0.clone()
    }
}

impl ServiceLocator {
    fn dialer((name, namespace): (&str, &str), url: Option<&str>, credentials: &Credentials) -> Dialer {
        Dialer::located_by(Self {
            name: name.into(),
            namespace: namespace.into(),
            credentials: credentials.clone(),
            url: url.map(Into::into),
            last: Mutex::default(),
        })
    }

    fn through(&self, service: Option<Service>) -> Result<Dialer, ApiError> {
        let (Self { name, namespace, .. }, service) = (self, service.unwrap_or_default());
        let ca = service.annotations().get(CA_ANNOTATION).cloned();
        let takes_pod_tokens = service.annotations().get(URL_ANNOTATION);
        let Some(url) = takes_pod_tokens.filter(|_| self.credentials.token_file.is_none()) else {
            let given = self.url.as_deref().ok_or_else(|| {
                ApiError::unavailable(format!(
                    "no coordinator at Service {name} in namespace {namespace} takes this pod's token; have the operator \
                     install the chart with run.enabled, or set SLICEPROF_COORDINATOR to another NAME.NAMESPACE.svc"
                ))
            })?;
            // A Service with a CA speaks only TLS, whatever scheme a pod's manifest names.
            let secured = ca
                .as_ref()
                .map(|_| format!("https://{}", given.trim().rsplit("://").next().unwrap_or(given)));
            return Dialer::new(
                secured.as_deref().unwrap_or(given),
                Credentials { ca, ..self.credentials.clone() },
            );
        };
        let ip = service.spec.as_ref().and_then(|spec| spec.cluster_ip.clone()).filter(|ip| ip != "None");
        let by_address = ip.zip(url.split_once("://")).and_then(|(host, (scheme, rest))| {
            Some(format!("{scheme}://{}", Address { host, port: rest.parse::<Address>().ok()?.port }))
        });
        let credentials = Credentials {
            token_file: Some(TOKEN_FILE.into()),
            ca,
            server_name: Some(host_in(url).into()),
            ..self.credentials.clone()
        };
        Dialer::new(by_address.as_ref().unwrap_or(url), credentials)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_of_a_service_is_looked_up() {
        for url in ["c.ops.svc", "https://c.ops.svc:7450/", "c.ops.svc.cluster.local:7450"] {
            assert_eq!(service_in(url), Some(("c", "ops")), "{url}");
        }
        for url in ["http://10.0.0.2:7450", "c.ops.example.com:7450", "svc", ""] {
            assert_eq!(service_in(url), None, "{url}");
        }
    }
}
