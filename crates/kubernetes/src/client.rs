//! Requests to the API server, with a deadline for each and a limit on how many run at once.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Config};
use sliceprof_core::ApiError;
use tokio::sync::Semaphore;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use crate::text::clip;

const EVENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_EVENT_NOTE: usize = 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// Each takes a connection, which the next request reuses: thousands of agents cost no more handshakes than this.
const MAX_CONCURRENT_REQUESTS: usize = 24;

#[derive(Clone)]
pub struct KubeClient {
    pub inner: Client,
    permits: Arc<Semaphore>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum KubeError {
    #[error("the Kubernetes API server cannot read the request: {0}")]
    BadRequest(String),
    #[error("the Kubernetes API server does not accept the coordinator's credentials: {0}")]
    Unauthorized(String),
    #[error("the Kubernetes API server refuses: {0}; have the operator grant that to the coordinator")]
    Forbidden(String),
    /// The object does not exist, or its kind is not installed.
    #[error("the Kubernetes API server has no such object: {0}")]
    NotFound(String),
    #[error("the object has changed in the Kubernetes API server: {0}")]
    Conflict(String),
    #[error("the Kubernetes API server refuses: {0}")]
    Rejected(String),
    #[error("the Kubernetes API server gives no answer: {0}")]
    Unreachable(String),
}

impl From<kube::Error> for KubeError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                400 => Self::BadRequest(status.message),
                401 => Self::Unauthorized(status.message),
                403 => Self::Forbidden(status.message),
                404 => Self::NotFound(status.message),
                409 => Self::Conflict(status.message),
                _ => Self::Rejected(status.message),
            },
            kube::Error::BuildRequest(cause) => Self::BadRequest(cause.to_string()),
            other => {
                let causes = std::iter::successors(Some(&other as &dyn Error), |error| (*error).source());
                Self::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

impl From<Elapsed> for KubeError {
    fn from(cause: Elapsed) -> Self {
        Self::Unreachable(cause.to_string())
    }
}

impl From<KubeError> for ApiError {
    fn from(error: KubeError) -> Self {
        ApiError::unavailable(error.to_string())
    }
}

impl KubeClient {
    pub async fn connect() -> Result<Self, ApiError> {
        let no_cluster = |cause: &dyn Error| {
            ApiError::precondition(format!(
                "cannot find a Kubernetes cluster: {cause}; run in a pod, or set KUBECONFIG"
            ))
        };
        let mut config = Config::infer().await.map_err(|cause| no_cluster(&cause))?;
        // A proxy in the environment is there for the buckets.
        config.proxy_url = None;
        let url = config.cluster_url.clone();
        let client = Self::new(Client::try_from(config).map_err(|cause| no_cluster(&cause))?);
        let mut is_logged = false;
        (|| client.call(client.inner.apiserver_version()))
            .retry(ConstantBuilder::new().without_max_times())
            .when(|error| !matches!(error, KubeError::Unauthorized(_)))
            .notify(|error, _| {
                if !std::mem::replace(&mut is_logged, true) {
                    tracing::warn!(%url, "{error}; trying again until it works");
                }
            })
            .await
            .map_err(|error| ApiError::precondition(format!("{error}; check the credentials for {url}")))?;
        Ok(client)
    }

    fn new(inner: Client) -> Self {
        Self { inner, permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)) }
    }

    /// The same server with a limit of its own, so that a flood of one kind of request holds up no other.
    pub fn with_own_queue(&self) -> Self {
        Self::new(self.inner.clone())
    }

    /// The objects of one kind in `namespace`, or in the whole cluster. Pass its requests to [`Self::call`].
    pub fn objects(&self, kind: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(self.inner.clone(), namespace, kind),
            None => Api::all_with(self.inner.clone(), kind),
        }
    }

    /// An Event that is lost is not worth a retry: a status says the same.
    pub async fn publish(&self, about: &ObjectReference, type_: EventType, reason: &str, note: &str) {
        let note = Some(clip(note, MAX_EVENT_NOTE));
        let event = Event { type_, reason: reason.into(), note, action: "Capture".into(), secondary: None };
        let recorder = Recorder::new(self.inner.clone(), "sliceprof".into());
        if let Ok(Err(cause)) = timeout(EVENT_TIMEOUT, recorder.publish(&event, about)).await {
            tracing::warn!(object = about.name, "cannot publish an event: {cause}");
        }
    }

    pub async fn call<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, KubeError> {
        let limited = async {
            let _permit = self.permits.acquire().await;
            request.await
        };
        Ok(timeout(REQUEST_TIMEOUT, limited).await??)
    }
}
