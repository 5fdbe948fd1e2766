//! Requests to the API server, each with a deadline, read into whatever type holds just the fields we use.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use kube::api::{GetParams, ListParams, PostParams};
use kube::core::{Request, request};
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sliceprof_core::ApiError;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::misconfigured;

const TIMEOUT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_secs(1);
/// Each takes a connection, which the next request reuses: thousands of agents cost no more handshakes than this.
const REQUESTS_AT_ONCE: usize = 24;
/// A training pod is some 10 kB of JSON, and only one page of it is in memory at a time.
const PAGE_SIZE: u32 = 250;

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    turns: Arc<Semaphore>,
}

#[derive(Debug, thiserror::Error)]
pub enum KubeError {
    #[error("the Kubernetes API server refuses: {message}{}", remedy(*code))]
    Refused { code: u16, message: String },
    #[error("the Kubernetes API server gives no answer: {0}")]
    Silent(String),
}

fn remedy(code: u16) -> &'static str {
    if code == 403 { "; have the operator grant that to the coordinator" } else { "" }
}

impl KubeError {
    pub fn is(&self, status: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status)
    }
}

impl From<kube::Error> for KubeError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused { code: status.code, message: status.message },
            other => {
                let causes = std::iter::successors(Some(&other as &dyn Error), |error| (*error).source());
                Self::Silent(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

impl From<KubeError> for ApiError {
    fn from(error: KubeError) -> Self {
        ApiError::unavailable(error.to_string())
    }
}

/// The objects of one kind in `namespace`, or in the whole cluster.
pub fn collection(api_version: &str, plural: &str, namespace: Option<&str>) -> Request {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    Request::new(format!("/{root}/{api_version}{scope}/{plural}"))
}

impl Api {
    pub async fn connect() -> Result<Self, ApiError> {
        let unusable = |cause: &dyn Error| {
            misconfigured(format!(
                "cannot find a Kubernetes cluster: {cause}; run in a pod, or set KUBECONFIG"
            ))
        };
        let mut config = Config::infer().await.map_err(|cause| unusable(&cause))?;
        // A proxy in the environment is there for the buckets.
        config.proxy_url = None;
        let url = config.cluster_url.clone();
        let api = Self::new(Client::try_from(config).map_err(|cause| unusable(&cause))?);
        let mut has_complained = false;
        loop {
            match api.send::<Value>(Request::new("/version").list(&ListParams::default())).await {
                Ok(_) => return Ok(api),
                Err(error) if error.is(401) => {
                    return Err(misconfigured(format!("{error}; check the credentials for {url}")));
                }
                Err(error) if !has_complained => tracing::warn!(%url, "{error}; trying again until it works"),
                Err(_) => {}
            }
            has_complained = true;
            sleep(RETRY).await;
        }
    }

    fn new(client: Client) -> Self {
        Self { client, turns: Arc::new(Semaphore::new(REQUESTS_AT_ONCE)) }
    }

    /// The same server with a queue of its own, so that a flood of one kind of request holds up no other.
    pub fn own_lane(&self) -> Self {
        Self::new(self.client.clone())
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<T, KubeError> {
        let request =
            request.map_err(|cause| KubeError::Refused { code: 400, message: cause.to_string() })?;
        let exchange = async {
            let _turn = self.turns.acquire().await;
            self.client.request_text(request).await
        };
        let text =
            timeout(TIMEOUT, exchange).await.map_err(|cause| KubeError::Silent(cause.to_string()))??;
        serde_json::from_str(&text).map_err(|cause| KubeError::Silent(cause.to_string()))
    }

    /// `None` if the object does not exist, or its kind is not installed.
    pub async fn get<T: DeserializeOwned>(&self, from: &Request, name: &str) -> Result<Option<T>, KubeError> {
        match self.send(from.get(name, &GetParams::default())).await {
            Err(error) if error.is(404) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn create<T: DeserializeOwned>(&self, within: &Request, object: Value) -> Result<T, KubeError> {
        self.send(within.create(&PostParams::default(), object.to_string().into())).await
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        from: &Request,
        which: ListParams,
    ) -> Result<Vec<T>, KubeError> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: kube::core::ListMeta,
            items: Vec<T>,
        }
        let (mut which, mut items) = (which.limit(PAGE_SIZE), Vec::new());
        loop {
            let page: Page<T> = self.send(from.list(&which)).await?;
            items.extend(page.items);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => which = which.continue_token(&token),
                None => return Ok(items),
            }
        }
    }
}
