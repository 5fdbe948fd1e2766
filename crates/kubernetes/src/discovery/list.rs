//! Lists a workload's pods.
//!
//! Pods are listed when a capture asks, and never watched: an idle coordinator costs the cluster nothing, and no
//! capture dials an address from a stale cache.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::core::{ListMeta, Request};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use sliceprof_core::Reason;
use sliceprof_core::capture::CaptureError;
use sliceprof_core::spec::{Backend, Workload};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::kinds::{self, SpecError};
use super::labels::KUEUE_QUEUE;
use super::pod::Pod;
use super::slots::{Host, live_hosts};
use crate::client::{KubeClient, KubeError};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// Each holds all the pods of one workload.
const MAX_CONCURRENT_LISTS: usize = 4;
const PAGE_SIZE: u32 = 250;

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error(
        "the coordinator does not serve namespace {0}; have the operator add it with --kubernetes-namespace"
    )]
    NamespaceNotServed(String),
    #[error(
        "no live pod in namespace {namespace} matches {selector}; see `kubectl get pods -n {namespace} --show-labels`"
    )]
    NoMatch { namespace: String, selector: String },
    #[error(
        "there is no {workload} ({resource} {name:?} not found); see `kubectl get {resource} -n {namespace}`"
    )]
    NoWorkload { workload: String, resource: String, name: String, namespace: String },
    #[error("{workload} is suspended{}", match queue {
        Some(queue) => format!(
            ": Kueue has not admitted it from LocalQueue {queue}, or has preempted it; see `kubectl get workloads -n {namespace}`"
        ),
        None => "; set its spec.suspend to false".into(),
    })]
    Suspended { workload: String, namespace: String, queue: Option<String> },
    #[error("{workload} has finished ({state}), so there is no process to profile; start it again")]
    Finished { workload: String, state: String },
    #[error("{0} has no workers; scale it up")]
    NoWorkers(String),
    #[error("{0} {1}")]
    Spec(String, SpecError),
    #[error(transparent)]
    Kube(#[from] KubeError),
}

impl From<ListError> for CaptureError {
    fn from(error: ListError) -> Self {
        let reason = match error {
            ListError::NamespaceNotServed(_)
            | ListError::Spec(..)
            | ListError::Kube(KubeError::BadRequest(_)) => Reason::InvalidSpec,
            ListError::NoMatch { .. } | ListError::NoWorkload { .. } | ListError::Finished { .. } => {
                Reason::JobNotFound
            }
            ListError::NoWorkers(_) | ListError::Suspended { .. } | ListError::Kube(_) => Reason::JobNotReady,
        };
        Self { is_final: matches!(error, ListError::Finished { .. }), ..Self::new(reason, error.to_string()) }
    }
}

/// A JobSet names it, and a Job has it as a condition.
fn terminal_state(status: &Value) -> Option<&str> {
    let held = status["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|condition| condition["status"] == "True");
    let mut states =
        held.map(|condition| &condition["type"]).chain([&status["terminalState"]]).filter_map(Value::as_str);
    states.find(|state| ["Complete", "Completed", "Failed"].contains(state))
}

pub struct Lister {
    pub client: KubeClient,
    permits: Semaphore,
}

impl Lister {
    pub fn new(client: KubeClient) -> Self {
        Self { client, permits: Semaphore::new(MAX_CONCURRENT_LISTS) }
    }

    /// Every host that the workload should have now, in rank order.
    pub async fn hosts(&self, workload: &Workload, backend: Backend) -> Result<Vec<Host>, ListError> {
        let Workload { namespace, name, kind } = workload.clone();
        let list = async {
            let _permit = self.permits.acquire().await;
            let Some((resource, desired_pods)) = kinds::of(kind) else {
                let hosts =
                    live_hosts(self.pods(Some(&namespace), ListParams::default().labels(&name)).await?);
                return if hosts.is_empty() {
                    Err(ListError::NoMatch { namespace, selector: name })
                } else {
                    Ok(hosts)
                };
            };
            let workload = format!("{} {name} in namespace {namespace}", resource.kind);
            let object =
                match self.client.call(self.client.objects(&resource, Some(&namespace)).get(&name)).await {
                    Err(KubeError::NotFound(_)) => {
                        let resource = format!("{}.{}", resource.plural, resource.group);
                        return Err(ListError::NoWorkload { workload, resource, name, namespace });
                    }
                    found => found?,
                };
            if let Some(state) = terminal_state(&object.data["status"]) {
                return Err(ListError::Finished { workload, state: state.into() });
            } else if object.data["spec"]["suspend"] == true {
                let queue = object.labels().get(KUEUE_QUEUE).cloned();
                return Err(ListError::Suspended { workload, namespace, queue });
            }
            let desired =
                desired_pods(&object, backend).map_err(|cause| ListError::Spec(workload.clone(), cause))?;
            if desired.slots.is_empty() {
                return Err(ListError::NoWorkers(workload));
            }
            let pods = self.pods(Some(&namespace), ListParams::default().labels(&desired.selector)).await?;
            Ok(desired.fill(pods))
        };
        timeout(LIST_TIMEOUT, list).await.map_err(KubeError::from)?
    }

    pub async fn pods(&self, namespace: Option<&str>, params: ListParams) -> Result<Vec<Pod>, KubeError> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
            items: Vec<Pod>,
        }
        let collection = Request::new(core::Pod::url_path(&(), namespace));
        let (mut params, mut pods) = (params.limit(PAGE_SIZE), Vec::new());
        loop {
            let request = collection.list(&params).map_err(kube::Error::BuildRequest)?;
            let page: Page = self.client.call(self.client.inner.request(request)).await?;
            pods.extend(page.items);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(pods),
            }
        }
    }
}
