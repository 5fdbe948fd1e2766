//! Kubernetes: the CRDs and their controller, finding a workload's pods, and identities from the API server.

mod api;
mod controller;
mod crd;
mod discovery;
mod identity;
mod memo;

use std::net::IpAddr;
use std::sync::Arc;

use sliceprof_core::Refusal;
use sliceprof_core::capture::Expected;
use sliceprof_core::spec::JobRef;

use self::api::Api;
pub use self::crd::definitions;
use self::discovery::Discovery;
use self::identity::Reviews;
use crate::access::Authority;
use crate::engine::Workloads;
use crate::service::Service;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Empty means all.
    pub namespaces: Vec<String>,
    /// The namespace and name of the service account whose pods may speak for their nodes.
    pub agent_account: Option<(String, String)>,
    /// Ports that may be dialled on a hostNetwork pod that does not declare them.
    pub host_ports: Vec<u16>,
}

impl Settings {
    /// The namespaces to list and watch in. `None` stands for the whole cluster.
    fn scopes(&self) -> Vec<Option<&str>> {
        match &self.namespaces[..] {
            [] => vec![None],
            some => some.iter().map(|namespace| Some(namespace.as_str())).collect(),
        }
    }

    fn serves(&self, namespace: &str) -> bool {
        self.scopes().iter().any(|scope| scope.is_none_or(|served| served == namespace))
    }
}

pub(crate) struct Cluster {
    api: Api,
    discovery: Arc<Discovery>,
    reviews: Arc<Reviews>,
    settings: Settings,
}

impl Cluster {
    /// Waits for the API server.
    pub async fn connect(settings: &Settings) -> Result<Arc<Self>, Refusal> {
        let api = Api::connect().await?;
        Ok(Arc::new(Self {
            discovery: Arc::new(Discovery::new(api.own_lane(), settings.clone())),
            reviews: Arc::new(Reviews::new(api.own_lane(), settings.clone())),
            settings: settings.clone(),
            api,
        }))
    }

    pub fn authority(self: &Arc<Self>) -> Arc<dyn Authority> {
        self.reviews.clone()
    }

    pub fn workloads(self: &Arc<Self>) -> Arc<dyn Workloads> {
        self.discovery.clone()
    }

    /// The workload of the pod that calls `agent` from `ip`, and that pod's own targets. `None` unless exactly one
    /// pod that `agent` serves has that address. Answers are kept for a few seconds.
    pub(crate) async fn pod_targets(
        &self,
        agent: &str,
        ip: IpAddr,
    ) -> Result<Option<(JobRef, Vec<Expected>)>, Refusal> {
        self.discovery.pod_targets(agent, ip).await
    }

    /// Runs the controllers for as long as this replica leads.
    pub async fn control(self: Arc<Self>, service: Service) -> Result<(), Refusal> {
        controller::run(self, service).await;
        Ok(())
    }
}

/// At most `most` bytes of `text`, on one line: the API server's objects have size limits.
fn clip(text: &str, most: usize) -> String {
    const MORE: &str = "…";
    let line = text.replace(char::is_control, " ");
    if line.len() <= most {
        return line;
    }
    format!("{}{MORE}", &line[..line.floor_char_boundary(most.saturating_sub(MORE.len()))])
}
