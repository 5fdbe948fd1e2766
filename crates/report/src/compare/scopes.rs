//! What moved in the model. Ops are matched by scope and line, since a new build renumbers its fusions.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use sliceprof_trace::names::{has_word, innermost};
use sliceprof_trace::summary::{CostCategory, Pass, Resource};

use crate::Report;
use crate::layers::{Layer, PASSES};
use crate::profile::ScopeCost;
use crate::words::{clip, milliseconds, time};

const MAX_LAYERS: usize = 16;

#[derive(Debug, Serialize)]
pub(super) struct MovedOp {
    pub name: String,
    #[serde(rename = "place")]
    pub category: CostCategory,
    pub scope: Option<String>,
    pub source: Option<String>,
    pub base_ms: f64,
    pub new_ms: f64,
}

/// A row of the difference of two trees.
#[derive(Debug, Serialize)]
pub(super) struct MovedLayer {
    /// Indented by its depth.
    #[serde(skip)]
    pub label: String,
    pub scope: String,
    pub base_ms: f64,
    pub new_ms: f64,
    /// The change in each pass.
    pub change_ms: BTreeMap<Pass, f64>,
}

pub(super) fn are_known(base: &Report, new: &Report) -> bool {
    !base.scopes.is_empty() && !new.scopes.is_empty()
}

pub(super) fn layers(base: &Report, new: &Report, least_ms: f64) -> Vec<MovedLayer> {
    if !are_known(base, new) {
        return Vec::new();
    }
    let tree = Layer::between(&base.scopes, &new.scopes);
    let rows = tree.rows(most_moved, least_ms, MAX_LAYERS).into_iter().map(|row| {
        let [base, new] = row.layer.ms;
        let rounded = |ms: f64| milliseconds(ms * 1e6);
        MovedLayer {
            base_ms: rounded(row.layer.base_ms()),
            new_ms: rounded(row.layer.total_ms()),
            change_ms: PASSES
                .map(|(pass, _)| (pass, rounded(new[pass as usize] - base[pass as usize])))
                .into(),
            label: row.label,
            scope: row.scope,
        }
    });
    rows.collect()
}

/// Two changes within a layer may cancel, and are still to be shown.
fn most_moved(layer: &Layer) -> f64 {
    layer
        .children
        .values()
        .filter(|child| !child.is_primitive())
        .map(most_moved)
        .fold(layer.change_ms().abs(), f64::max)
}

pub(super) fn ops(base: &Report, new: &Report) -> Vec<MovedOp> {
    // By scope and file, whose folder differs from checkout to checkout; then by run and by line.
    let mut files = BTreeMap::<_, [BTreeMap<Option<&str>, (f64, &ScopeCost)>; 2]>::new();
    for (run, report) in [base, new].into_iter().enumerate() {
        for cost in report.scopes.iter().filter(|cost| cost.scope != ScopeCost::SMALLER) {
            let line = cost.source.as_deref().map(|source| innermost(source, 1));
            let file = line.map(|line| line.rsplit_once(':').map_or(line, |(file, _)| file));
            let lines = &mut files
                .entry((&cost.scope, cost.resource == Resource::Communication, file))
                .or_default()[run];
            lines.entry(line).or_insert((0.0, cost)).0 += cost.ms_per_step;
        }
    }
    let op = |cost: &ScopeCost, base_ms: f64, new_ms: f64| MovedOp {
        name: cost.op.clone(),
        category: if cost.resource == Resource::Communication {
            CostCategory::Collective
        } else {
            CostCategory::Device
        },
        scope: Some(cost.scope.clone()),
        source: cost.source.clone(),
        base_ms: milliseconds(base_ms * 1e6),
        new_ms: milliseconds(new_ms * 1e6),
    };
    let mut ops = Vec::new();
    for [base, new] in files.values() {
        if base.keys().eq(new.keys()) {
            ops.extend(
                base.values().zip(new.values()).map(|((before, _), (after, cost))| op(cost, *before, *after)),
            );
        } else {
            // An edit has moved the lines, and only their sums can be compared.
            let [before, after] = [base, new].map(|lines| lines.values().fold(0.0, |sum, (ms, _)| sum + ms));
            let largest = if new.is_empty() { base } else { new }.values().max_by(|a, b| a.0.total_cmp(&b.0));
            ops.extend(largest.map(|(_, cost)| op(cost, before, after)));
        }
    }
    ops
}

/// The part of the model that computes for longer.
pub(super) struct Growth {
    /// `mlp takes 210 ms more a step`
    pub words: String,
    /// What the scopes of its ops begin with.
    pub scope: String,
}

/// The pass, or else the innermost layer, that holds half of the added compute, and `least_ms` or more.
pub(super) fn growth(base: &Report, new: &Report, least_ms: f64) -> Option<Growth> {
    let [base, new] = [base, new]
        .map(|report| report.scopes.iter().filter(|cost| cost.resource != Resource::Communication));
    let tree = Layer::between(base.clone(), new.clone());
    let half_ms = Some(least_ms.max(tree.change_ms() / 2.0)).filter(|ms| *ms > 0.0)?;
    let more = |ms: f64| time(ms * 1e6);

    // Much of what is computed again is fused into the backward pass, so less is enough where it is new.
    let is_again = |cost: &&ScopeCost| cost.pass == Pass::Rematerialisation;
    let known: HashSet<_> = base.filter(is_again).map(|cost| &cost.scope).collect();
    let anew_ms: f64 =
        new.filter(is_again).filter(|cost| !known.contains(&cost.scope)).map(|cost| cost.ms_per_step).sum();
    let enough_ms = if anew_ms >= half_ms / 2.0 { least_ms.max(half_ms / 2.0) } else { half_ms };
    for (pass, name, enough_ms) in [
        (Pass::Rematerialisation, "rematerialisation", enough_ms),
        (Pass::Optimizer, "the optimizer", half_ms),
    ] {
        let added = |layer: &Layer| layer.ms[1][pass as usize] - layer.ms[0][pass as usize];
        if added(&tree) >= enough_ms {
            let (path, _) = descend(&tree, added, added(&tree) / 2.0);
            let within =
                path.last().map(|layer| format!(" (most of it in {})", clip(layer, 56))).unwrap_or_default();
            let words = format!("{name} takes {} more a step{within}", more(added(&tree)));
            return Some(Growth { words, scope: path.join("/") });
        }
    }

    let (path, layer) = descend(&tree, Layer::change_ms, half_ms);
    let parts = layer.ranked(Layer::change_ms).into_iter().filter(|part| !part.is_primitive());
    let parts = parts.take(2).filter(|part| part.change_ms() >= least_ms.max(half_ms / 2.0));
    let parts: Vec<_> = parts.map(|part| (clip(part.name, 40), more(part.change_ms()))).collect();
    let Some((name, outer)) = path.split_last() else {
        let parts: Vec<_> = parts.iter().map(|(name, ms)| format!("{name} takes {ms} more a step")).collect();
        return (!parts.is_empty()).then(|| Growth { words: parts.join(" and "), scope: String::new() });
    };
    let outer = outer.last().map(|outer| format!(" in {}", clip(outer, 40))).unwrap_or_default();
    let parts: Vec<_> = parts.iter().map(|(name, ms)| format!("{name} {ms}")).collect();
    let parts = if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) };
    let words = format!("{}{outer} takes {} more a step{parts}", clip(name, 56), more(layer.change_ms()));
    Some(Growth { words, scope: path.join("/") })
}

/// Follows the layers that have added `least_ms`. A bare product of matrices says less than the block that it is in.
fn descend<'t, 'a>(
    tree: &'t Layer<'a>,
    added: impl Fn(&Layer<'a>) -> f64,
    least_ms: f64,
) -> (Vec<&'a str>, &'t Layer<'a>) {
    let (mut path, mut layer) = (Vec::new(), tree);
    while let Some(child) = layer.ranked(&added).first().copied()
        && added(child) >= least_ms
        && !child.is_primitive()
        && (path.is_empty() || !has_word(child.name, &["dense", "linear", "einsum"]))
    {
        path.push(child.name);
        layer = child;
    }
    (path, layer)
}
