//! The agent's door for the job itself.

use sliceprof_core::Refusal;

#[derive(Clone, Debug, clap::Args)]
pub struct InJobFlags {}

impl InJobFlags {
    pub fn settings(&self) -> Result<sliceprof_agent::injob::Settings, Refusal> {
        Ok(Default::default())
    }
}
