//! Turns a workload's hosts into ranked targets: one for each profiler port.

use sliceprof_coordinator::Registry;
use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::spec::Backend;
use sliceprof_core::{Address, Spec, unique_host_names};

use super::labels::PROFILE_ANNOTATION;
use super::pod::{Pod, SIDECAR};
use super::ports::{self, PortError};
use super::slots::Host;
use crate::settings::Settings;

/// What decides whether and where a pod is dialled.
pub struct DialPolicy<'a> {
    pub spec: &'a Spec,
    pub settings: &'a Settings,
    /// Unset takes every agent for connected, and no pod for one under `sliceprof run`.
    pub agents: Option<&'a Registry>,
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
    #[error(
        "{host} has {containers} containers with accelerators and {ports} profiler port, so not all of its processes \
         can be recorded; start them under `sliceprof run`, or give each its own port and list those in ports"
    )]
    TooFewPorts { host: &'a str, containers: usize, ports: usize },
    #[error("pod {} runs under `sliceprof run`, and has not brought up JAX or PyTorch yet; wait for it with waitForJob (--wait-for-job)", .0.name)]
    NoJaxYet(&'a Pod),
    #[error("pod {} has no process under `sliceprof run`, which stacks and kineto need, as they do the chart's run.enabled", .0.name)]
    NotUnderRun(&'a Pod),
    #[error("the sidecar of pod {name} is not connected; see `kubectl logs -n {} {name} -c {SIDECAR}`", .0.namespace, name = .0.name)]
    NoSidecar(&'a Pod),
    #[error(
        "no agent is connected on node {}, which runs pod {}; check the chart's agent.enabled, and that \
         the agent tolerates the node's taints (agent.tolerations). Or start the job under \
         `sliceprof run`, with the chart's run.enabled",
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
        let shape =
            |pod: &Pod| Some((ports::processes(pod, &self.spec.ports).ok()?, pod.accelerator_containers));
        // An absent pod is taken to be like its peers, so that the ranks after it stay the same.
        let usual =
            hosts.iter().find_map(|host| shape(host.pod.as_ref()?)).or_else(|| shape(&Pod::default()));
        let mut ranks = 0..;
        let targets_of = |host: &Host| {
            let (processes, containers) =
                host.pod.as_ref().and_then(shape).or(usual.clone()).unwrap_or_default();
            let target = |(process, rank): (usize, u32)| {
                let (name, found) = match processes.get(process).map(Vec::as_slice) {
                    Some(ports @ [port]) if processes.len() > 1 => {
                        (format!("{}-{port}", host.name), self.addresses(host, ports))
                    }
                    Some(ports) => (host.name.clone(), self.addresses(host, ports)),
                    None => {
                        let missing =
                            Missing::TooFewPorts { host: &host.name, containers, ports: processes.len() };
                        (host.process_name(process), Err(missing))
                    }
                };
                let (agent, addresses, missing) = match found {
                    Ok((pod, addresses)) => (pod.agent(), addresses, self.check_agent(pod).err()),
                    Err(missing) => (String::new(), Vec::new(), Some(missing)),
                };
                let stays_missing = missing.as_ref().is_some_and(|why| self.outlasts_any_wait(why));
                let missing = missing.map(|why| why.to_string());
                ExpectedTarget { name, rank, slice: host.slice, agent, addresses, missing, stays_missing }
            };
            (0..processes.len().max(containers)).zip(&mut ranks).map(target).collect()
        };
        let mut targets: Vec<Vec<_>> = hosts.iter().map(targets_of).collect();
        unique_host_names(targets.iter_mut().flatten().map(|target| &mut target.name));
        targets
    }

    /// Whether the pod may yet turn out to run under `sliceprof run`, and so to need no port and no node's agent.
    fn may_be_under_run(&self) -> bool {
        self.settings.pod_tokens && self.spec.suits_run()
    }

    fn outlasts_any_wait(&self, missing: &Missing) -> bool {
        match missing {
            Missing::OptedOut(_) | Missing::TooFewPorts { .. } => true,
            Missing::Ports(..) | Missing::NotUnderRun(_) => !self.may_be_under_run(),
            _ => false,
        }
    }

    fn addresses<'a>(
        &self,
        host: &'a Host,
        candidates: &[u16],
    ) -> Result<(&'a Pod, Vec<Address>), Missing<'a>> {
        let waits = self.spec.wait_for_job.is_some();
        let pod = host.pod.as_ref().ok_or(Missing::NoPod { host: &host.name, waits })?;
        if pod.has_opted_out {
            return Err(Missing::OptedOut(pod));
        } else if self.spec.suits_run()
            && self.agents.is_some_and(|all| all.is_any_connected(&pod.run_agent_prefix()))
        {
            return Err(Missing::NoJaxYet(pod));
        }
        let ports = match self.spec.backend {
            Backend::Stacks | Backend::Kineto => Err(Missing::NotUnderRun(pod)),
            _ => ports::processes(pod, &self.spec.ports)
                .and_then(|_| ports::dialable(pod, candidates, &self.settings.host_ports))
                .map_err(|cause| Missing::Ports(pod, cause)),
        };
        // A cause that lasts is named first, so that nobody waits for a pod only to be refused.
        let is_decided = ports.as_ref().is_err_and(|why| self.outlasts_any_wait(why));
        if let Some(state) = pod.not_running.as_ref().filter(|_| !is_decided) {
            return Err(Missing::NotRunning { state, waits });
        } else if waits && !pod.is_ready && !is_decided {
            return Err(Missing::NotReady(pod));
        }
        let address = |port| Some(Address { host: pod.ip?.to_string(), port });
        Ok((pod, ports?.into_iter().filter_map(address).collect()))
    }

    fn check_agent<'a>(&self, pod: &'a Pod) -> Result<(), Missing<'a>> {
        match self.agents.is_none_or(|all| all.is_connected(&pod.agent())) {
            true => Ok(()),
            false if pod.has_sidecar => Err(Missing::NoSidecar(pod)),
            false => Err(Missing::NoNodeAgent(pod)),
        }
    }
}
