//! Measures how much of each step a set of spans covers, without keeping the spans.
//!
//! Spans on different lines overlap, and lines are read one after another. So each step is cut into
//! bins, and a bin counts as covered for the sum of what falls in it, up to its width.

use super::Step;

const BINS: u64 = 256;

/// The steps of one device, in order and not overlapping.
#[derive(Default)]
pub(super) struct Windows {
    pub steps: Vec<Step>,
    /// The first step that ends after the last span began. Spans mostly come in order.
    cursor: usize,
}

impl Windows {
    pub fn new(steps: Vec<Step>) -> Self {
        Self { steps, cursor: 0 }
    }

    /// Calls `visit` with each step that a span touches, and the part it takes from the step's beginning.
    #[inline]
    pub fn split(&mut self, start: i64, end: i64, mut visit: impl FnMut(usize, &Step, u64, u64)) {
        let too_late = self.cursor > 0 && self.steps[self.cursor - 1].end_ns > start;
        if too_late || self.steps.get(self.cursor).is_some_and(|step| step.end_ns <= start) {
            self.cursor = self.steps.partition_point(|step| step.end_ns <= start);
        }
        for (index, step) in self.steps.iter().enumerate().skip(self.cursor) {
            let begin = step.begin_ns();
            if begin >= end {
                break;
            }
            let (from, to) = (start.max(begin), end.min(step.end_ns));
            if from < to {
                visit(index, step, from.abs_diff(begin), to.abs_diff(begin));
            }
        }
    }
}

/// Leaves out of each span what earlier spans of its line already covered.
#[derive(Clone, Copy)]
pub(super) struct Watermark {
    from: i64,
    to: i64,
}

impl Default for Watermark {
    fn default() -> Self {
        Self { from: i64::MAX, to: i64::MIN }
    }
}

impl Watermark {
    /// Where the new part of a span starts, if it has one.
    #[inline]
    pub fn advance(&mut self, start: i64, end: i64) -> Option<i64> {
        if !(self.from..=self.to).contains(&start) {
            *self = Self { from: start, to: start };
        }
        let fresh = self.to;
        self.to = fresh.max(end);
        (fresh < end).then_some(fresh)
    }
}

#[derive(Default)]
pub(super) struct Cover {
    /// Empty until there is a span.
    bins: Vec<[u64; BINS as usize]>,
    watermark: Watermark,
    /// Within steps or not, and summed over lines.
    pub total_ns: u64,
}

impl Cover {
    #[inline]
    pub fn add(&mut self, windows: &mut Windows, start: i64, end: i64) {
        let Some(start) = self.watermark.advance(start, end) else { return };
        self.total_ns = self.total_ns.saturating_add(end.abs_diff(start));
        self.bins.resize(windows.steps.len(), [0; BINS as usize]);
        windows.split(start, end, |index, step, mut from, to| {
            let width = step.period_ns.div_ceil(BINS);
            let mut edge = from - from % width;
            for bin in &mut self.bins[index][(from / width) as usize..] {
                edge = edge.saturating_add(width);
                *bin = bin.saturating_add(to.min(edge) - from).min(width);
                if to <= edge {
                    break;
                }
                from = edge;
            }
        });
    }

    /// About how much of a stretch of a step is covered.
    pub fn within(&self, index: usize, step: &Step, from: u64, to: u64) -> f64 {
        let width = step.period_ns.div_ceil(BINS);
        let bins = self.bins.get(index).into_iter().flatten().zip(0..).skip((from / width) as usize);
        let overlap = |bin: u64| {
            to.min(width.saturating_mul(bin + 1)).saturating_sub(from.max(width.saturating_mul(bin)))
        };
        let overlaps =
            bins.map(|(covered, bin)| (*covered, overlap(bin))).take_while(|(_, overlap)| *overlap > 0);
        overlaps.map(|(covered, overlap)| covered as f64 * overlap as f64 / width as f64).sum()
    }

    pub fn of(&self, step: usize) -> u64 {
        self.bins.get(step).into_iter().flatten().fold(0, |sum, bin| sum.saturating_add(*bin))
    }
}
