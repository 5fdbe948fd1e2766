//! sliceprof's vocabulary and every decision it makes.
//!
//! Nothing here does IO, reads a clock or draws a random number. Time and events come in as arguments,
//! so any ordering of them can be replayed; `tests/lab/rig` does that.

mod address;
pub mod admission;
pub mod artifact;
pub mod capture;
mod clock;
mod error;
pub mod ledger;
pub mod link;
mod manifest;
mod name;
mod outcome;
mod printable;
pub mod queue;
pub mod retention;
pub mod schedule;
pub mod spec;
pub mod statistics;
pub mod steps;
pub mod time;

pub use self::address::Address;
pub use self::clock::{ClockOffset, Exchange};
pub use self::error::{ApiError, ErrorCode, Reason};
pub use self::manifest::{Manifest, ManifestWindow, State, TargetResult, session_path};
pub use self::name::{check_name, host_of_process, process_name, safe_host_name, unique_host_names};
pub use self::outcome::Outcome;
pub use self::printable::printable;
pub use self::spec::Spec;
pub use self::time::{HostInstant, RefInstant, Window};
