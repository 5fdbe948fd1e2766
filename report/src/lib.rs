//! From traces to an answer: what kind of problem a job has, on which hosts, and what it costs.
//!
//! Each trace is read once into a small [`sliceprof_trace::Summary`], on the host that recorded it or from a session.
//! The finding, a [`Report`] and a [`Comparison`] are all made from summaries alone.

mod analysis;
mod compare;
mod html;
mod known;
mod notes;
mod perfetto;
mod recording;
mod report;
mod rhythm;
mod table;
mod text;
mod words;

pub use analysis::{Host, Job, assess};
pub use compare::{Comparison, Incomparable, compare};
pub use known::Peers;
pub use perfetto::{Exported, export};
pub use recording::{Error, Recording, Unreadable};
pub use report::Report;
