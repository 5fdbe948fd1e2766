//! The coordinator's Kubernetes flags.

use sliceprof_core::Refusal;

#[derive(Clone, Debug, clap::Args)]
pub struct KubernetesFlags {}

impl KubernetesFlags {
    pub fn settings(&self) -> Result<Option<sliceprof_coordinator::kubernetes::Settings>, Refusal> {
        Ok(None)
    }
}
