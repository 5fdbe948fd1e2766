//! The profiler servers of a direct capture: as typed, or those of a TPU. The rules are capture_tpu_profile's.

use std::collections::HashSet;

use sliceprof_core::spec::Backend;
use sliceprof_core::{Address, ApiError};
use sliceprof_gcp::{Metadata, TpuApi};

use super::host_list::{self, Entry, MAX_HOSTS};
use crate::terminal;

/// TensorFlow's TPU runtime, and the profiler beside it.
const RUNTIME_PORT: u16 = 8470;
const RUNTIME_PROFILER_PORT: u16 = 8466;
/// What the frameworks' guides have a job open.
const JOB_PROFILER_PORT: u16 = 9012;
const MAX_PORTS: usize = 16;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cloud TPU")]
#[group(id = "direct_target", conflicts_with = "job")]
pub struct AddressFlags {
    /// Profiler servers to capture directly: a list, a range such as host-{0..63}:9012, or @FILE
    #[arg(long, num_args = 1.., value_name = "HOST:PORT")]
    service_addr: Vec<String>,
    /// Every worker of this TPU, on port 8466 unless --ports; for multislice, list each slice's TPU
    #[arg(long, num_args = 1.., value_name = "NAME")]
    tpu: Vec<String>,
    /// The zone of --tpu [default: this VM's]
    #[arg(long, value_name = "ZONE")]
    tpu_zone: Option<String>,
    /// The project of --tpu [default: this VM's]
    #[arg(long, value_name = "PROJECT")]
    gcp_project: Option<String>,
    /// Every worker of the slice that this VM is in, on port 9012 unless --ports
    #[arg(long, conflicts_with_all = ["service_addr", "tpu", "tpu_zone", "gcp_project"])]
    tpu_vm: bool,
    /// Only these workers; one without a port takes that of --service-addr, or the TPU's
    #[arg(long, num_args = 1.., value_name = "HOST[:PORT]")]
    workers_list: Vec<String>,
}

impl AddressFlags {
    pub fn are_given(&self) -> bool {
        self.tpu_vm || [&self.service_addr, &self.tpu, &self.workers_list].iter().any(|list| !list.is_empty())
    }

    pub async fn resolve(&self, ports: &[u16], backend: Backend) -> Result<Vec<Address>, ApiError> {
        check_ports(ports)?;
        let (mut addresses, ports) = self.all_workers(ports).await?;
        if self.workers_list.iter().any(|list| !list.trim().is_empty()) {
            addresses = on_ports(&host_list::read(&self.workers_list)?, &ports)?;
        }
        if backend == Backend::Xla && addresses.iter().any(|address| address.port == RUNTIME_PORT) {
            terminal::note(&format!(
                "port {RUNTIME_PORT} is the TPU runtime's; using its profiler's, {RUNTIME_PROFILER_PORT}"
            ));
            let runtimes = addresses.iter_mut().filter(|address| address.port == RUNTIME_PORT);
            runtimes.for_each(|address| address.port = RUNTIME_PROFILER_PORT);
        }
        let mut seen = HashSet::new();
        addresses.retain(|address| seen.insert(address.clone()));
        if addresses.is_empty() {
            return Err(ApiError::invalid("the list names no worker; give at least one"));
        }
        Ok(addresses)
    }

    /// Also gives the ports for a host that is listed without one.
    async fn all_workers(&self, ports: &[u16]) -> Result<(Vec<Address>, Vec<u16>), ApiError> {
        let (listed, tpus) = (host_list::read(&self.service_addr)?, host_list::read(&self.tpu)?);
        let are_addresses = tpus.first().is_some_and(|tpu| tpu.text.starts_with("grpc://"));
        if !listed.is_empty() || are_addresses {
            let workers = if listed.is_empty() { &tpus } else { &listed };
            if !ports.is_empty() && !workers.iter().any(is_bare) {
                return Err(ApiError::invalid(
                    "--ports has no effect on addresses, which have their own; leave it out",
                ));
            } else if !listed.is_empty() && !tpus.is_empty() {
                terminal::note("both --service_addr and --tpu are given; using --service_addr");
            } else if given(&self.tpu_zone).or(given(&self.gcp_project)).is_some() {
                terminal::note("--tpu_zone and --gcp_project are not needed with addresses");
            }
            let addresses = on_ports(workers, ports)?;
            let port = Vec::from_iter(addresses.first().map(|address| address.port));
            return Ok((addresses, port));
        }
        let (hosts, default_port) = match tpus.first() {
            Some(_) => {
                let api = TpuApi::open(given(&self.gcp_project), given(&self.tpu_zone)).await?;
                let slices =
                    futures::future::try_join_all(tpus.iter().map(|tpu| api.workers(&tpu.text))).await?;
                (slices.concat(), RUNTIME_PROFILER_PORT)
            }
            None if self.tpu_vm => {
                let advise = |error: ApiError| ApiError {
                    message: format!("{error}; use --tpu NAME or --service_addr in place of --tpu-vm"),
                    ..error
                };
                (Metadata::new()?.workers().await.map_err(|error| advise(error.into()))?, JOB_PROFILER_PORT)
            }
            None => {
                return Err(ApiError::invalid(
                    "nothing to capture; give --service_addr HOST:PORT, --tpu NAME, or --coordinator and --job",
                ));
            }
        };
        let ports = if ports.is_empty() { vec![default_port] } else { ports.to_vec() };
        Ok((on_ports(&Vec::from_iter(hosts.into_iter().map(Entry::typed)), &ports)?, ports))
    }
}

pub fn check_ports(ports: &[u16]) -> Result<(), ApiError> {
    let distinct: HashSet<_> = ports.iter().filter(|port| **port != 0).collect();
    if distinct.len() == ports.len() && ports.len() <= MAX_PORTS {
        return Ok(());
    }
    Err(ApiError::invalid(format!("--ports takes at most {MAX_PORTS} different ports, each from 1 to 65535")))
}

/// Scripts pass an unset variable as an empty value.
fn given(flag: &Option<String>) -> Option<&str> {
    flag.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// A worker with a port is one address; a bare host is one for each of `ports`.
fn on_ports(workers: &[Entry], ports: &[u16]) -> Result<Vec<Address>, ApiError> {
    let count: usize = workers.iter().map(|worker| if is_bare(worker) { ports.len() } else { 1 }).sum();
    if count > MAX_HOSTS {
        return Err(ApiError::invalid(format!(
            "the hosts and --ports make over {MAX_HOSTS} addresses; give fewer"
        )));
    }
    let expand = |worker: &Entry| {
        let text = worker.text.trim_start_matches("grpc://");
        let addresses = match is_bare(worker) {
            true if text.bytes().all(|byte| byte.is_ascii_digit()) => {
                vec![Err(ApiError::invalid(format!(
                    "{text} is no host; join a port to its host, as in localhost:9012"
                )))]
            }
            true if ports.is_empty() => vec![Err(ApiError::invalid(format!(
                "address {text:?} has no port; write HOST:PORT, as in localhost:9012, or add --ports 9012"
            )))],
            true => ports.iter().map(|port| format!("{text}:{port}").parse()).collect(),
            false => vec![text.parse()],
        };
        Vec::from_iter(addresses.into_iter().map(|address| address.map_err(|error| worker.locate(error))))
    };
    workers.iter().flat_map(expand).collect()
}

fn is_bare(worker: &Entry) -> bool {
    !worker.text.trim_start_matches("grpc://").contains(':') || worker.text.ends_with(']')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_hosts_take_the_ports() {
        let workers = host_list::read(&["a, grpc://b,c:7 [::1],[::2]:7".into()]).unwrap();
        let addresses = on_ports(&workers, &[1, 2]).unwrap();
        assert_eq!(
            addresses.iter().map(Address::to_string).collect::<Vec<_>>(),
            ["a:1", "a:2", "b:1", "b:2", "c:7", "[::1]:1", "[::1]:2", "[::2]:7"]
        );
    }
}
