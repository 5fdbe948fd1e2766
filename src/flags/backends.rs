//! What the Pathways and Nsight backends need to know of this host.

use sliceprof_core::Refusal;

#[derive(Clone, Debug, clap::Args)]
pub struct BackendFlags {}

impl BackendFlags {
    pub fn settings(&self) -> Result<sliceprof_agent::backend::Settings, Refusal> {
        Ok(Default::default())
    }
}
