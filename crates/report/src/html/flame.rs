//! The flame graph's tree: the passes, and under each the model's layers.

use serde::Serialize;
use sliceprof_trace::summary::Resource;

use crate::Report;
use crate::analysis::bound;
use crate::layers::{Layer, PASSES};

/// A smaller share of the step could not be seen, even in an opened layer.
const LEAST_SHARE: f64 = 1e-4;

#[derive(Serialize)]
pub(super) struct Frame<'a> {
    name: &'a str,
    ms: f32,
    source: Option<&'a str>,
    /// Of a primitive: its largest op, and what that waits for.
    op: Option<&'a str>,
    resource: Option<&'static str>,
    children: Vec<Frame<'a>>,
}

pub(super) fn passes(report: &Report) -> Vec<Frame<'_>> {
    let whole = Layer::of(&report.scopes);
    let pass = |(pass, name)| {
        let tree = Layer::of(report.scopes.iter().filter(|cost| cost.pass == pass));
        let name = if whole.has_passes() { name } else { "ops" };
        (tree.total_ms() > 0.0).then(|| Frame { name, ..Frame::of(&tree, LEAST_SHARE * whole.total_ms()) })
    };
    PASSES.into_iter().filter_map(pass).collect()
}

impl<'a> Frame<'a> {
    fn of(layer: &Layer<'a>, least_ms: f64) -> Self {
        let children = layer.ranked(Layer::total_ms).into_iter().filter(|child| child.total_ms() >= least_ms);
        let largest = layer.largest.filter(|_| layer.is_primitive());
        Self {
            name: layer.name,
            ms: layer.total_ms() as f32,
            source: layer.source(),
            op: largest.map(|cost| cost.op.as_str()),
            resource: largest.map(|cost| bound::name(cost.resource)),
            children: children.map(|child| Self::of(child, least_ms)).collect(),
        }
    }
}

/// The class of an op's bar.
pub(super) fn class(resource: Option<Resource>) -> &'static str {
    match resource {
        Some(Resource::Communication) => "wait",
        Some(Resource::Copies) => "copies",
        _ => "compute",
    }
}
