//! How a capture ended for one target.
//!
//! Every set of outcomes is a method here, and every method reads one exhaustive table, so a new outcome does not
//! compile until it has a place in each set.

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// Only while the capture runs.
    #[default]
    Pending,
    /// Only from `doctor`: a capture would record here.
    Ready,
    Captured,
    Empty,
    Busy,
    Unreachable,
    Missing,
    Late,
    Lost,
    TimedOut,
    Undelivered,
    Cancelled,
    Failed,
}

/// Where an outcome leaves the target's trace.
#[derive(PartialEq)]
enum Trace {
    NotYet,
    Stored,
    /// We gave up waiting for it. It may be in its agent's spool, or stored without our hearing of it.
    Overdue,
    /// Its agent was told to discard it, and may have stored it first.
    Unwanted,
    None,
}

impl Outcome {
    fn trace(self) -> Trace {
        match self {
            Self::Pending | Self::Ready => Trace::NotYet,
            Self::Captured => Trace::Stored,
            Self::Lost | Self::TimedOut | Self::Undelivered => Trace::Overdue,
            Self::Cancelled => Trace::Unwanted,
            Self::Empty | Self::Busy | Self::Unreachable | Self::Missing | Self::Late | Self::Failed => {
                Trace::None
            }
        }
    }

    pub fn is_good(self) -> bool {
        self == Self::Ready || self.trace() == Trace::Stored
    }

    /// An agent may report it as the end of its work on a target.
    pub fn is_final(self) -> bool {
        self.trace() != Trace::NotYet
    }

    /// Something went wrong that the caller did not ask for.
    pub fn is_failure(self) -> bool {
        matches!(self.trace(), Trace::Overdue | Trace::None)
    }

    /// The trace may be whole in its agent's spool, where `fetch` looks for it.
    pub fn may_be_spooled(self) -> bool {
        self.trace() == Trace::Overdue
    }

    /// The trace may be in the session although the manifest does not list it.
    pub fn may_be_stored(self) -> bool {
        matches!(self.trace(), Trace::Overdue | Trace::Unwanted)
    }
}
