//! One fault at a time, with deadlines of their real length.

mod clocks;
mod crowds;
mod outages;
mod spools;
mod steps;

/// What most scenarios need.
mod prelude {
    pub use sliceprof_core::Outcome::*;
    pub use sliceprof_core::State;

    pub use crate::health::Health;
    pub use crate::time::*;
    pub use crate::{Outcomes, Rig, Setup, window};
}
