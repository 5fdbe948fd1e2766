//! The model's side of a report, for a terminal: its layers, its collectives and its ops.

use crate::Report;
use crate::layers::{Layer, PASSES};
use crate::table::Table;
use crate::words::{cell, percent, place, time};

const MAX_LAYERS: usize = 20;
const MAX_COLLECTIVES: usize = 8;
const MAX_OPS: usize = 10;
/// A layer is listed if it takes this share of a step.
const WORTH_LISTING: f64 = 0.02;

pub(super) fn layers(report: &Report) -> Table {
    let (tree, step_ms) = (Layer::of(&report.scopes), report.step_time_ms.unwrap_or(0.0));
    let passes = || PASSES.iter().filter(|(pass, _)| tree.ms[1][*pass as usize] > 0.0 && tree.has_passes());
    let headings = passes().map(|(_, name)| name.replace("rematerialisation", "remat").to_uppercase());
    let headings = ["LAYER", "PER STEP", "SHARE"].map(String::from).into_iter().chain(headings);
    let rows = tree.rows(Layer::total_ms, WORTH_LISTING * step_ms, MAX_LAYERS).into_iter().map(|row| {
        let (ms, line) = (row.layer.total_ms(), place(None, row.layer.source()));
        let passes =
            passes().map(|(pass, _)| cell(Some(row.layer.ms[1][*pass as usize]).filter(|ms| *ms > 0.0)));
        let share = percent(ms / step_ms.max(tree.total_ms()));
        [row.label, cell(Some(ms)), share]
            .into_iter()
            .chain(passes)
            .chain([line.unwrap_or_default()])
            .collect()
    });
    Table::of(headings.chain(["<LARGEST LINE".into()]).collect(), rows)
}

pub(super) fn collectives(report: &Report) -> Table {
    let rows = report.collectives.iter().take(MAX_COLLECTIVES).map(|cost| cost.cells());
    Table::new(["COLLECTIVE", "<GROUP", "SIZE", "CALLS", "EXPOSED", "BANDWIDTH"], rows)
}

/// Without steps, these stand in for the layers and the collectives.
pub(super) fn first_device(report: &Report) -> [Table; 2] {
    let totals = &report.first_device;
    [("PROGRAM", &totals.programs), ("CATEGORY", &totals.categories)].map(|(heading, totals)| {
        let shown = totals.iter().take(MAX_OPS).filter(|_| report.step_time_ms.is_none());
        let rows =
            shown.map(|total| [total.name.clone(), time(total.time_us * 1e3), total.count.to_string()]);
        Table::new([heading, "ON THE FIRST DEVICE", "COUNT"], rows)
    })
}

pub(super) fn ops(report: &Report) -> Table {
    let rows = report.top_ops.iter().take(MAX_OPS).map(|op| {
        let place = place(op.scope.as_deref(), op.source.as_deref()).unwrap_or_default();
        [op.name.clone(), time(op.self_time_us * 1e3), op.occurrences.to_string(), op.module.clone(), place]
    });
    let has_places = report.top_ops.iter().any(|op| op.scope.is_some() || op.source.is_some());
    Table::new(["OP", "SELF TIME", "COUNT", "<MODULE", if has_places { "<SCOPE" } else { "" }], rows)
}
