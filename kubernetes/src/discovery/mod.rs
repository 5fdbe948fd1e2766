//! From a workload's name to its targets, and from a pod's address back to its workload.
//!
//! Pods are listed when a capture asks, and never watched: an idle coordinator costs the cluster nothing, and no
//! capture dials an address from a stale cache.

mod kinds;
mod labels;
mod pod;
mod ports;
mod seating;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::ListParams;
use parking_lot::Mutex;
use sliceprof_core::capture::{CaptureError, ExpectedTarget};
use sliceprof_core::spec::{Backend, JobRef, Workload};
use sliceprof_core::{ApiError, Reason, Spec, unique_host_names};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

pub use self::pod::sidecar_name;
use self::pod::{Pod, SIDECAR};
use self::seating::{Host, Rules};
use super::Settings;
use super::api::{Api, KubeError, collection};
use super::memo::Memo;
use sliceprof_coordinator::Registry;
use sliceprof_coordinator::Workloads;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(60);
/// Each holds all the pods of one workload.
const SURVEYS_AT_ONCE: usize = 4;
/// The rest between two lists while a capture waits for its job: about 9 s for the largest slice.
const REST_PER_POD: Duration = Duration::from_millis(4);
const MAX_REST: Duration = Duration::from_secs(15);
/// Short, because a pod's address passes to the next pod.
const CALLER_LIFE: Duration = Duration::from_secs(10);
/// A pod keeps its rank for life.
const ROLL_LIFE: Duration = Duration::from_secs(60);
/// How soon we look again for a pod that was not there.
const DOUBT_AFTER: Duration = Duration::from_secs(1);

/// A pod's workload, and its own targets there.
type Membership = (JobRef, Vec<ExpectedTarget>);
/// A workload's targets, by their pod's uid.
type Roll = HashMap<String, Vec<ExpectedTarget>>;

pub struct Discovery {
    api: Api,
    settings: Settings,
    surveys: Semaphore,
    resting_until: Mutex<HashMap<Workload, Instant>>,
    callers: Memo<(String, IpAddr), Option<Membership>>,
    rolls: Memo<Workload, Arc<Roll>>,
}

#[async_trait::async_trait]
impl Workloads for Discovery {
    async fn targets(
        &self,
        workload: &Workload,
        spec: &Spec,
        agents: &Registry,
    ) -> Result<Vec<ExpectedTarget>, CaptureError> {
        let waits = spec.wait_for_job.is_some();
        let rest = self.resting_until.lock().get(workload).copied();
        if let Some(until) = rest.filter(|_| waits) {
            sleep_until(until).await;
        }
        let hosts = self.survey(workload, spec.backend).await?;
        let mut all = Vec::new();
        for (host, mut targets) in hosts.iter().zip(seating::targets(&hosts, &self.rules(&spec.ports, waits)))
        {
            for target in targets.iter_mut().filter(|target| target.missing.is_none()) {
                target.missing =
                    host.pod.as_ref().filter(|_| !agents.is_connected(&target.agent)).map(no_agent);
            }
            all.append(&mut targets);
        }
        if waits && all.iter().any(|target| target.missing.is_some()) {
            let rest = REST_PER_POD.saturating_mul(hosts.len() as u32).min(MAX_REST);
            let (mut resting, now) = (self.resting_until.lock(), Instant::now());
            resting.retain(|_, until| *until > now);
            resting.insert(workload.clone(), now + rest);
        }
        Ok(all)
    }

    async fn pod_targets(&self, agent: &str, ip: IpAddr) -> Result<Option<Membership>, ApiError> {
        self.membership(agent, ip).await
    }
}

fn no_agent(pod: &Pod) -> String {
    let (name, node) = (&pod.metadata.name, &pod.spec.node_name);
    match pod.has_sidecar() {
        true => format!("the sidecar of pod {name} is not connected; see `kubectl logs {name} -c {SIDECAR}`"),
        false => format!(
            "no agent is connected on node {node}, which runs pod {name}; check that the agents' DaemonSet \
             tolerates the node's taints, or add the {SIDECAR} sidecar"
        ),
    }
}

impl Discovery {
    pub fn new(api: Api, settings: Settings) -> Self {
        Self {
            api,
            settings,
            surveys: Semaphore::new(SURVEYS_AT_ONCE),
            resting_until: Mutex::default(),
            callers: Memo::new(CALLER_LIFE),
            rolls: Memo::new(ROLL_LIFE),
        }
    }

    fn rules<'a>(&'a self, requested_ports: &'a [u16], waits: bool) -> Rules<'a> {
        Rules { requested_ports, host_ports: &self.settings.host_ports, waits }
    }

    /// Every host that the workload should have now, in rank order.
    async fn survey(&self, workload: &Workload, backend: Backend) -> Result<Vec<Host>, CaptureError> {
        let namespace = &workload.namespace;
        if !self.settings.serves(namespace) {
            let message = format!(
                "the coordinator does not serve namespace {namespace}; have the operator add it with --kubernetes-namespace"
            );
            return Err(CaptureError::new(Reason::InvalidSpec, message));
        }
        let survey = async {
            let _turn = self.surveys.acquire().await;
            self.hosts(workload, backend).await
        };
        timeout(SURVEY_TIMEOUT, survey)
            .await
            .map_err(|cause| failure(KubeError::Silent(cause.to_string())))?
    }

    async fn hosts(&self, workload: &Workload, backend: Backend) -> Result<Vec<Host>, CaptureError> {
        let Workload { namespace, name, .. } = workload;
        let pods = async |selector: &str| {
            let which = ListParams::default().labels(selector);
            self.api.list(&collection("v1", "pods", Some(namespace)), which).await.map_err(failure)
        };
        let Some(kind) = kinds::of(workload.kind) else {
            let hosts = seating::as_found(pods(name).await?);
            let message = format!(
                "no live pod in namespace {namespace} matches {name}; see `kubectl get pods -n {namespace} --show-labels`"
            );
            return if hosts.is_empty() {
                Err(CaptureError::new(Reason::JobNotFound, message))
            } else {
                Ok(hosts)
            };
        };
        let (what, plural) = (format!("{} {name} in namespace {namespace}", kind.name), kind.plural);
        let object = self.api.get(&collection(kind.api_version, plural, Some(namespace)), name).await;
        let object = object.map_err(failure)?.ok_or_else(|| {
            CaptureError::new(
                Reason::JobNotFound,
                format!("there is no {what}; see `kubectl get {plural} -n {namespace}`"),
            )
        })?;
        let layout = (kind.layout)(&object, backend)
            .map_err(|cause| CaptureError::new(Reason::InvalidSpec, format!("{what} {cause}")))?;
        if layout.seats.is_empty() {
            return Err(CaptureError::new(
                Reason::JobNotReady,
                format!("{what} has no workers; scale it up"),
            ));
        }
        let found = pods(&layout.selector).await?;
        Ok(layout.seat(found))
    }

    /// By target: what has happened to its pod since `start`. Empty if that cannot be told.
    pub async fn upsets(&self, spec: &Spec, start: Timestamp) -> HashMap<String, String> {
        let JobRef::Workload(workload) = &spec.job else { return HashMap::new() };
        let hosts = self.survey(workload, spec.backend).await.unwrap_or_default();
        let targets = seating::targets(&hosts, &self.rules(&spec.ports, false));
        let upsets = hosts.iter().zip(targets).filter_map(|(host, targets)| {
            let upset =
                host.pod.as_ref().map_or(Some("its pod is gone".into()), |pod| pod.upset_since(start))?;
            Some(targets.into_iter().map(move |target| (target.name, upset.clone())))
        });
        upsets.flatten().collect()
    }

    async fn membership(&self, agent: &str, ip: IpAddr) -> Result<Option<Membership>, ApiError> {
        let ip = ip.to_canonical();
        let look_up = async {
            let Some(pod) = self.caller(agent, ip).await? else { return Ok(None) };
            let Some(workload) = pod.workload() else { return Ok(None) };
            let uid = &pod.metadata.uid;
            self.rolls.doubt(&workload, DOUBT_AFTER, |roll| !roll.contains_key(uid));
            let roll = self.rolls.get(workload.clone(), self.roll(&workload)).await?;
            Ok(roll.get(uid).map(|targets| (JobRef::Workload(workload), targets.clone())))
        };
        let key = (agent.to_owned(), ip);
        self.callers.doubt(&key, DOUBT_AFTER, Option::is_none);
        self.callers.get(key, look_up).await
    }

    /// The one pod that `agent` serves at `ip` and could profile.
    async fn caller(&self, agent: &str, ip: IpAddr) -> Result<Option<Pod>, ApiError> {
        let mut pods: Vec<Pod> = Vec::new();
        if let Some((namespace, name)) = agent.split_once('_') {
            if self.settings.serves(namespace) {
                pods.extend(self.api.get(&collection("v1", "pods", Some(namespace)), name).await?);
            }
        } else {
            let which = ListParams::default().fields(&format!("spec.nodeName={agent},status.podIP={ip}"));
            for scope in self.settings.scopes() {
                pods.extend(self.api.list(&collection("v1", "pods", scope), which.clone()).await?);
            }
        }
        pods.retain(|pod| {
            let is_at_ip = pod.ip() == Some(ip) || (ip.is_loopback() && pod.has_sidecar());
            // On the host's network this sets the job apart from the node's own daemons.
            let is_dialable = ports::processes(pod, &[]).is_ok_and(|processes| {
                processes
                    .iter()
                    .any(|candidates| ports::dialable(pod, candidates, &self.settings.host_ports).is_ok())
            });
            is_at_ip && is_dialable && pod.agent() == agent && pod.is_live() && pod.workload().is_some()
        });
        Ok(pods.pop().filter(|_| pods.is_empty()))
    }

    /// One list serves all the pods of a job, which start together.
    async fn roll(&self, workload: &Workload) -> Result<Arc<Roll>, ApiError> {
        let hosts = match self.survey(workload, Backend::default()).await {
            Err(failure) if failure.reason == Reason::JobNotReady => {
                return Err(ApiError::unavailable(failure.message));
            }
            found => found.unwrap_or_default(),
        };
        let mut targets = seating::targets(&hosts, &self.rules(&[], false));
        unique_host_names(targets.iter_mut().flatten().map(|target| &mut target.name));
        let present = hosts.into_iter().zip(targets).filter_map(|(host, mut targets)| {
            let pod = host.pod?;
            // Other causes pass, so such a pod is left off the roll and looked for again.
            targets.retain(|target| target.missing.is_none() || pod.has_opted_out());
            (!targets.is_empty()).then_some((pod.metadata.uid, targets))
        });
        Ok(Arc::new(present.collect()))
    }
}

fn failure(error: KubeError) -> CaptureError {
    CaptureError::new(
        if error.is(400) { Reason::InvalidSpec } else { Reason::JobNotReady },
        error.to_string(),
    )
}
