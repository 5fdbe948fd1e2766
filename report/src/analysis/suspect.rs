//! An event that may explain lost time.

use sliceprof_trace::summary::{Cost, CostCategory};

/// An event, its time per step on this host and on a typical peer, and the loss that it could explain.
#[derive(Clone)]
pub(super) struct Suspect {
    pub name: String,
    pub category: CostCategory,
    pub own_ns: f64,
    pub usual_ns: f64,
    pub explains_ns: f64,
}

impl Suspect {
    /// With no peers to hold it against.
    pub fn alone(cost: &Cost, own_ns: f64, explains_ns: f64) -> Self {
        Self { name: cost.name.clone(), category: cost.category(), own_ns, usual_ns: 0.0, explains_ns }
    }
}
