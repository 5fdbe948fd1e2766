//! Where a pod's profilers listen, and which of those ports are ours to dial.

use super::pod::Pod;

/// Those of PyTorch/XLA's examples, of JAX's guide, and of TensorFlow's TPU workers.
const CONVENTIONAL: [u16; 3] = [9012, 9999, 8466];
const PORT_NAME: &str = "profiler";
const MAX_PROCESSES: usize = 16;

/// The ports at which one process may listen.
pub type Candidates = Vec<u16>;

pub fn are_declared(pod: &Pod) -> bool {
    pod.metadata.annotations.ports.is_some() || named(pod).next().is_some()
}

fn named(pod: &Pod) -> impl Iterator<Item = u16> {
    pod.tcp_ports().filter(|port| port.name.starts_with(PORT_NAME)).map(|port| port.container_port)
}

/// One entry for each process: by the request, the annotation, the ports' names or convention, in that order.
pub fn processes(pod: &Pod, requested: &[u16]) -> Result<Vec<Candidates>, String> {
    let name = &pod.metadata.name;
    let mut ports = match &pod.metadata.annotations.ports {
        _ if !requested.is_empty() => requested.to_vec(),
        Some(list) => parse(list).ok_or_else(|| {
            format!("pod {name} has a bad annotation sliceprof.dev/ports; write ports as in \"9012,9013\"")
        })?,
        None => named(pod).collect(),
    };
    ports.sort_unstable();
    ports.dedup();
    match ports.len() {
        0 => Ok(vec![CONVENTIONAL.into()]),
        1..=MAX_PROCESSES => Ok(ports.into_iter().map(|port| vec![port]).collect()),
        count => Err(format!("pod {name} has {count} profiler ports; give it at most {MAX_PROCESSES}")),
    }
}

fn parse(list: &str) -> Option<Vec<u16>> {
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| item.parse().ok().filter(|port| *port != 0)).collect()
}

/// A hostNetwork pod shares its node's ports with other tenants. Only one that it declares is sure to be its own.
pub fn dialable(pod: &Pod, candidates: &[u16], allowed: &[u16]) -> Result<Candidates, String> {
    let is_own = |port: &u16| {
        !pod.spec.host_network
            || allowed.contains(port)
            || pod.tcp_ports().any(|own| own.container_port == *port)
    };
    let own: Vec<_> = candidates.iter().copied().filter(is_own).collect();
    if !own.is_empty() {
        return Ok(own);
    }
    let (name, ports) =
        (&pod.metadata.name, candidates.iter().map(u16::to_string).collect::<Vec<_>>().join(" or "));
    Err(format!(
        "pod {name} uses hostNetwork and does not declare port {ports}, which may be another tenant's; \
         add it as a containerPort, or have the operator allow it with --kubernetes-host-port"
    ))
}
