//! From traces to an answer: what kind of problem a job has, on which hosts, and what it costs.
//!
//! Each trace is read once into a small [`sliceprof_trace::Summary`], on the host that recorded it or from a session.
//! The finding is made from summaries alone. A [`Report`] adds each trace's detail of the model, and a
//! [`Comparison`] is made from two reports.

mod analysis;
mod assemble;
mod captures;
mod compare;
mod digest;
mod error;
mod hang;
mod hints;
mod html;
mod layers;
mod notes;
mod perfetto;
mod profile;
mod report;
mod saved;
mod session;
mod stacks;
mod step_times;
mod table;
mod text;
mod words;

pub use analysis::{Host, Job};
pub use compare::{Comparison, compare};
pub use digest::Digest;
pub use error::Error;
pub use hang::HangReport;
pub use hints::Peers;
pub use perfetto::{Exported, export};
pub use report::{Report, Unreadable};
pub use saved::NotAReport;
pub use session::SessionSummary;
pub use stacks::{Process, StacksReport, assess_stacks};
pub use table::align_columns;

/// What the dashboard shares with the report's page.
pub const PAGE_STYLE: &str = include_str!("../templates/page.css");
pub const PAGE_PARTS: &str = include_str!("../templates/parts.js");
