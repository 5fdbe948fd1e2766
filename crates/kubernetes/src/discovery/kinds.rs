//! What each kind of workload says about the pods that it should have.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Selector};
use serde::Deserialize;
use serde_json::Value;
use sliceprof_core::spec::{Backend, WorkloadKind};

use super::labels::*;
use super::pod::Pod;
use super::ports;
use super::slots::{DesiredPods, PodSlot, SlotKey};

/// Far above any slice. A workload's size is its owner's word, and we allocate by it.
const MAX_PODS: usize = 32_768;
const PATHWAYS_HEAD: &str = "pathways-head";
/// Kubeflow Trainer's roles that end before training starts.
const INITIALIZERS: [&str; 2] = ["dataset-initializer", "model-initializer"];

/// Each reads on from the workload's name.
#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    #[error("has over {MAX_PODS} pods; choose some with a selector")]
    TooManyPods,
    #[error("has no usable spec.selector; name its pods with a selector")]
    BadSelector,
}

type ReadSpec = fn(&DynamicObject, Backend) -> Result<DesiredPods, SpecError>;

/// `None` for a selector, which has no object.
pub fn of(kind: WorkloadKind) -> Option<(ApiResource, ReadSpec)> {
    let (group, version, kind, read): (_, _, _, ReadSpec) = match kind {
        WorkloadKind::JobSet => ("jobset.x-k8s.io", "v1alpha2", "JobSet", job_set),
        WorkloadKind::Job => ("batch", "v1", "Job", job),
        WorkloadKind::StatefulSet => ("apps", "v1", "StatefulSet", stateful_set),
        WorkloadKind::LeaderWorkerSet => {
            ("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet", leader_worker_set)
        }
        WorkloadKind::RayCluster => ("ray.io", "v1", "RayCluster", ray_cluster),
        WorkloadKind::Selector => return None,
    };
    Some((ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)), read))
}

fn job_set(set: &DynamicObject, _: Backend) -> Result<DesiredPods, SpecError> {
    let name = &set.name_any();
    let mut roles: Vec<_> = items(&set.data["spec"]["replicatedJobs"]).collect();
    // The TPU pods of Pathways run none of the user's program.
    match roles.iter().find(|role| role["name"] == PATHWAYS_HEAD) {
        Some(head) => roles = vec![head],
        None => roles.retain(|role| !INITIALIZERS.contains(&text(&role["name"]))),
    }
    let roles = worth_profiling(roles, |role| &role["template"]["spec"]["template"]);
    let jobs = roles.into_iter().flat_map(|role| {
        let spec = &role["template"]["spec"];
        let replicas = if job_size(spec) == 0 { 0 } else { count(&role["replicas"], 1) };
        (0..replicas).map(move |job| (format!("{}-{job}", text(&role["name"])), spec))
    });
    let slots = jobs.zip(0..).flat_map(|((group_name, spec), slice)| {
        job_slots(
            format!("{name}-{group_name}"),
            group_name,
            spec,
            Some(slice),
            spec["completionMode"] != "NonIndexed",
        )
    });
    let (uid, restarts) = (set.uid().unwrap_or_default(), count(&set.data["status"]["restarts"], 0));
    desired(format!("{JOBSET_NAME}={name}"), slots, move |pod| {
        let is_current = pod.label(JOBSET_UID).is_none_or(|owner| owner == uid)
            && pod.number(JOBSET_ATTEMPT).is_none_or(|attempt| attempt >= restarts);
        let group_name = format!("{}-{}", pod.label(JOBSET_ROLE)?, pod.label(JOBSET_JOB_INDEX)?);
        is_current.then(|| (group_name, pod.number(JOB_INDEX)))
    })
}

fn job(job: &DynamicObject, _: Backend) -> Result<DesiredPods, SpecError> {
    let (name, uid) = (job.name_any(), job.uid().unwrap_or_default());
    let is_manual = job.data["spec"]["manualSelector"] == true;
    let selector = if is_manual { selector(&job.data["spec"])? } else { format!("{JOB_NAME}={name}") };
    let slots = job_slots(
        name.clone(),
        String::new(),
        &job.data["spec"],
        None,
        job.data["spec"]["completionMode"] == "Indexed",
    );
    desired(selector, slots, move |pod| {
        let is_own = is_manual || pod.label(JOB_UID).is_none_or(|owner| owner == uid);
        is_own.then(|| (String::new(), pod.number(JOB_INDEX)))
    })
}

fn job_size(spec: &Value) -> u32 {
    count(&spec["parallelism"], 1).min(count(&spec["completions"], u32::MAX))
}

fn job_slots(
    name: String,
    group_name: String,
    spec: &Value,
    slice: Option<u32>,
    is_indexed: bool,
) -> impl Iterator<Item = PodSlot> {
    let size = job_size(spec);
    // With more completions than run at once, the indexes that run move on.
    let takes_any_pod = !is_indexed || count(&spec["completions"], size) > size;
    (0..size).map(move |index| PodSlot {
        name: format!("{name}-{index}"),
        slice,
        group: group_name.clone(),
        index,
        takes_any_pod,
        ray_replica: None,
    })
}

fn stateful_set(set: &DynamicObject, _: Backend) -> Result<DesiredPods, SpecError> {
    let (name, first) = (&set.name_any(), count(&set.data["spec"]["ordinals"]["start"], 0));
    let ordinals = first..first.saturating_add(count(&set.data["spec"]["replicas"], 1));
    let slots =
        ordinals.map(|index| PodSlot { name: format!("{name}-{index}"), index, ..PodSlot::default() });
    let prefix = format!("{name}-");
    desired(selector(&set.data["spec"])?, slots, move |pod| {
        Some((String::new(), Some(pod.name.strip_prefix(&prefix)?.parse().ok()?)))
    })
}

fn leader_worker_set(set: &DynamicObject, backend: Backend) -> Result<DesiredPods, SpecError> {
    let (name, group) = (&set.name_any(), &set.data["spec"]["leaderWorkerTemplate"]);
    let size = count(&group["size"], 1).max(1);
    let worker = &group["workerTemplate"];
    let leader = Some(&group["leaderTemplate"]).filter(|template| !template.is_null()).unwrap_or(worker);
    let members = match backend {
        Backend::Pathways => 0..1,
        _ if size == 1 => 0..1,
        _ => match worth_profiling(vec![(0..1, leader), (1..size, worker)], |part| part.1)[..] {
            [(ref only, _)] => only.clone(),
            _ => 0..size,
        },
    };
    // A leader that is left over once the workers are divided up joins the first subgroup.
    let subgroup_size = count(&group["subGroupPolicy"]["subGroupSize"], size).max(1);
    let (subgroups, spare) = ((size / subgroup_size).max(1), size % subgroup_size);
    let slots = (0..count(&set.data["spec"]["replicas"], 1)).flat_map(|group| {
        members.clone().map(move |index| PodSlot {
            name: if index == 0 { format!("{name}-{group}") } else { format!("{name}-{group}-{index}") },
            slice: Some(
                group.saturating_mul(subgroups).saturating_add(index.saturating_sub(spare) / subgroup_size),
            ),
            group: group.to_string(),
            index,
            ..PodSlot::default()
        })
    });
    desired(format!("{LWS_NAME}={name}"), slots, |pod| {
        Some((pod.label(LWS_GROUP)?.into(), pod.number(LWS_WORKER)))
    })
}

fn ray_cluster(cluster: &DynamicObject, _: Backend) -> Result<DesiredPods, SpecError> {
    let name = &cluster.name_any();
    let groups =
        items(&cluster.data["spec"]["workerGroupSpecs"]).filter(|group| group["suspend"] != true).collect();
    let groups = worth_profiling(groups, |group| &group["template"]);
    let shape = |group: &Value| (text(&group["groupName"]).to_owned(), count(&group["numOfHosts"], 1).max(1));
    let replicas = groups.iter().flat_map(|group| {
        let wanted = count(&group["replicas"], 0).max(count(&group["minReplicas"], 0));
        (0..wanted.min(count(&group["maxReplicas"], u32::MAX))).map(|replica| (shape(group), replica))
    });
    let slots = replicas.zip(0..).flat_map(|(((group_name, hosts), replica), slice)| {
        (0..hosts).map(move |host| PodSlot {
            name: format!("{name}-{group_name}-{replica}-{host}"),
            slice: Some(slice),
            group: group_name.clone(),
            index: replica.saturating_mul(hosts).saturating_add(host),
            ray_replica: Some(replica),
            // Older KubeRay numbers no pods, and the autoscaler leaves gaps.
            takes_any_pod: true,
        })
    });
    let shapes: Vec<_> = groups.iter().map(|group| shape(group)).collect();
    desired(format!("{RAY_CLUSTER}={name},{RAY_NODE_TYPE}=worker"), slots, move |pod| {
        let (group_name, hosts) =
            shapes.iter().find(|(group_name, _)| Some(&**group_name) == pod.label(RAY_GROUP))?;
        let host = pod.number(RAY_HOST).or((*hosts == 1).then_some(0));
        let index = pod
            .ray_replica()
            .zip(host)
            .and_then(|(replica, host)| replica.checked_mul(*hosts)?.checked_add(host));
        Some((group_name.clone(), index))
    })
}

/// The parts of a workload that have accelerators or profiler ports, or else all that have not opted out.
fn worth_profiling<'a, T>(mut parts: Vec<T>, template: impl Fn(&T) -> &'a Value) -> Vec<T> {
    let score = |part: &T| match Pod::deserialize(template(part)).unwrap_or_default() {
        pod if pod.has_opted_out => 0,
        pod if pod.accelerator_containers > 0 || ports::are_declared(&pod) => 2,
        _ => 1,
    };
    let best = parts.iter().map(score).max();
    parts.retain(|part| Some(score(part)) == best);
    parts
}

fn desired(
    selector: String,
    slots: impl Iterator<Item = PodSlot>,
    slot_of: impl Fn(&Pod) -> Option<SlotKey> + Send + Sync + 'static,
) -> Result<DesiredPods, SpecError> {
    let slots: Vec<_> = slots.take(MAX_PODS + 1).collect();
    if slots.len() > MAX_PODS {
        return Err(SpecError::TooManyPods);
    }
    Ok(DesiredPods { selector, slots, slot_of: Box::new(slot_of) })
}

fn selector(spec: &Value) -> Result<String, SpecError> {
    let parsed =
        LabelSelector::deserialize(&spec["selector"]).ok().and_then(|given| Selector::try_from(given).ok());
    parsed.map(|selector| selector.to_string()).ok_or(SpecError::BadSelector)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count(value: &Value, unset: u32) -> u32 {
    value.as_u64().map_or(unset, |number| number.try_into().unwrap_or(u32::MAX))
}
