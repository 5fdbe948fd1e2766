//! The coordinator's `POST /profiling`.

use sliceprof_core::Refusal;

#[derive(Clone, Debug, clap::Args)]
pub struct PathwaysDoorFlags {}

impl PathwaysDoorFlags {
    pub fn settings(&self) -> Result<Option<sliceprof_coordinator::pathways_door::Settings>, Refusal> {
        Ok(None)
    }
}
