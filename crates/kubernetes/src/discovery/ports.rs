//! Where a pod's profilers listen, and which of those ports are ours to dial.

use super::labels::PORTS_ANNOTATION;
use super::pod::Pod;

/// Those of PyTorch/XLA's examples, of JAX's guide, and of TensorFlow's TPU workers.
const CONVENTIONAL: [u16; 3] = [9012, 9999, 8466];
const PORT_NAME: &str = "profiler";
const MAX_PROCESSES: usize = 16;

/// The ports at which one process may listen.
pub type Candidates = Vec<u16>;

/// Each reads on from "pod NAME".
#[derive(Debug, thiserror::Error)]
pub enum PortError {
    #[error("has a bad annotation {PORTS_ANNOTATION}; write ports as in \"9012,9013\"")]
    BadAnnotation,
    #[error("has {0} profiler ports; give it at most {MAX_PROCESSES}")]
    TooMany(usize),
    #[error(
        "uses hostNetwork and does not declare port {}, which may be another tenant's; \
         have the operator allow it with the chart's hostNetworkPorts (--kubernetes-host-port), or add it as a \
         containerPort. A job under `sliceprof run` needs neither, only the chart's run.enabled",
        .0.iter().map(u16::to_string).collect::<Vec<_>>().join(" or ")
    )]
    NotDeclared(Candidates),
}

pub fn are_declared(pod: &Pod) -> bool {
    pod.ports_annotation.is_some() || named(pod).next().is_some()
}

fn named(pod: &Pod) -> impl Iterator<Item = u16> {
    let named = pod
        .tcp_ports
        .iter()
        .filter(|port| port.name.as_ref().is_some_and(|name| name.starts_with(PORT_NAME)));
    named.filter_map(|port| port.container_port.try_into().ok())
}

/// One entry for each process: by the request, the annotation, the ports' names or convention, in that order.
pub fn processes(pod: &Pod, requested: &[u16]) -> Result<Vec<Candidates>, PortError> {
    let mut ports = match &pod.ports_annotation {
        _ if !requested.is_empty() => requested.to_vec(),
        Some(list) => parse(list).ok_or(PortError::BadAnnotation)?,
        None => named(pod).collect(),
    };
    ports.sort_unstable();
    ports.dedup();
    match ports.len() {
        0 => Ok(vec![CONVENTIONAL.into()]),
        1..=MAX_PROCESSES => Ok(ports.into_iter().map(|port| vec![port]).collect()),
        count => Err(PortError::TooMany(count)),
    }
}

fn parse(list: &str) -> Option<Vec<u16>> {
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| item.parse().ok().filter(|port| *port != 0)).collect()
}

/// A hostNetwork pod shares its node's ports with other tenants. Only one that it declares is sure to be its own.
pub fn dialable(pod: &Pod, candidates: &[u16], allowed: &[u16]) -> Result<Candidates, PortError> {
    let is_declared = |port: u16| pod.tcp_ports.iter().any(|own| own.container_port == i32::from(port));
    let is_own = |port: &u16| !pod.host_network || allowed.contains(port) || is_declared(*port);
    let own: Vec<_> = candidates.iter().copied().filter(is_own).collect();
    if own.is_empty() { Err(PortError::NotDeclared(candidates.into())) } else { Ok(own) }
}
