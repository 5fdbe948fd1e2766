//! From traces to an answer: which host holds the job up, by how much, and why.

mod analysis;
mod statistics;
mod summary;
mod words;

pub use analysis::{Host, finding};
pub use summary::{Summary, summarize};
