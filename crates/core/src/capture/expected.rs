//! A target as it is resolved. Changing it changes the coordinator's state format.

use serde::{Deserialize, Serialize};

use crate::Address;

/// A target that the job should have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpectedTarget {
    pub name: String,
    pub rank: u32,
    pub slice: Option<u32>,
    /// Where its profiler may listen; the first that answers is the one.
    pub addresses: Vec<Address>,
    /// The agent that serves it.
    pub agent: String,
    /// Why nothing stands for this target, and what to do.
    pub missing: Option<String>,
    /// No wait would end that. It matters only while the job is resolved, and is not stored.
    #[serde(skip)]
    pub stays_missing: bool,
}
