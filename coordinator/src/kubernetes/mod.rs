//! Kubernetes: the CRDs and their controller, finding a workload's pods, and identities from the API server.

use std::sync::Arc;

use sliceprof_core::Refusal;

use crate::access::Authority;
use crate::engine::Workloads;
use crate::service::Service;

#[derive(Clone, Debug)]
pub struct Settings {}

pub(crate) enum Cluster {}

impl Cluster {
    /// Waits for the API server.
    pub async fn connect(_settings: &Settings) -> Result<Arc<Self>, Refusal> {
        Err(crate::misconfigured("this build has no Kubernetes support"))
    }

    pub fn authority(self: &Arc<Self>) -> Arc<dyn Authority> {
        match **self {}
    }

    pub fn workloads(self: &Arc<Self>) -> Arc<dyn Workloads> {
        match **self {}
    }

    /// Runs the controllers for as long as this replica leads.
    pub async fn control(self: Arc<Self>, _service: Service) -> Result<(), Refusal> {
        match *self {}
    }
}
