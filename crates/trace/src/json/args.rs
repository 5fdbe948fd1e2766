//! How much of each event is kept.

/// Most of a JSON trace is its events' `args`, of which the analysis needs few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Args {
    Needed,
    All,
}
