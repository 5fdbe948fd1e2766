//! What was found in the dumps, in words.

use super::job::{Call, Job, Operation};
use super::judge::Fault;
use crate::words::clip;

/// `rank 3`, `ranks 0-7, 12`, from ranks in order.
pub(super) fn ranks(ranks: &[u32]) -> String {
    let span = |run: &[u32]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(span).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, clip(&runs.join(", "), 80))
}

/// `all_reduce 12 of group 4 (TENSOR_PARALLEL, ranks 0-3)`
pub(super) fn call(job: &Job, call: &Call) -> String {
    let group = &job.groups[call.operation.group()];
    let (name, place) = (clip(call.name.trim_start_matches('_'), 40), clip(&group.name, 24));
    let mut members = job.members(&call.operation).to_vec();
    members.sort_unstable();
    members.dedup();
    let about = match &*group.description {
        "" | "undefined" => ranks(&members),
        description => format!("{}, {}", clip(description, 48), ranks(&members)),
    };
    match call.operation {
        Operation::Collective { number, .. } => format!("{name} {number} of group {place} ({about})"),
        Operation::Transfer { .. } => format!("{name} of group {place} ({about})"),
    }
}

impl Fault {
    /// What follows "which".
    pub(super) fn describe(self, call: &str) -> String {
        match self {
            Self::Absent => format!("never entered {call}"),
            Self::DeviceFailed => format!("never finished {call}, though the group's other ranks did"),
            Self::Mismatch => format!("called something else in place of {call}"),
            Self::OutOfOrder => format!("entered another call before {call}"),
            Self::NotStarted => format!("enqueued {call}, but never started it"),
            Self::NoDump => format!("left no readable dump, while the others wait in {call}"),
        }
    }

    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::Absent => {
                "A rank with nothing pending is held up on its host, as by its input, a lock or a branch that the \
                 others did not take. Take its stack with `py-spy dump`, or start the job with `sliceprof run`."
            }
            Self::DeviceFailed => {
                "That is how a GPU error shows. Look for a CUDA error in those ranks' logs, and for an Xid in `dmesg`."
            }
            Self::Mismatch | Self::OutOfOrder => {
                "Every member must make a group's calls in the same order, with the same sizes. Look for a branch \
                 that depends on the rank or its data; `TORCH_DISTRIBUTED_DEBUG=DETAIL` checks each call."
            }
            Self::NotStarted => {
                "An earlier kernel has not ended on that GPU. Look at `nvidia-smi` and `dmesg` there."
            }
            Self::NoDump => {
                "A rank that crashed or was killed writes none: look at the end of its log, and at `dmesg`. If its \
                 dump was only not copied, add it."
            }
        }
    }
}
