//! From a workload's name to its targets, and from a pod's address back to its workload.

mod incidents;
mod kinds;
mod labels;
mod list;
mod pod;
mod ports;
mod ranks;
mod slots;
mod under_run;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::ListParams;
use moka::future::Cache;
use moka::policy::EvictionPolicy;
use sliceprof_coordinator::{Registry, Workloads};
use sliceprof_core::capture::{CaptureError, ExpectedTarget};
use sliceprof_core::ledger::Incident;
use sliceprof_core::spec::{Backend, JobRef, Workload};
use sliceprof_core::{ApiError, Spec, TargetResult, host_of_process};
use tokio::time::{Instant, sleep_until};

use self::labels::PROFILE_ANNOTATION;
use self::list::{ListError, Lister};
use self::pod::Pod;
pub use self::pod::{PodRef, run_agent_prefix, sidecar_name};
use self::ranks::DialPolicy;
use self::slots::Host;
use crate::cache;
use crate::client::{KubeClient, KubeError};
use crate::settings::Settings;

/// The delay between two lists while a capture waits for its job: about 9 s for the largest slice.
const RELIST_DELAY_PER_POD: Duration = Duration::from_millis(4);
const MAX_RELIST_DELAY: Duration = Duration::from_secs(15);
/// Short, because a pod's address passes to the next pod.
const CALLER_TTL: Duration = Duration::from_secs(10);
/// Longer, because a pod keeps its rank.
const INDEX_TTL: Duration = Duration::from_secs(60);
/// How soon we look again for a pod that was not there.
const NEGATIVE_TTL: Duration = Duration::from_secs(1);

const MAX_HOSTS: u64 = 100_000;

/// A pod's workload, and its own targets there.
type Membership = (JobRef, Vec<ExpectedTarget>);

/// A workload's targets, by their pod's uid.
struct PodIndex {
    listed: Instant,
    targets: HashMap<String, Vec<ExpectedTarget>>,
}

/// Where a pod under `sliceprof run` belongs.
#[derive(Clone)]
pub struct Place {
    pub job: JobRef,
    /// Its group in a LeaderWorkerSet, which it may declare as its job instead.
    pub group: Option<JobRef>,
    pub host: String,
}

pub struct Discovery {
    lister: Lister,
    settings: Settings,
    next_list: Cache<Workload, Instant>,
    /// By agent and address.
    callers: Cache<(String, IpAddr), Option<Membership>>,
    indexes: Cache<Workload, Arc<PodIndex>>,
    places: Cache<PodRef, Place>,
    /// By workload and host name. A pod may be gone by the time that an incident names it.
    nodes: moka::sync::Cache<(Workload, String), String>,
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
        if let Some(allowed) = self.next_list.get(workload).await.filter(|_| waits) {
            sleep_until(allowed).await;
        }
        let hosts = self.hosts(workload, spec.backend).await?;
        let targets =
            DialPolicy { spec, settings: &self.settings, agents: Some(agents) }.targets(&hosts).concat();
        if waits && targets.iter().any(|target| target.missing.is_some() && !target.stays_missing) {
            let delay = RELIST_DELAY_PER_POD.saturating_mul(hosts.len() as u32).min(MAX_RELIST_DELAY);
            self.next_list.insert(workload.clone(), Instant::now() + delay).await;
        }
        Ok(targets)
    }

    async fn account_for_pods(&self, workload: &Workload, targets: &mut Vec<ExpectedTarget>) {
        if let Ok(hosts) = self.hosts(workload, Backend::Xla).await {
            under_run::account_for_pods(targets, &hosts);
        }
    }

    async fn pod_targets(&self, agent: &str, ip: IpAddr) -> Result<Option<Membership>, ApiError> {
        let ip = ip.to_canonical();
        let look_up = async {
            let Some(pod) = self.calling_pod(agent, ip).await? else { return Ok(None) };
            let Some(workload) = pod.workload() else { return Ok(None) };
            let is_stale = |index: Arc<PodIndex>| {
                index.listed.elapsed() >= NEGATIVE_TTL && !index.targets.contains_key(&pod.uid)
            };
            if self.indexes.get(&workload).await.is_some_and(is_stale) {
                self.indexes.invalidate(&workload).await;
            }
            let index = self.indexes.try_get_with_by_ref(&workload, self.index(&workload)).await;
            let targets = index.map_err(Arc::unwrap_or_clone)?.targets.get(&pod.uid).cloned();
            Ok(targets.map(|targets| (JobRef::Workload(workload), targets)))
        };
        self.callers.try_get_with((agent.to_owned(), ip), look_up).await.map_err(Arc::unwrap_or_clone)
    }

    fn node_of(&self, workload: &Workload, host: &str) -> Option<String> {
        self.nodes.get(&(workload.clone(), host.into()))
    }

    async fn publish_incident(&self, workload: &Workload, incident: &Incident) {
        if self.settings.serves(&workload.namespace) {
            incidents::publish(&self.lister.client, workload, incident).await;
        }
    }
}

impl Discovery {
    pub fn new(client: KubeClient, settings: Settings) -> Self {
        Self {
            lister: Lister::new(client),
            settings,
            next_list: cache::with_ttl(MAX_RELIST_DELAY),
            callers: cache::with_negative_ttl(CALLER_TTL, NEGATIVE_TTL),
            indexes: cache::with_ttl(INDEX_TTL),
            places: cache::with_ttl(INDEX_TTL),
            nodes: moka::sync::Cache::builder()
                .max_capacity(MAX_HOSTS)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
        }
    }

    /// The targets that `spec` would have if every agent were there.
    fn possible_targets(&self, spec: &Spec, hosts: &[Host]) -> Vec<Vec<ExpectedTarget>> {
        let spec = &Spec { wait_for_job: None, ..spec.clone() };
        DialPolicy { spec, settings: &self.settings, agents: None }.targets(hosts)
    }

    pub async fn place_of(&self, wanted: &PodRef) -> Result<Place, ApiError> {
        let look_up = async {
            let by_name = ListParams::default().fields(&format!("metadata.name={}", wanted.name));
            let pod = self.lister.pods(Some(&wanted.namespace), by_name).await?.pop();
            let refuse = |why: &str| ApiError::forbidden(format!("pod {} {why}", wanted.name));
            let pod = pod.filter(|pod| pod.uid == wanted.uid).ok_or_else(|| refuse("is gone"))?;
            if pod.has_opted_out {
                return Err(refuse(&format!("is annotated {PROFILE_ANNOTATION}: \"false\"; remove that")));
            }
            let workload = pod.workload().ok_or_else(|| {
                refuse("is in no JobSet, Job, StatefulSet, LeaderWorkerSet or RayCluster; run it as one")
            })?;
            self.nodes
                .insert((workload.clone(), sliceprof_core::safe_host_name(&pod.hostname)), pod.node.clone());
            Ok(Place {
                job: JobRef::Workload(workload),
                group: pod.group().map(JobRef::Workload),
                host: pod.hostname,
            })
        };
        self.places.try_get_with_by_ref(wanted, look_up).await.map_err(Arc::unwrap_or_clone)
    }

    async fn hosts(&self, workload: &Workload, backend: Backend) -> Result<Vec<Host>, ListError> {
        if !self.settings.serves(&workload.namespace) {
            return Err(ListError::NamespaceNotServed(workload.namespace.clone()));
        }
        self.lister.hosts(workload, backend).await
    }

    /// By target: what has happened to its pod since `start`. Empty if that cannot be told.
    pub async fn disruptions(
        &self,
        spec: &Spec,
        results: &[TargetResult],
        start: Timestamp,
    ) -> HashMap<String, String> {
        let JobRef::Workload(workload) = &spec.job else { return HashMap::new() };
        let (hosts, if_unlisted) = match self.hosts(workload, spec.backend).await {
            // A target that is named after its pod leaves the list with it.
            Ok(hosts) => (hosts, "its pod has ended or is gone"),
            Err(ListError::NoMatch { .. }) => (Vec::new(), "its pod has ended or is gone"),
            Err(ListError::NoWorkload { .. }) => (Vec::new(), "its workload was deleted"),
            Err(ListError::Suspended { .. }) => {
                (Vec::new(), "its workload was suspended, as Kueue does to preempt it")
            }
            Err(ListError::Finished { state, .. }) if state == "Failed" => {
                (Vec::new(), "its workload has failed")
            }
            Err(ListError::Finished { .. }) => (Vec::new(), "its workload has finished"),
            Err(_) => return HashMap::new(),
        };
        let mut by_name = HashMap::new();
        for (host, targets) in hosts.iter().zip(self.possible_targets(spec, &hosts)) {
            let disruption =
                host.pod.as_ref().map_or(Some("its pod is gone".into()), |pod| pod.disruption_since(start));
            let names = targets.into_iter().map(|target| target.name).chain([host.name.clone()]);
            let names = names.chain(host.pod.as_ref().map(|pod| pod.hostname.clone()));
            by_name.extend(names.map(|name| (name, disruption.clone())));
        }
        let disruption = |TargetResult { name, .. }: &TargetResult| {
            let under_run = || by_name.get(host_of_process(name)?);
            let found = by_name.get(name).or_else(under_run).cloned();
            Some((name.clone(), found.unwrap_or_else(|| Some(if_unlisted.into()))?))
        };
        results.iter().filter_map(disruption).collect()
    }

    /// The one pod that `agent` serves at `ip` and could profile.
    async fn calling_pod(&self, agent: &str, ip: IpAddr) -> Result<Option<Pod>, KubeError> {
        let (scopes, fields) = match agent.split_once('_') {
            Some((namespace, _)) if !self.settings.serves(namespace) => return Ok(None),
            Some((namespace, name)) => (vec![Some(namespace)], format!("metadata.name={name}")),
            None => (self.settings.scopes(), format!("spec.nodeName={agent},status.podIP={ip}")),
        };
        let mut pods = Vec::new();
        for scope in scopes {
            pods.extend(self.lister.pods(scope, ListParams::default().fields(&fields)).await?);
        }
        pods.retain(|pod| {
            let is_at_ip = pod.ip == Some(ip) || (ip.is_loopback() && pod.has_sidecar);
            // On the host's network this sets the job apart from the node's own daemons.
            let processes = ports::processes(pod, &[]).unwrap_or_default();
            let is_dialable =
                processes.iter().any(|ports| ports::dialable(pod, ports, &self.settings.host_ports).is_ok());
            is_at_ip && is_dialable && pod.agent() == agent && pod.is_live && pod.workload().is_some()
        });
        Ok(pods.pop().filter(|_| pods.is_empty()))
    }

    /// One list serves all the pods of a job, which start together.
    async fn index(&self, workload: &Workload) -> Result<Arc<PodIndex>, ApiError> {
        let listed = Instant::now();
        let hosts = match self.hosts(workload, Backend::default()).await {
            Err(error @ (ListError::Kube(_) | ListError::NoWorkers(_))) => {
                return Err(ApiError::unavailable(error.to_string()));
            }
            found => found.unwrap_or_default(),
        };
        let targets = self.possible_targets(&Spec::new(JobRef::Workload(workload.clone())), &hosts);
        let present = hosts.into_iter().zip(targets).filter_map(|(host, mut targets)| {
            let pod = host.pod?;
            // Other causes pass, so such a pod is left out and looked for again.
            targets.retain(|target| target.missing.is_none() || pod.has_opted_out);
            (!targets.is_empty()).then_some((pod.uid, targets))
        });
        Ok(Arc::new(PodIndex { listed, targets: present.collect() }))
    }
}
