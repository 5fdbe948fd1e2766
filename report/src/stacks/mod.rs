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

pub use report::StacksReport;
use sliceprof_core::Outcome;
use sliceprof_core::monitor::Diagnosis;
use sliceprof_core::steps::Assessment;
use sliceprof_trace::stacks::Stacks;

/// One target of a capture of stacks.
pub struct Process {
    pub name: String,
    /// Unset where a session has no manifest.
    pub rank: Option<u32>,
    /// Its [summary](Stacks::summary), or its outcome where there is none.
    pub stacks: Result<Stacks, Outcome>,
}

/// The processes come in order of rank.
pub fn assess_stacks(processes: &[Process]) -> Assessment {
    let judgement = judge::judge(&standing::of_all(processes));
    let ranks: Vec<_> = judgement.culprits.iter().filter_map(|process| process.rank).collect();
    Assessment {
        diagnosis: Diagnosis::new(judgement.is_hang, &ranks, &judgement.cause),
        finding: judgement.line,
        common_steps: Vec::new(),
    }
}
