//! From the Flight Recorder dumps of a hung job to the ranks that it waits for.
//!
//! `job` keeps of each dump what its rank has yet to finish. `judge` follows the waits through the groups, and
//! `words` says what it found.

mod job;
mod judge;
mod render;
mod report;
#[cfg(test)]
mod tests;
mod words;

pub use self::report::HangReport;
