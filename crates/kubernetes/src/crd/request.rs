//! What to capture, as both custom resources say it: `sliceprof.v1.CaptureSpec` in Kubernetes' idiom.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::Selector;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use sliceprof_core::spec::{Backend, JobRef, Length, Setting, Tracer, WorkloadKind};
use sliceprof_core::{ApiError, Spec};
use strum::VariantNames;

use super::schema::{Span, duration, require, require_span};

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CaptureRequest {
    /// The workload to profile, in this object's namespace. Give exactly one field.
    target: Target,
    /// The window, such as 2s. Unset means 10s. With openEnded it is the longest window, and unset means 5m.
    duration: Option<Span>,
    /// Record this many whole steps on every host, in place of a duration.
    #[schemars(range(min = 1, max = 10_000))]
    steps: Option<u32>,
    /// With steps: the longest step to look for. Unset means 60s.
    max_step_time: Option<Span>,
    /// Record until stopped.
    open_ended: Option<bool>,
    /// Where the session goes: gs://…, s3://… or a folder on the coordinator, under one of this namespace's
    /// roots. Unset means the coordinator's own logdir.
    #[schemars(length(min = 1, max = 1024))]
    logdir: Option<String>,
    /// How many targets must be captured for the capture to be Complete: 3 or "90%". Unset means all.
    min_hosts: Option<IntOrString>,
    /// Which targets to record: all (the default), first, first-per-slice, sample:N, or ranks such as "0,4-7".
    #[schemars(
        length(max = 4096),
        pattern(r"^(all|first|first-per-slice|sample:[1-9][0-9]*|[0-9]+(-[0-9]+)?(, *[0-9]+(-[0-9]+)?)*)$")
    )]
    hosts: Option<String>,
    /// The profiler to drive. Unset means xla.
    #[schemars(with = "Option<String>", extend("enum" = Backend::VARIANTS))]
    backend: Option<Backend>,
    /// Options of the xla backend.
    tracer: Option<TracerOptions>,
    /// The profiler ports of each pod, one target each. Unset means the pod's sliceprof.dev/ports annotation, or
    /// its container ports named profiler…, or the first of 9012, 9999 and 8466 that answers.
    #[schemars(length(max = 16), inner(range(min = 1, max = 65_535)))]
    ports: Option<Vec<u16>>,
    /// How long to wait for the workload to exist and all its pods to be Ready. Unset means not at all.
    wait_for_job: Option<Span>,
    /// How many windows may be recorded when all traces are empty, or hold the wrong number of steps. Unset means
    /// 1, or 3 with steps.
    #[schemars(range(min = 1, max = 20))]
    attempts: Option<u32>,
    /// How long after the window a profiler may take to hand over its trace. Unset means 5m plus ten windows.
    export_timeout: Option<Span>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = target_rules)]
struct Target {
    /// A JobSet's name. XPK workloads, Kubeflow TrainJobs and Pathways jobs are JobSets of the same name.
    job_set: Option<Name>,
    /// A Job's name.
    job: Option<Name>,
    /// A StatefulSet's name.
    stateful_set: Option<Name>,
    /// A LeaderWorkerSet's name.
    leader_worker_set: Option<Name>,
    /// A RayCluster's name. Its workers are profiled.
    ray_cluster: Option<Name>,
    /// Every live pod with these labels. A selector gives no size, so a pod that is gone is not missed.
    selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct Name(#[schemars(length(max = 128), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))] String);

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct TracerOptions {
    /// Unset means 2.
    #[schemars(range(max = 3))]
    host_level: Option<u32>,
    /// Unset means 1.
    #[schemars(range(max = 3))]
    device_level: Option<u32>,
    /// Unset means 0: the Python tracer can slow a job threefold.
    #[schemars(range(max = 1))]
    python_level: Option<u32>,
    /// Unset means true.
    hlo_protos: Option<bool>,
    /// Unset means true.
    dataset_ops: Option<bool>,
    /// XLA's advanced configuration, such as tpu_trace_mode. Each value is a string, a bool or an integer.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "settings")]
    advanced: BTreeMap<String, Setting>,
    /// The host tracer can freeze JAX 0.5 to 0.8, so it is left off on servers that look like those. This says that
    /// the job is immune: it has TensorFlow installed, or has taken a trace of its own.
    freeze_immune: Option<bool>,
    /// Store the programs' constants over 1 KiB too. Unset means that they are blanked.
    keep_constants: Option<bool>,
}

fn settings(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 64,
        "additionalProperties": {"x-kubernetes-preserve-unknown-fields": true},
    })
}

fn target_rules(schema: &mut Schema) {
    let kinds = ["jobSet", "job", "statefulSet", "leaderWorkerSet", "rayCluster", "selector"];
    let given = kinds.map(|kind| format!("has(self.{kind})")).join(", ");
    require(
        schema,
        &format!("[{given}].exists_one(x, x)"),
        &format!("give exactly one of {}", kinds.join(", ")),
    );
    let has = |terms: &str| format!("(has(self.selector.{terms}) && size(self.selector.{terms}) > 0)");
    let rule = format!("!has(self.selector) || {} || {}", has("matchLabels"), has("matchExpressions"));
    require(schema, &rule, "an empty selector would match every pod; give matchLabels or matchExpressions");
}

/// For the object that holds the fields of a [`CaptureRequest`].
pub fn rules(schema: &mut Schema) {
    require(schema, "!(has(self.steps) && has(self.duration))", "give duration or steps, not both");
    require(
        schema,
        "!(has(self.steps) && has(self.openEnded) && self.openEnded)",
        "an openEnded capture takes no steps",
    );
    require(schema, "!has(self.maxStepTime) || has(self.steps)", "maxStepTime needs steps");
    require(
        schema,
        "!has(self.minHosts) || (type(self.minHosts) == int ? self.minHosts >= 1 \
         : self.minHosts.matches('^([1-9][0-9]*|100%|[0-9]{1,2}([.][0-9]+)?%)$'))",
        "minHosts must be a count from 1, or a share up to 100%",
    );
    for field in ["duration", "maxStepTime", "waitForJob", "exportTimeout"] {
        require_span(schema, field, "1ms", "24h");
    }
}

impl CaptureRequest {
    /// The namespace is that of the object, so no request can reach another's pods.
    pub fn to_spec(&self, namespace: &str) -> Result<Spec, ApiError> {
        let TracerOptions {
            host_level,
            device_level,
            python_level,
            hlo_protos,
            dataset_ops,
            advanced,
            freeze_immune,
            keep_constants,
        } = self.tracer.clone().unwrap_or_default();
        let min_hosts = self.min_hosts.as_ref().map(|least| match least {
            IntOrString::Int(count) => count.to_string().parse(),
            IntOrString::String(text) => text.parse(),
        });
        Ok(Spec {
            job: self.target.job(namespace)?,
            length: Length::from_fields(
                duration(&self.duration)?,
                self.steps,
                duration(&self.max_step_time)?,
                self.open_ended.unwrap_or_default(),
            )?,
            logdir: self.logdir.clone(),
            min_hosts: min_hosts.transpose()?,
            hosts: self.hosts.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            backend: self.backend.unwrap_or_default(),
            tracer: Tracer {
                host_level,
                device_level,
                python_level,
                hlo_protos,
                dataset_ops,
                advanced,
                freeze_immune: freeze_immune.unwrap_or_default(),
                keep_constants: keep_constants.unwrap_or_default(),
            },
            ports: self.ports.clone().unwrap_or_default(),
            wait_for_job: duration(&self.wait_for_job)?,
            attempts: self.attempts,
            export_timeout: duration(&self.export_timeout)?,
        })
    }
}

impl Target {
    fn job(&self, namespace: &str) -> Result<JobRef, ApiError> {
        let selector = self.selector.clone().map(Selector::try_from).transpose().map_err(|cause| {
            ApiError::invalid(format!(
                "the selector is not usable: {cause}; see `kubectl explain` for its form"
            ))
        })?;
        let kinds = [
            (WorkloadKind::JobSet, &self.job_set),
            (WorkloadKind::Job, &self.job),
            (WorkloadKind::StatefulSet, &self.stateful_set),
            (WorkloadKind::LeaderWorkerSet, &self.leader_worker_set),
            (WorkloadKind::RayCluster, &self.ray_cluster),
            (WorkloadKind::Selector, &selector.map(|selector| Name(selector.to_string()))),
        ];
        let mut given = kinds.into_iter().filter_map(|(kind, name)| Some((kind, &name.as_ref()?.0)));
        match (given.next(), given.next()) {
            (Some((kind, name)), None) => format!("{namespace}/{kind}/{name}").parse(),
            _ => Err(ApiError::invalid("the target must have exactly one field, as in {jobSet: llama}")),
        }
    }
}
