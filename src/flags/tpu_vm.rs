//! An agent's place in a slice of plain TPU VMs.

use sliceprof_core::Refusal;

#[derive(Clone, Debug, clap::Args)]
pub struct TpuVmFlags {}

impl TpuVmFlags {
    pub async fn targets(&self) -> Result<Vec<sliceprof_core::link::Declared>, Refusal> {
        Ok(Vec::new())
    }
}
