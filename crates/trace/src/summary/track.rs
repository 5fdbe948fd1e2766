//! Adds the spans of one device, or of the host's threads, up by step and by name.

use std::collections::HashMap;

use super::cover::{Cover, Watermark, Windows};
use super::span_types::{Span, SpanKind};
use super::{CostCategory, Marker, Step};
use sliceprof_core::statistics::quantile;

/// So many calls of a collective tell how short it can be.
const MAX_DURATIONS: usize = 128;
/// So many calls of a GPU's collectives tell how much of each its kernels hide.
const MAX_OVERLAPS: usize = 1 << 16;
/// Shorter host events are too many to look up, and too small to be a cause.
const MIN_CAUSE_NS: u64 = 10_000;

#[derive(Default)]
pub(super) struct Track<'a> {
    windows: Windows,
    collectives: Cover,
    /// Every op, of whichever sort. An op may hold collectives in its body.
    ops: Cover,
    /// On a GPU, the kernels that compute, which run beside collectives. Elsewhere, the waits for the host.
    apart: Cover,
    barriers: Cover,
    overlaps: bool,
    /// The first collectives of a GPU: the activity, the step, and the part of that which it takes.
    overlapped: Vec<(usize, usize, u64, u64)>,
    /// Whether `ops` holds whole runs, and so their ops already.
    has_runs: bool,
    marker: Option<&'a Marker>,
    running: Option<&'a Running>,
    /// By activity.
    pub costs: Vec<ActivityTime>,
    /// For each step, whether it has a collective, and whether it has another op.
    pub recorded: Vec<[bool; 2]>,
    pub has_collectives: bool,
    pub ops_until_ns: Option<i64>,
}

/// The time of one activity in the steps that hold no other loop.
#[derive(Clone, Default)]
pub(super) struct ActivityTime {
    watermark: Watermark,
    /// By [`CostCategory`]: all of it, and the part with the devices idle.
    pub ns: [[u64; 2]; 4],
    pub longest_idle_ns: u64,
    /// Of an op.
    pub calls: u64,
    /// Of a collective.
    durations_ns: Vec<u64>,
}

impl ActivityTime {
    /// What a call of a collective takes if no member of the group is late. On a busy host most calls also wait
    /// for a CPU, but a slow link slows even the quickest.
    pub fn quick_ns(&self) -> Option<f64> {
        quantile(self.durations_ns.iter().map(|ns| *ns as f64), 0.1)
    }
}

impl<'a> Track<'a> {
    /// `overlaps` is whether collectives run beside the ops that compute.
    pub fn new(steps: &[Step], overlaps: bool) -> Self {
        let (windows, recorded) = (Windows::new(steps.to_vec()), vec![[false; 2]; steps.len()]);
        Self { windows, recorded, overlaps, ..Self::default() }
    }

    /// For the host's threads, whose events cost time only while no program is `running`.
    pub fn of_host(
        steps: &[Step],
        marker: Option<&'a Marker>,
        running: Option<&'a Running>,
        overlaps: bool,
    ) -> Self {
        Self { marker, running, ..Self::new(steps, overlaps) }
    }

    /// Counts the gaps between a run's ops as the device's time. They are not the host's doing.
    pub fn add_runs(&mut self, running: &Running) {
        self.has_runs = !running.stretches.is_empty();
        for &(start_ns, end_ns, _) in &running.stretches {
            self.ops.add(&mut self.windows, start_ns, end_ns);
        }
    }

    #[inline]
    pub fn add(&mut self, line_id: i64, Span { activity, kind, start_ns, end_ns }: Span) {
        let cover = match kind {
            SpanKind::Collective => Some(&mut self.collectives),
            SpanKind::Barrier => Some(&mut self.barriers),
            SpanKind::Callback => Some(&mut self.apart),
            SpanKind::Compute | SpanKind::Program if self.overlaps => Some(&mut self.apart),
            _ => None,
        };
        if let Some(cover) = cover {
            cover.add(&mut self.windows, start_ns, end_ns);
        }
        self.has_collectives |= matches!(kind, SpanKind::Collective | SpanKind::Barrier);
        if !matches!(kind, SpanKind::Host | SpanKind::Barrier) {
            self.ops_until_ns = self.ops_until_ns.max(Some(end_ns));
            if !self.has_runs {
                self.ops.add(&mut self.windows, start_ns, end_ns);
            }
        }
        let category = match kind {
            SpanKind::Program | SpanKind::Sample => return,
            SpanKind::Compute | SpanKind::Callback => CostCategory::Device,
            SpanKind::Collective | SpanKind::Barrier => CostCategory::Collective,
            SpanKind::Host if self.marker.is_some_and(|marker| marker.line_id == line_id) => {
                CostCategory::StepThread
            }
            SpanKind::Host => CostCategory::OtherThread,
        };
        if self.costs.len() <= activity {
            self.costs.resize(activity + 1, ActivityTime::default());
        }
        let time = &mut self.costs[activity];
        let Some(fresh_ns) = time.watermark.advance(start_ns, end_ns) else { return };
        self.windows.split(fresh_ns, end_ns, |index, step, from, to| {
            if matches!(kind, SpanKind::Collective | SpanKind::Compute) {
                self.recorded[index][usize::from(kind == SpanKind::Compute)] = true;
            }
            if step.holds_another_loop() {
                return;
            }
            let idle_ns = match (kind, self.running) {
                (SpanKind::Callback, _) | (SpanKind::Host, None) => to - from,
                (SpanKind::Host, Some(running)) if to - from >= MIN_CAUSE_NS => {
                    let [from, to] = [from, to].map(|ns| step.begin_ns().saturating_add_unsigned(ns));
                    running.idle_ns(from, to)
                }
                _ => 0,
            };
            let [all, idle] = &mut time.ns[category as usize];
            (*all, *idle) = (all.saturating_add(to - from), idle.saturating_add(idle_ns));
            time.longest_idle_ns = time.longest_idle_ns.max(idle_ns);
            let ends = matches!(kind, SpanKind::Collective | SpanKind::Compute) && end_ns <= step.end_ns;
            time.calls += u64::from(ends);
            if kind == SpanKind::Collective {
                if ends && time.durations_ns.len() < MAX_DURATIONS {
                    time.durations_ns.push(end_ns.abs_diff(start_ns));
                }
                if self.overlaps && self.overlapped.len() < MAX_OVERLAPS {
                    self.overlapped.push((activity, index, from, to));
                }
            }
        });
    }

    /// The steps, with compute and wait that fit in their periods.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        self.windows.steps.iter().enumerate().map(|(index, step)| {
            let ops = self.ops.of(index).max(self.collectives.of(index)).min(step.period_ns);
            let (collectives, apart) = (self.collectives.of(index).min(ops), self.apart.of(index).min(ops));
            let (wait_ns, compute_ns) = if self.overlaps {
                // Only the part of a collective that no computing hides is a wait.
                (collectives.min(ops - apart), apart)
            } else {
                (collectives, (ops - collectives).saturating_sub(apart))
            };
            Step { wait_ns, compute_ns, ..*step }
        })
    }

    /// By activity: the part of a GPU's collective in which no kernel computes.
    pub fn exposures(&self) -> HashMap<usize, f64> {
        let mut sums = HashMap::<usize, (f64, f64)>::new();
        for &(activity, index, from, to) in &self.overlapped {
            let (hidden, all) = sums.entry(activity).or_default();
            *hidden += self.apart.within(index, &self.windows.steps[index], from, to);
            *all += (to - from) as f64;
        }
        sums.into_iter().map(|(activity, (hidden, all))| (activity, (1.0 - hidden / all).max(0.0))).collect()
    }

    pub fn barrier_ns(&self, step: usize) -> u64 {
        self.barriers.of(step)
    }

    /// Over the whole trace.
    pub fn collective_ns(&self) -> u64 {
        self.collectives.total_ns.max(self.barriers.total_ns)
    }
}

/// When a device was at work.
#[derive(Clone)]
pub(super) struct Running {
    /// Start, end, and the running time before the start.
    stretches: Vec<(i64, i64, u64)>,
}

impl Running {
    pub fn of(runs: impl Iterator<Item = (i64, i64)>) -> Self {
        let mut stretches: Vec<_> = runs.map(|(start, end)| (start, end.max(start), 0_u64)).collect();
        stretches.sort_unstable();
        stretches.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            } else {
                next.2 = kept.2.saturating_add(kept.1.abs_diff(kept.0));
            }
            overlaps
        });
        Self { stretches }
    }

    pub fn idle_ns(&self, from_ns: i64, to_ns: i64) -> u64 {
        let until = |at_ns: i64| {
            let begun = &self.stretches[..self.stretches.partition_point(|stretch| stretch.0 < at_ns)];
            begun
                .last()
                .map_or(0, |(start, end, before)| before.saturating_add(at_ns.min(*end).abs_diff(*start)))
        };
        to_ns.abs_diff(from_ns).saturating_sub(until(to_ns).saturating_sub(until(from_ns)))
    }
}
