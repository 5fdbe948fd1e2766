//! What discovery keeps of a pod, or of a pod template.
//!
//! A training pod is some 10 kB of JSON, and several times that in k8s-openapi's types. Each is reduced to a summary
//! as it is read, so thousands of whole pods are never in memory.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerPort, PodCondition, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use sliceprof_core::spec::{Workload, WorkloadKind};

use super::labels::*;
use crate::text::clip;

/// A pod with a container of this name has its own agent.
pub const SIDECAR: &str = "sliceprof-agent";
const MAX_DETAIL: usize = 200;
/// Leaves room in a name of 128 characters for what tells a pod's agents apart.
const MAX_AGENT_PREFIX: usize = 112;

/// No node's name has an underscore, so no sidecar has the name of a node's agent.
pub fn sidecar_name(namespace: &str, pod: &str) -> String {
    format!("{namespace}_{pod}")
}

/// Each container under `run` has an agent, whose name begins so. No pod's name has an underscore.
pub fn run_agent_prefix(namespace: &str, pod: &str, uid: &str) -> String {
    let readable = format!("{namespace}_{pod}_");
    if readable.len() <= MAX_AGENT_PREFIX { readable } else { format!("{uid}_") }
}

/// The pod that a token is bound to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl PodRef {
    pub fn has_run_agent(&self, agent: &str) -> bool {
        agent
            .strip_prefix(&run_agent_prefix(&self.namespace, &self.name, &self.uid))
            .is_some_and(|rest| !rest.contains('_'))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodJson {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

/// Not `ObjectMeta`, which parses `managedFields`: a large tree that nothing here reads.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(from = "PodJson")]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    /// Where its controller gives it one, this is the same after a restart. Otherwise it is `name`.
    pub hostname: String,
    pub created: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    /// The Job or StatefulSet that made it.
    owner: Option<(WorkloadKind, String)>,
    pub node: String,
    pub ip: Option<IpAddr>,
    pub host_network: bool,
    /// Not those of init containers: the scheduler reserves no host port for one that has ended.
    pub tcp_ports: Vec<ContainerPort>,
    pub ports_annotation: Option<String>,
    pub has_opted_out: bool,
    pub has_sidecar: bool,
    /// Each runs a process of the job.
    pub accelerator_containers: usize,
    /// Running or still to run.
    pub is_live: bool,
    pub is_ready: bool,
    /// Its state and the cause, unless it is running.
    pub not_running: Option<String>,
    /// When a container last ended, its name, and the reason.
    last_exit: Option<(Timestamp, String, String)>,
}

impl From<PodJson> for Pod {
    fn from(PodJson { metadata, spec, status }: PodJson) -> Self {
        let Metadata { name, mut labels, mut annotations, .. } = metadata;
        labels.extend(annotations.remove_entry(JOB_INDEX));
        let owner = metadata.owner_references.into_iter().find_map(|owner| {
            match (&*owner.api_version, &*owner.kind) {
                ("batch/v1", "Job") => Some((WorkloadKind::Job, owner.name)),
                ("apps/v1", "StatefulSet") => Some((WorkloadKind::StatefulSet, owner.name)),
                _ => None,
            }
        });
        let ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let has_accelerator = |container: &&Container| {
            let mut limits =
                container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
            // Only a claim's own object says what it is for, and a job's helpers claim no devices.
            let mut claims =
                container.resources.iter().flat_map(|resources| resources.claims.iter().flatten());
            claims.next().is_some()
                || limits
                    .any(|(name, count)| (name.ends_with("/tpu") || name.ends_with("/gpu")) && count.0 != "0")
        };
        let ip = status.pod_ip.as_ref().and_then(|ip| ip.parse().ok());
        let (state, is_live) = match status.phase.as_deref() {
            _ if metadata.deletion_timestamp.is_some() => (Some("is terminating"), false),
            Some("Running") if ip.is_some() => (None, true),
            Some("Succeeded") => (Some("has finished"), false),
            Some("Failed") => (Some("has failed"), false),
            _ => (Some("is Pending"), true),
        };
        let exits = status.container_statuses.iter().flatten().filter_map(|container| {
            let exit = [&container.state, &container.last_state]
                .into_iter()
                .find_map(|state| state.as_ref()?.terminated.as_ref())?;
            Some((
                exit.finished_at.as_ref()?.0,
                container.name.clone(),
                exit.reason.clone().unwrap_or_default(),
            ))
        });
        Self {
            namespace: metadata.namespace,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            labels,
            owner,
            ip,
            host_network: spec.host_network == Some(true),
            tcp_ports: ports
                .filter(|port| port.protocol.as_ref().is_none_or(|name| name == "TCP"))
                .cloned()
                .collect(),
            ports_annotation: annotations.remove(PORTS_ANNOTATION),
            has_opted_out: annotations
                .get(PROFILE_ANNOTATION)
                .is_some_and(|value| value.trim().eq_ignore_ascii_case("false")),
            has_sidecar: spec
                .init_containers
                .iter()
                .flatten()
                .chain(&spec.containers)
                .any(|one| one.name == SIDECAR),
            accelerator_containers: spec.containers.iter().filter(has_accelerator).count(),
            is_live,
            is_ready: condition(&status, "Ready", "True").is_some(),
            not_running: state.map(|state| format!("pod {name} {state}{}", cause(&status))),
            last_exit: exits.max(),
            hostname: spec.hostname.unwrap_or_else(|| name.clone()),
            node: spec.node_name.unwrap_or_default(),
            name,
        }
    }
}

fn condition<'a>(status: &'a PodStatus, kind: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == value)
}

/// Why a pod is not running, in brackets, if its status says.
fn cause(status: &PodStatus) -> String {
    let of_containers = status.container_statuses.iter().flatten().map(|container| {
        let state = container.state.as_ref()?;
        state
            .waiting
            .as_ref()
            .map(|waiting| &waiting.reason)
            .or(state.terminated.as_ref().map(|exit| &exit.reason))
    });
    let of_pod = [
        condition(status, "DisruptionTarget", "True").map(|condition| &condition.reason),
        condition(status, "PodScheduled", "False").map(|condition| &condition.message),
        Some(&status.reason),
    ];
    let cause = of_pod.into_iter().chain(of_containers).flatten().flatten().find(|cause| !cause.is_empty());
    cause.map(|cause| format!(" ({})", clip(cause, MAX_DETAIL))).unwrap_or_default()
}

impl Pod {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.label(key)?.parse().ok()
    }

    pub fn ray_replica(&self) -> Option<u32> {
        self.number(RAY_REPLICA).or_else(|| self.label(RAY_WEBHOOK_REPLICA)?.rsplit('-').next()?.parse().ok())
    }

    /// Its slice and its index there, by the labels of whichever controller made it.
    pub fn position(&self) -> (Option<u32>, Option<u32>) {
        let slice = self.number(JOBSET_GLOBAL_INDEX).or(self.number(LWS_GROUP)).or(self.ray_replica());
        (
            slice,
            [JOB_INDEX, LWS_WORKER, RAY_HOST, STATEFULSET_INDEX].into_iter().find_map(|key| self.number(key)),
        )
    }

    /// The outermost workload that it belongs to.
    pub fn workload(&self) -> Option<Workload> {
        let labelled = [
            (WorkloadKind::JobSet, JOBSET_NAME),
            (WorkloadKind::LeaderWorkerSet, LWS_NAME),
            (WorkloadKind::RayCluster, RAY_CLUSTER),
        ];
        let by_label = labelled.into_iter().find_map(|(kind, key)| Some((kind, self.label(key)?.into())));
        let (kind, name) = by_label.or_else(|| self.owner.clone())?;
        Some(Workload { namespace: self.namespace.clone(), kind, name })
    }

    /// The StatefulSet of its group in a LeaderWorkerSet. The groups may be one job, or a job each.
    pub fn group(&self) -> Option<Workload> {
        let name = format!("{}-{}", self.label(LWS_NAME)?, self.number(LWS_GROUP)?);
        Some(Workload { namespace: self.namespace.clone(), kind: WorkloadKind::StatefulSet, name })
    }

    /// The name of the one agent that serves it.
    pub fn agent(&self) -> String {
        if self.has_sidecar { sidecar_name(&self.namespace, &self.name) } else { self.node.clone() }
    }

    pub fn run_agent_prefix(&self) -> String {
        run_agent_prefix(&self.namespace, &self.name, &self.uid)
    }

    /// What has ended the process that this pod, or the one before it, ran at `start`.
    pub fn disruption_since(&self, start: Timestamp) -> Option<String> {
        // The API server's times are in whole seconds.
        let is_later = |time: Timestamp| time.as_second() >= start.as_second();
        if self.is_live && self.created.is_some_and(is_later) {
            return Some(format!("its pod was replaced by {}", self.name));
        }
        self.not_running.clone().or_else(|| {
            let (_, container, reason) = self.last_exit.as_ref().filter(|(time, ..)| is_later(*time))?;
            Some(format!("container {container} of pod {} ended ({reason})", self.name))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn accelerators_come_by_limit_or_by_claim() {
        let resources = [
            json!({"limits": {"google.com/tpu": "4"}}),
            json!({"claims": [{"name": "gpus"}]}),
            json!({"limits": {"nvidia.com/gpu": "0", "cpu": "1"}, "claims": []}),
        ];
        let containers = resources.map(|resources| json!({"name": "c", "resources": resources}));
        let pod = Pod::deserialize(json!({"spec": {"containers": containers}})).unwrap();
        assert_eq!(pod.accelerator_containers, 2);
    }
}
