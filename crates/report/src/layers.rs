//! A step's time as a tree of the model's layers.

use std::collections::BTreeMap;

use sliceprof_trace::names::innermost;
use sliceprof_trace::summary::{Origin, Pass};

use crate::profile::ScopeCost;

/// A saved report may hold any scope, and the tree is walked by recursion.
const MAX_DEPTH: usize = 32;

pub(crate) const PASSES: [(Pass, &str); 5] = [
    (Pass::Forward, "forward"),
    (Pass::Backward, "backward"),
    (Pass::Rematerialisation, "rematerialisation"),
    (Pass::Optimizer, "optimizer"),
    (Pass::Other, "other"),
];

/// A layer, or at the tips a primitive. It holds two runs, so that they can be compared.
#[derive(Debug, Default)]
pub(crate) struct Layer<'a> {
    pub name: &'a str,
    /// By run, then in the order of [`PASSES`].
    pub ms: [[f64; PASSES.len()]; 2],
    pub children: BTreeMap<&'a str, Layer<'a>>,
    /// The first of its costs, which a report lists by size.
    pub largest: Option<&'a ScopeCost>,
    /// The time of each line within it, in the last run.
    sources: BTreeMap<&'a str, f64>,
}

/// A row of the tree as it is printed.
pub(crate) struct Row<'t, 'a> {
    /// Indented.
    pub label: String,
    pub scope: String,
    pub layer: &'t Layer<'a>,
}

impl<'a> Layer<'a> {
    pub fn of(costs: impl IntoIterator<Item = &'a ScopeCost>) -> Self {
        Self::between([], costs)
    }

    pub fn between(
        base: impl IntoIterator<Item = &'a ScopeCost>,
        new: impl IntoIterator<Item = &'a ScopeCost>,
    ) -> Self {
        let mut root = Self::default();
        for (run, cost) in base.into_iter().map(|cost| (0, cost)).chain(new.into_iter().map(|cost| (1, cost)))
        {
            let mut layer = &mut root;
            layer.add(run, cost);
            for name in cost.scope.split('/').take(MAX_DEPTH) {
                layer = layer.children.entry(name).or_insert_with(|| Self { name, ..Self::default() });
                layer.add(run, cost);
            }
        }
        root
    }

    fn add(&mut self, run: usize, cost: &'a ScopeCost) {
        self.ms[run][cost.pass as usize] += cost.ms_per_step;
        self.largest.get_or_insert(cost);
        if let Some(source) = cost.source.as_deref().filter(|_| run == 1) {
            *self.sources.entry(source).or_default() += cost.ms_per_step;
        }
    }

    pub fn base_ms(&self) -> f64 {
        self.ms[0].iter().sum()
    }

    /// In the last run.
    pub fn total_ms(&self) -> f64 {
        self.ms[1].iter().sum()
    }

    pub fn change_ms(&self) -> f64 {
        self.total_ms() - self.base_ms()
    }

    /// False for a program that takes no gradient.
    pub fn has_passes(&self) -> bool {
        self.ms.iter().any(|run| run[..Pass::Other as usize].iter().any(|ms| *ms > 0.0))
    }

    pub fn is_primitive(&self) -> bool {
        self.children.is_empty()
    }

    /// The line that takes most of its time.
    pub fn source(&self) -> Option<&'a str> {
        self.sources.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(source, _)| *source)
    }

    /// The children, by falling `weight`.
    pub fn ranked(&self, weight: impl Fn(&Self) -> f64) -> Vec<&Self> {
        let mut children: Vec<_> = self.children.values().collect();
        children.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        children
    }

    /// The layers that weigh `least` or more, and no more than `most` of them. A primitive is listed only where no
    /// layer holds it.
    pub fn rows(&self, weight: fn(&Self) -> f64, mut least: f64, most: usize) -> Vec<Row<'_, 'a>> {
        loop {
            let mut rows = Vec::new();
            self.list(weight, least, (0, ""), &mut rows);
            if rows.len() <= most {
                return rows;
            }
            least = (1.25 * least).max(1e-6);
        }
    }

    fn list<'t>(
        &'t self,
        weight: fn(&Self) -> f64,
        least: f64,
        (depth, outer): (usize, &str),
        rows: &mut Vec<Row<'t, 'a>>,
    ) {
        let is_in_no_layer = depth == 0 || self.name == Origin::NO_SCOPE;
        let is_listed = |layer: &&Self| weight(layer) >= least && (is_in_no_layer || !layer.is_primitive());
        for mut layer in self.ranked(weight).into_iter().filter(is_listed) {
            // Layers that only hold the next share a row.
            let mut path = layer.name.to_owned();
            while let Some(only) = layer.children.values().find(|child| child.is_nearly_all_of(layer)) {
                (path, layer) = (format!("{path}/{}", only.name), only);
            }
            let scope = format!("{outer}{path}");
            rows.push(Row { label: "· ".repeat(depth) + innermost(&path, 3), scope: scope.clone(), layer });
            layer.list(weight, least, (depth + 1, &(scope + "/")), rows);
        }
    }

    fn is_nearly_all_of(&self, parent: &Self) -> bool {
        !self.is_primitive()
            && self.total_ms() >= 0.98 * parent.total_ms()
            && self.base_ms() >= 0.98 * parent.base_ms()
    }
}
