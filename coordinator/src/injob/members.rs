//! Which target of which job a process is. Its agent's word is checked against what that agent stands for.

use std::net::IpAddr;

use sliceprof_core::capture::ExpectedTarget;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{Address, ApiError, check_name};
use sliceprof_proto::link::Process;

use crate::access::{Presented, denied};
use crate::service::Service;

#[derive(Clone, Debug)]
pub struct Member {
    pub agent: String,
    pub job: JobRef,
    pub rank: u32,
    pub address: Address,
}

impl Member {
    pub fn caller(&self) -> String {
        self.job.as_caller()
    }
}

pub struct Members {
    service: Service,
}

impl Members {
    pub fn new(service: Service) -> Self {
        Self { service }
    }

    pub async fn identify(&self, presented: &Presented, process: Process) -> Result<Member, ApiError> {
        let Process { agent, declared, ip, ports } = process;
        check_name("agent name", &agent)?;
        let principal = self.service.access.agent(presented, &agent).await?;
        if !self.service.engine.registry.is_connected(&agent) {
            return Err(ApiError::unavailable(format!(
                "agent {agent} is not attached to the coordinator yet; try again"
            )));
        }
        if declared.is_empty() {
            let ip = ip.parse().map_err(|_| ApiError::invalid(format!("{ip:?} is not an IP address")))?;
            return self.in_pod(&agent, ip, &ports).await;
        }
        let address: Address = declared.parse()?;
        let mut targets = self.service.engine.registry.declared(&agent).into_iter();
        let target = targets.find(|target| target.address == address);
        let target = target.ok_or_else(|| forbidden(format!("agent {agent} has no target at {address}")))?;
        let job = target.job;
        principal.check(&job).await?;
        Ok(Member { agent, job, rank: target.rank, address })
    }

    async fn in_pod(&self, agent: &str, ip: IpAddr, ports: &[u32]) -> Result<Member, ApiError> {
        let pod = match &self.service.engine.workloads {
            Some(cluster) => cluster.pod_targets(agent, ip).await?,
            None => None,
        };
        let Some((job, targets)) = pod else {
            return Err(forbidden(format!(
                "{ip} is no pod of a workload that agent {agent} serves; point SLICEPROF_AGENT at the pod's own agent"
            )));
        };
        let member = |target: &ExpectedTarget| {
            let address = target.addresses.iter().find(|address| ports.contains(&address.port.into()))?;
            Some(Member {
                agent: agent.into(),
                job: job.clone(),
                rank: target.rank,
                address: address.clone(),
            })
        };
        targets.iter().filter(|target| target.missing.is_none()).find_map(member).ok_or_else(|| {
            forbidden(targets.iter().find_map(|target| target.missing.clone()).unwrap_or_else(|| {
                format!(
                    "the process listens on none of the profiler ports of its pod in {job}; \
                     start its profiler server first, or set SLICEPROF_PORT"
                )
            }))
        })
    }
}

pub fn forbidden(message: String) -> ApiError {
    denied(ApiError::forbidden(message))
}
