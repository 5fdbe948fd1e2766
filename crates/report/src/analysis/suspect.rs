//! An event that may explain lost time.

use std::cmp::Reverse;

use sliceprof_trace::summary::{Cost, CostCategory};

use super::finding::OpOrigin;

/// An event, its time per step on this host and on a typical peer, and the loss that it could explain.
#[derive(Clone)]
pub(super) struct Suspect {
    pub name: String,
    pub origin: OpOrigin,
    pub category: CostCategory,
    pub depth: u32,
    pub own_ns: f64,
    pub usual_ns: f64,
    pub explains_ns: f64,
}

impl Suspect {
    /// With no peers to hold it against.
    pub fn alone(cost: &Cost, own_ns: f64, explains_ns: f64) -> Self {
        let (name, category, depth) = (cost.name.clone(), cost.category(), cost.depth);
        Self { name, origin: OpOrigin::of(cost), category, depth, own_ns, usual_ns: 0.0, explains_ns }
    }
}

/// The innermost of the suspects of least `vagueness`. Time alone does not tell it: a parent that is open at an
/// edge of the window is lost there. So of those that are about as short as any, it is the deepest.
pub(super) fn innermost<K: Ord>(suspects: Vec<Suspect>, vagueness: fn(&str) -> K) -> Option<Suspect> {
    let (least, shortest_ns) =
        suspects.iter().map(|suspect| (vagueness(&suspect.name), suspect.own_ns as u64)).min()?;
    suspects
        .into_iter()
        .filter(|suspect| vagueness(&suspect.name) == least && (0.7 * suspect.own_ns) as u64 <= shortest_ns)
        .min_by_key(|suspect| (Reverse(suspect.depth), suspect.own_ns as u64, suspect.name.clone()))
}
