//! What each kind of workload says about the pods that it should have.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::Value;
use sliceprof_core::spec::{Backend, WorkloadKind};

use super::labels::*;
use super::pod::Pod;
use super::ports;
use super::seating::{Layout, Place, Seat};

/// Far above any slice. A workload's size is its owner's word, and we allocate by it.
const MAX_PODS: usize = 32_768;
const PATHWAYS_HEAD: &str = "pathways-head";
/// Kubeflow Trainer's roles that end before training starts.
const INITIALIZERS: [&str; 2] = ["dataset-initializer", "model-initializer"];

pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
    pub layout: fn(&Object, Backend) -> Result<Layout, String>,
}

/// `None` for a selector, which has no object.
pub fn of(kind: WorkloadKind) -> Option<Kind> {
    let kind_of = |name, api_version, plural, layout| Some(Kind { name, api_version, plural, layout });
    match kind {
        WorkloadKind::JobSet => kind_of("JobSet", "jobset.x-k8s.io/v1alpha2", "jobsets", job_set),
        WorkloadKind::Job => kind_of("Job", "batch/v1", "jobs", job),
        WorkloadKind::StatefulSet => kind_of("StatefulSet", "apps/v1", "statefulsets", stateful_set),
        WorkloadKind::LeaderWorkerSet => {
            kind_of("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", "leaderworkersets", leader_worker_set)
        }
        WorkloadKind::RayCluster => kind_of("RayCluster", "ray.io/v1", "rayclusters", ray_cluster),
        WorkloadKind::Selector => None,
    }
}

#[derive(Deserialize)]
pub struct Object {
    metadata: Identity,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
struct Identity {
    name: String,
    uid: String,
}

fn job_set(set: &Object, _: Backend) -> Result<Layout, String> {
    let Identity { name, uid } = &set.metadata;
    let mut roles: Vec<_> = items(&set.spec["replicatedJobs"]).collect();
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
    let seats = jobs.zip(0..).flat_map(|((pool, spec), slice)| {
        job_seats(format!("{name}-{pool}"), pool, spec, Some(slice), spec["completionMode"] != "NonIndexed")
    });
    let (uid, restarts) = (uid.clone(), count(&set.status["restarts"], 0));
    layout(format!("{JOBSET_NAME}={name}"), seats, move |pod| {
        let is_current = pod.label(JOBSET_UID).is_none_or(|owner| owner == uid)
            && pod.number(JOBSET_ATTEMPT).is_none_or(|attempt| attempt >= restarts);
        let pool = format!("{}-{}", pod.label(JOBSET_ROLE)?, pod.label(JOBSET_JOB_INDEX)?);
        is_current.then(|| (pool, pod.job_index()))
    })
}

fn job(job: &Object, _: Backend) -> Result<Layout, String> {
    let Identity { name, uid } = &job.metadata;
    let is_manual = job.spec["manualSelector"] == true;
    let selector = if is_manual { selector(&job.spec)? } else { format!("{JOB_NAME}={name}") };
    let seats =
        job_seats(name.clone(), String::new(), &job.spec, None, job.spec["completionMode"] == "Indexed");
    let uid = uid.clone();
    layout(selector, seats, move |pod| {
        let is_own = is_manual || pod.label(JOB_UID).is_none_or(|owner| owner == uid);
        is_own.then(|| (String::new(), pod.job_index()))
    })
}

fn job_size(spec: &Value) -> u32 {
    count(&spec["parallelism"], 1).min(count(&spec["completions"], u32::MAX))
}

fn job_seats(
    name: String,
    pool: String,
    spec: &Value,
    slice: Option<u32>,
    is_indexed: bool,
) -> impl Iterator<Item = Seat> {
    let size = job_size(spec);
    // With more completions than run at once, the indexes that run move on.
    let is_open = !is_indexed || count(&spec["completions"], size) > size;
    (0..size).map(move |index| Seat {
        name: format!("{name}-{index}"),
        slice,
        pool: pool.clone(),
        index,
        is_open,
    })
}

fn stateful_set(set: &Object, _: Backend) -> Result<Layout, String> {
    let (name, first) = (&set.metadata.name, count(&set.spec["ordinals"]["start"], 0));
    let ordinals = first..first.saturating_add(count(&set.spec["replicas"], 1));
    let seats = ordinals.map(|index| Seat { name: format!("{name}-{index}"), index, ..Seat::default() });
    let prefix = format!("{name}-");
    layout(selector(&set.spec)?, seats, move |pod| {
        Some((String::new(), Some(pod.metadata.name.strip_prefix(&prefix)?.parse().ok()?)))
    })
}

fn leader_worker_set(set: &Object, backend: Backend) -> Result<Layout, String> {
    let (name, group) = (&set.metadata.name, &set.spec["leaderWorkerTemplate"]);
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
    let seats = (0..count(&set.spec["replicas"], 1)).flat_map(|group| {
        members.clone().map(move |index| Seat {
            name: if index == 0 { format!("{name}-{group}") } else { format!("{name}-{group}-{index}") },
            slice: Some(
                group.saturating_mul(subgroups).saturating_add(index.saturating_sub(spare) / subgroup_size),
            ),
            pool: group.to_string(),
            index,
            is_open: false,
        })
    });
    layout(format!("{LWS_NAME}={name}"), seats, |pod| {
        Some((pod.label(LWS_GROUP)?.into(), pod.number(LWS_WORKER)))
    })
}

fn ray_cluster(cluster: &Object, _: Backend) -> Result<Layout, String> {
    let name = &cluster.metadata.name;
    let groups = items(&cluster.spec["workerGroupSpecs"]).filter(|group| group["suspend"] != true).collect();
    let groups = worth_profiling(groups, |group| &group["template"]);
    let shape = |group: &Value| (text(&group["groupName"]).to_owned(), count(&group["numOfHosts"], 1).max(1));
    let replicas = groups.iter().flat_map(|group| {
        let wanted = count(&group["replicas"], 0).max(count(&group["minReplicas"], 0));
        (0..wanted.min(count(&group["maxReplicas"], u32::MAX))).map(|replica| (shape(group), replica))
    });
    let seats = replicas.zip(0..).flat_map(|(((pool, hosts), replica), slice)| {
        (0..hosts).map(move |host| Seat {
            name: format!("{name}-{pool}-{replica}-{host}"),
            slice: Some(slice),
            pool: pool.clone(),
            index: replica.saturating_mul(hosts).saturating_add(host),
            // Older KubeRay numbers no pods, and the autoscaler leaves gaps.
            is_open: true,
        })
    });
    let shapes: Vec<_> = groups.iter().map(|group| shape(group)).collect();
    layout(format!("{RAY_CLUSTER}={name},{RAY_NODE_TYPE}=worker"), seats, move |pod| {
        let (pool, hosts) = shapes.iter().find(|(pool, _)| Some(&**pool) == pod.label(RAY_GROUP))?;
        let host = pod.number(RAY_HOST).or((*hosts == 1).then_some(0));
        let index = pod
            .ray_replica()
            .zip(host)
            .and_then(|(replica, host)| replica.checked_mul(*hosts)?.checked_add(host));
        Some((pool.clone(), index))
    })
}

/// The parts of a workload that have accelerators or profiler ports, or else all that have not opted out.
fn worth_profiling<'a, T>(mut parts: Vec<T>, template: impl Fn(&T) -> &'a Value) -> Vec<T> {
    let merit = |part: &T| match Pod::deserialize(template(part)).unwrap_or_default() {
        pod if pod.has_opted_out() => 0,
        pod if pod.has_accelerator() || ports::are_declared(&pod) => 2,
        _ => 1,
    };
    let best = parts.iter().map(merit).max();
    parts.retain(|part| Some(merit(part)) == best);
    parts
}

fn layout(
    selector: String,
    seats: impl Iterator<Item = Seat>,
    place: impl Fn(&Pod) -> Option<Place> + Send + Sync + 'static,
) -> Result<Layout, String> {
    let seats: Vec<_> = seats.take(MAX_PODS + 1).collect();
    if seats.len() > MAX_PODS {
        return Err(format!("has over {MAX_PODS} pods; choose some with a selector"));
    }
    Ok(Layout { selector, seats, place: Box::new(place) })
}

fn selector(spec: &Value) -> Result<String, String> {
    let parsed =
        LabelSelector::deserialize(&spec["selector"]).ok().and_then(|given| Selector::try_from(given).ok());
    parsed
        .map(|selector| selector.to_string())
        .ok_or_else(|| "has no usable spec.selector; name its pods with a selector".into())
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
