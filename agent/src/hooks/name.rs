//! The name under which an agent declares its job. `naming` chooses it.

use std::sync::OnceLock;

use parking_lot::Mutex;
use sliceprof_core::spec::JobRef;

/// `train`, `train-2`, `train-3` and so on.
pub fn numbered(name: &str, number: u32) -> String {
    if number <= 1 { name.into() } else { format!("{}-{number}", &name[..name.floor_char_boundary(120)]) }
}

/// What a job is called if its name is taken.
pub enum Alternative {
    /// The user chose the name, or the coordinator does.
    None,
    Numbered,
    This(JobRef),
}

#[derive(Default)]
pub struct Name {
    pub(super) number: Mutex<(u32, Choice)>,
    pub(super) alternative: OnceLock<Alternative>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Choice {
    #[default]
    Made,
    /// This agent is trying names.
    Ours,
    /// Rank 0's agent is, and this one waits for the result.
    Awaited,
}

impl Name {
    pub fn latest(&self, given: &JobRef) -> JobRef {
        match (given, self.alternative.get(), self.number.lock().0) {
            (_, Some(Alternative::This(other)), 2..) => other.clone(),
            (JobRef::Named(name), _, number) => JobRef::Named(numbered(name, number)),
            (workload, ..) => workload.clone(),
        }
    }

    pub(super) fn to_declare(&self, given: &JobRef) -> Option<JobRef> {
        let is_known = self.number.lock().1 != Choice::Awaited;
        is_known.then(|| self.latest(given))
    }
}
