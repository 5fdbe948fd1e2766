//! Kubernetes: the CRDs and their controllers, finding a workload's pods, and authentication by the API server.

mod auth;
mod cache;
mod client;
mod controller;
mod crd;
mod discovery;
pub mod in_pod;
mod settings;
mod text;

use std::sync::Arc;

use sliceprof_coordinator::Cluster;
use sliceprof_core::ApiError;

use self::auth::Reviews;
use self::client::KubeClient;
use self::controller::Controllers;
pub use self::crd::definitions;
use self::discovery::Discovery;
pub use self::settings::Settings;

/// Waits until the API server answers.
pub async fn connect(settings: Settings) -> Result<Cluster, ApiError> {
    let client = KubeClient::connect().await?;
    let discovery = Arc::new(Discovery::new(client.with_own_queue(), settings.clone()));
    Ok(Cluster {
        workloads: discovery.clone(),
        authority: Arc::new(Reviews::new(client.with_own_queue(), settings.clone(), discovery.clone())),
        controllers: Arc::new(Controllers { client, discovery, settings }),
    })
}
