use sliceprof_core::{Outcome, TargetResult};

/// Why a target gave no trace.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct TargetError {
    pub outcome: Outcome,
    /// The cause, and what to do.
    pub message: String,
}

impl TargetError {
    pub fn new(outcome: Outcome, message: impl Into<String>) -> Self {
        Self { outcome, message: message.into() }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Outcome::Failed, message)
    }
}

impl From<TargetError> for TargetResult {
    fn from(error: TargetError) -> Self {
        Self::failure(error.outcome, error.message)
    }
}
