//! Turns a workload's hosts into ranked targets: one for each profiler port.

use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::{Address, unique_host_names};

use super::labels::PROFILE_ANNOTATION;
use super::pod::{Pod, SIDECAR};
use super::ports::{self, Candidates, PortError};
use super::slots::Host;

/// What decides whether and where a pod is dialled.
pub struct DialPolicy<'a> {
    pub requested_ports: &'a [u16],
    pub host_ports: &'a [u16],
    /// A request that waits for its job waits for the pods to be Ready too.
    pub waits: bool,
    pub is_connected: &'a (dyn Fn(&str) -> bool + Sync),
}

/// Why a target cannot be profiled now.
#[derive(Debug, thiserror::Error)]
enum Missing<'a> {
    #[error("the workload has no pod for {host} now; {}", remedy(*waits))]
    NoPod { host: &'a str, waits: bool },
    #[error("pod {} is annotated {PROFILE_ANNOTATION}: \"false\"; remove that, or choose other hosts", .0.name)]
    OptedOut(&'a Pod),
    #[error("{state}; {}", remedy(*waits))]
    NotRunning { state: &'a str, waits: bool },
    #[error("pod {} runs, but is not Ready; see its readiness probe", .0.name)]
    NotReady(&'a Pod),
    #[error("pod {} {}", .0.name, .1)]
    Ports(&'a Pod, PortError),
    #[error("the sidecar of pod {name} is not connected; see `kubectl logs -n {} {name} -c {SIDECAR}`", .0.namespace, name = .0.name)]
    NoSidecar(&'a Pod),
    #[error(
        "no agent is connected on node {}, which runs pod {}; check that the agents' DaemonSet \
         tolerates the node's taints, or add the {SIDECAR} sidecar",
        .0.node, .0.name
    )]
    NoNodeAgent(&'a Pod),
}

fn remedy(waits: bool) -> &'static str {
    match waits {
        true => "see `kubectl describe` for why",
        false => "see `kubectl describe`, or wait for the job with waitForJob (--wait-for-job)",
    }
}

impl DialPolicy<'_> {
    /// Each host's targets, ranked in order and named as the manifest names them.
    pub fn targets(&self, hosts: &[Host]) -> Vec<Vec<ExpectedTarget>> {
        let processes = |host: &Host| ports::processes(host.pod.as_ref()?, self.requested_ports).ok();
        // An absent pod is taken to be like its peers, so that the ranks after it stay the same.
        let usual = hosts
            .iter()
            .find_map(processes)
            .or_else(|| ports::processes(&Pod::default(), self.requested_ports).ok());
        let mut ranks = 0..;
        let targets_of = |host: &Host| {
            let processes = processes(host).or_else(|| usual.clone()).unwrap_or_default();
            let target = |(candidates, rank): (&Candidates, u32)| {
                let (agent, addresses, missing) = match self.addresses(host, candidates) {
                    Ok((pod, addresses)) => (pod.agent(), addresses, self.check_agent(pod).err()),
                    Err(missing) => (String::new(), Vec::new(), Some(missing)),
                };
                let name = match candidates[..] {
                    [port] if processes.len() > 1 => format!("{}-{port}", host.name),
                    _ => host.name.clone(),
                };
                let missing = missing.map(|why| why.to_string());
                ExpectedTarget { name, rank, slice: host.slice, agent, addresses, missing }
            };
            processes.iter().zip(&mut ranks).map(target).collect()
        };
        let mut targets: Vec<Vec<_>> = hosts.iter().map(targets_of).collect();
        unique_host_names(targets.iter_mut().flatten().map(|target| &mut target.name));
        targets
    }

    fn addresses<'a>(
        &self,
        host: &'a Host,
        candidates: &[u16],
    ) -> Result<(&'a Pod, Vec<Address>), Missing<'a>> {
        let waits = self.waits;
        let pod = host.pod.as_ref().ok_or(Missing::NoPod { host: &host.name, waits })?;
        if pod.has_opted_out {
            return Err(Missing::OptedOut(pod));
        } else if let Some(state) = &pod.not_running {
            return Err(Missing::NotRunning { state, waits });
        } else if waits && !pod.is_ready {
            return Err(Missing::NotReady(pod));
        }
        let ports = ports::processes(pod, self.requested_ports)
            .and_then(|_| ports::dialable(pod, candidates, self.host_ports))
            .map_err(|cause| Missing::Ports(pod, cause))?;
        Ok((
            pod,
            ports.into_iter().filter_map(|port| Some(Address { host: pod.ip?.to_string(), port })).collect(),
        ))
    }

    fn check_agent<'a>(&self, pod: &'a Pod) -> Result<(), Missing<'a>> {
        match (self.is_connected)(&pod.agent()) {
            true => Ok(()),
            false if pod.has_sidecar => Err(Missing::NoSidecar(pod)),
            false => Err(Missing::NoNodeAgent(pod)),
        }
    }
}
