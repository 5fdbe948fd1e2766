//! The little of a pod, or of a pod template, that discovery reads.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use sliceprof_core::spec::{Workload, WorkloadKind};

use super::labels::{
    JOB_INDEX, JOBSET_GLOBAL_INDEX, JOBSET_NAME, LWS_GROUP, LWS_NAME, LWS_WORKER, RAY_CLUSTER, RAY_HOST,
    RAY_REPLICA, RAY_WEBHOOK_REPLICA, STATEFULSET_INDEX,
};
use crate::clip;

/// A pod with a container of this name has its own agent.
pub const SIDECAR: &str = "sliceprof-agent";
const MAX_DETAIL: usize = 200;

/// No node's name has an underscore, so no sidecar has the name of a node's agent.
pub fn sidecar_name(namespace: &str, pod: &str) -> String {
    format!("{namespace}_{pod}")
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    owner_references: Vec<Owner>,
}

#[derive(Debug, Default, Deserialize)]
pub struct Annotations {
    #[serde(rename = "sliceprof.dev/profile")]
    profile: Option<String>,
    #[serde(rename = "sliceprof.dev/ports")]
    pub ports: Option<String>,
    #[serde(rename = "batch.kubernetes.io/job-completion-index")]
    job_index: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    ports: Vec<Port>,
    resources: Resources,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub container_port: u16,
    protocol: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    reason: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    state: ContainerState,
    last_state: ContainerState,
}

#[derive(Debug, Default, Deserialize)]
struct ContainerState {
    waiting: Option<Cause>,
    terminated: Option<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cause {
    reason: String,
    finished_at: Option<Timestamp>,
}

impl Pod {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.label(key)?.parse().ok()
    }

    pub fn job_index(&self) -> Option<u32> {
        self.number(JOB_INDEX).or_else(|| self.metadata.annotations.job_index.as_ref()?.parse().ok())
    }

    pub fn ray_replica(&self) -> Option<u32> {
        self.number(RAY_REPLICA).or_else(|| self.label(RAY_WEBHOOK_REPLICA)?.rsplit('-').next()?.parse().ok())
    }

    /// Its slice and its index there, by the labels of whichever controller made it.
    pub fn position(&self) -> (Option<u32>, Option<u32>) {
        let slice = self.number(JOBSET_GLOBAL_INDEX).or(self.number(LWS_GROUP)).or(self.ray_replica());
        let index = [LWS_WORKER, RAY_HOST, STATEFULSET_INDEX].into_iter().find_map(|key| self.number(key));
        (slice, self.job_index().or(index))
    }

    /// The outermost workload that it belongs to.
    pub fn workload(&self) -> Option<Workload> {
        let owner = |api_version: &str, kind: &str| {
            let mut owners = self.metadata.owner_references.iter();
            owners
                .find(|owner| owner.api_version == api_version && owner.kind == kind)
                .map(|owner| &*owner.name)
        };
        let names = [
            (WorkloadKind::JobSet, self.label(JOBSET_NAME)),
            (WorkloadKind::LeaderWorkerSet, self.label(LWS_NAME)),
            (WorkloadKind::RayCluster, self.label(RAY_CLUSTER)),
            (WorkloadKind::Job, owner("batch/v1", "Job")),
            (WorkloadKind::StatefulSet, owner("apps/v1", "StatefulSet")),
        ];
        let (kind, name) = names.into_iter().find_map(|(kind, name)| Some((kind, name?)))?;
        Some(Workload { namespace: self.metadata.namespace.clone(), kind, name: name.into() })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    pub fn has_sidecar(&self) -> bool {
        self.spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
            .any(|container| container.name == SIDECAR)
    }

    /// The name of the one agent that serves it.
    pub fn agent(&self) -> String {
        match self.has_sidecar() {
            true => sidecar_name(&self.metadata.namespace, &self.metadata.name),
            false => self.spec.node_name.clone(),
        }
    }

    /// Not those of init containers: the scheduler reserves no host port for one that has ended.
    pub fn tcp_ports(&self) -> impl Iterator<Item = &Port> {
        let all = self.spec.containers.iter().flat_map(|container| &container.ports);
        all.filter(|port| port.protocol.as_ref().is_none_or(|protocol| protocol == "TCP"))
    }

    pub fn has_accelerator(&self) -> bool {
        let mut limits = self.spec.containers.iter().flat_map(|container| container.resources.limits.keys());
        limits.any(|resource| resource.ends_with("/tpu") || resource.ends_with("/gpu"))
    }

    pub fn has_opted_out(&self) -> bool {
        self.metadata
            .annotations
            .profile
            .as_ref()
            .is_some_and(|value| value.trim().eq_ignore_ascii_case("false"))
    }

    /// Running or still to run.
    pub fn is_live(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && !matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready", "True").is_some()
    }

    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind && condition.status == status)
    }

    /// What it is doing, if that is not running.
    pub fn idleness(&self) -> Option<String> {
        let state = match &*self.status.phase {
            _ if self.metadata.deletion_timestamp.is_some() => "is terminating",
            "Running" if self.ip().is_some() => return None,
            "Succeeded" => "has finished",
            "Failed" => "has failed",
            _ => "is Pending",
        };
        let containers = self.status.container_statuses.iter();
        let causes = containers
            .filter_map(|status| status.state.waiting.as_ref().or(status.state.terminated.as_ref()));
        let details =
            (self.condition("DisruptionTarget", "True").map(|condition| &condition.reason).into_iter())
                .chain(self.condition("PodScheduled", "False").map(|condition| &condition.message))
                .chain([&self.status.reason])
                .chain(causes.map(|cause| &cause.reason));
        let detail = details.into_iter().find(|detail| !detail.is_empty());
        let detail = detail.map(|detail| format!(" ({})", clip(detail, MAX_DETAIL))).unwrap_or_default();
        Some(format!("pod {} {state}{detail}", self.metadata.name))
    }

    /// What has ended the process that this pod, or the one before it, ran at `start`.
    pub fn upset_since(&self, start: Timestamp) -> Option<String> {
        let name = &self.metadata.name;
        // The API server's times are in whole seconds.
        let is_later =
            |time: Option<Timestamp>| time.is_some_and(|time| time.as_second() >= start.as_second());
        let ended = self.status.container_statuses.iter().find_map(|status| {
            let cause = status.state.terminated.as_ref().or(status.last_state.terminated.as_ref())?;
            is_later(cause.finished_at)
                .then(|| format!("container {} of pod {name} ended ({})", status.name, cause.reason))
        });
        match self.is_live() && is_later(self.metadata.creation_timestamp) {
            true => Some(format!("its pod was replaced by {name}")),
            false => self.idleness().or(ended),
        }
    }
}
