//! One fault at a time, with deadlines of their real length.

mod clocks;
mod outages;
mod spools;

/// What most scenarios need.
mod prelude {
    pub use sliceprof_core::Outcome::*;
    pub use sliceprof_core::State;

    pub use crate::rig::health::Health;
    pub use crate::rig::time::*;
    pub use crate::rig::{Outcomes, Rig, Setup, window};
}
