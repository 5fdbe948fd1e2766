//! From every rank's stacks to the rank that holds up the job.
//!
//! `standing` says what each rank is doing, `suspects` who is at fault, and `judge` whether it is a hang.
//! The coordinator and `sliceprof report` judge the same summaries, so they agree.

mod groups;
mod judge;
mod render;
mod report;
mod standing;
mod suspects;
#[cfg(test)]
mod tests;

use sliceprof_core::Outcome;
use sliceprof_trace::stacks::Stacks;

pub use self::judge::assess_stacks;
pub use self::report::StacksReport;

/// One target of a capture of stacks.
pub struct Process {
    pub name: String,
    /// Unset where a session has no manifest.
    pub rank: Option<u32>,
    /// Its [summary](Stacks::summary), or its outcome where there is none.
    pub stacks: Result<Stacks, Outcome>,
}
