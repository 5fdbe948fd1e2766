//! The answer, in one line.

use sliceprof_trace::summary::Resource;

use super::align::Grid;
use super::evidence::Doubt;
use super::{Bound, Finding, FindingKind};
use crate::words::{clip, count, percent, time};

const MAX_LINE: usize = 299;
/// Many a job idles a little, and its user first wants to know that no host is at fault.
const MINOR_IDLING: f64 = 0.25;

pub(super) fn line(
    findings: &[Finding],
    doubt: Option<&Doubt>,
    bound: Option<&Bound>,
    grid: &Grid,
) -> String {
    let why = doubt.map(Doubt::to_string).unwrap_or_default();
    let Some(step) = grid.times.step_ns.map(time) else {
        return clip(
            &findings.first().map_or(format!("Cannot tell: {why}."), |first| first.summary.clone()),
            MAX_LINE,
        );
    };
    let steps = count(grid.numbers.len(), "step");
    let bound_by = bound.map(|bound| format!(" The job is {}.", bound.words())).unwrap_or_default();
    // What there is to say if no finding is against a host.
    let pace = match doubt {
        None => Some(format!(
            "No straggler: {} hosts keep pace over {steps} of {step}.{bound_by}",
            grid.rows.len()
        )),
        Some(Doubt::OneHost) if bound.is_some() => {
            Some(format!("One host, over {steps} of {step}.{bound_by}"))
        }
        Some(_) => None,
    };
    let is_minor = |finding: &Finding| {
        let is_outweighed =
            |bound: &Bound| bound.resource == Resource::Communication && bound.share > finding.share;
        finding.kind == FindingKind::HostBound
            && (finding.share < MINOR_IDLING || bound.is_some_and(is_outweighed))
    };
    let ending_in =
        |first: &str, last: String| clip(first, MAX_LINE.saturating_sub(last.chars().count())) + &last;
    let also = |next: &Finding| format!(" Also: {} ({}).", next.title, percent(next.share));
    let line = match (findings, pace) {
        ([], Some(pace)) => pace,
        ([], None) => format!("Cannot tell whether a host is slow: {why}. Steps take {step}."),
        ([only], Some(pace)) if is_minor(only) => ending_in(&pace, also(only)),
        ([only], _) => only.summary.clone(),
        ([first, others @ ..], _) => {
            let next = others.iter().find(|other| !other.hosts.is_empty()).unwrap_or(&others[0]);
            ending_in(&first.summary, also(next))
        }
    };
    clip(&line, MAX_LINE)
}
