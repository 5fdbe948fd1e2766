//! The coordinator's `POST /profiling`.

use sliceprof_coordinator::pathways_door::Settings;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Pathways")]
pub struct PathwaysDoorFlags {
    /// Also serve POST /profiling, so that pathwaysutils' collect_profile captures all of this job
    #[arg(long, value_name = "JOB")]
    pathways_door: Option<JobRef>,
}

impl PathwaysDoorFlags {
    pub fn settings(&self) -> Result<Option<Settings>, ApiError> {
        Ok(self.pathways_door.clone().map(|job| Settings { job }))
    }
}
