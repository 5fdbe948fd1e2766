//! Kubernetes: the CRDs and their controller, finding a workload's pods, and identities from the API server.

mod api;
mod controller;
mod crd;
mod discovery;
mod identity;
mod memo;

use std::sync::Arc;

use sliceprof_core::ApiError;

use self::api::Api;
pub use self::crd::definitions;
use self::discovery::Discovery;
use self::identity::Reviews;
use sliceprof_coordinator::Leader;
use sliceprof_coordinator::LeaderTask;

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
    settings: Settings,
}

/// Waits for the API server.
pub async fn connect(settings: Settings) -> Result<sliceprof_coordinator::Cluster, ApiError> {
    let api = Api::connect().await?;
    let discovery = Arc::new(Discovery::new(api.own_lane(), settings.clone()));
    Ok(sliceprof_coordinator::Cluster {
        workloads: discovery.clone(),
        authority: Arc::new(Reviews::new(api.own_lane(), settings.clone())),
        controllers: Arc::new(Cluster { api, discovery, settings }),
    })
}

#[async_trait::async_trait]
impl LeaderTask for Cluster {
    async fn run(self: Arc<Self>, leader: Leader) {
        controller::run(self, leader).await;
    }
}

fn misconfigured(message: String) -> ApiError {
    ApiError::new(sliceprof_core::ErrorCode::Precondition, message)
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
