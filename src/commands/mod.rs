//! One module for each command, or for a few that belong together.

pub mod agent;
pub mod capture;
pub mod compare;
pub mod completions;
pub mod coordinator;
pub mod crd;
pub mod dashboard;
pub mod doctor;
pub mod export;
pub mod fetch;
pub mod manage;
pub mod query;
pub mod report;
pub mod run;
pub mod schedule;
mod series;
pub mod status;

use sliceprof_core::{ApiError, ErrorCode};

/// For a service only bad flags are bad usage; anything else that ends it is a failure.
fn service_error(error: ApiError) -> anyhow::Error {
    if error.kind == ErrorCode::Invalid { error.into() } else { anyhow::anyhow!(error.message) }
}
