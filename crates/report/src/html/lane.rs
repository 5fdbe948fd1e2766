//! Reduces the events of one thread or device in one step to a bounded number of bars.
//!
//! A long event keeps a bar of its own, with its true duration. Short ones that follow each other
//! share a bar, which says how many they are. Bars that overlap go on separate rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sliceprof_trace::names::{is_control_flow, is_copy};
use sliceprof_trace::summary::spans::{Span, SpanKind};
use sliceprof_trace::summary::{Op, Step};

const MAX_ROWS: usize = 3;
/// For each part of the step that a long event fills at least.
const MAX_LONG_EVENTS: usize = 16;

/// In the order of the script's `CLASSES`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Compute,
    Wait,
    Host,
    /// An op that only holds others, such as a loop.
    Holder,
    /// A program is running on the CPU. It is drawn behind the ops.
    Run,
    Copy,
}

#[derive(Clone, Copy)]
pub(super) struct Bar {
    pub class: Class,
    pub row: usize,
    /// The event, or the longest of them.
    pub activity: usize,
    pub start_ns: i64,
    pub end_ns: i64,
    pub events: u64,
    longest_ns: u64,
}

impl Bar {
    pub fn duration_ns(&self) -> u64 {
        self.end_ns.abs_diff(self.start_ns)
    }

    fn absorb(&mut self, other: &Self) {
        if other.longest_ns > self.longest_ns {
            (self.activity, self.longest_ns) = (other.activity, other.longest_ns);
        }
        self.start_ns = self.start_ns.min(other.start_ns);
        self.end_ns = self.end_ns.max(other.end_ns);
        self.events += other.events;
    }

    /// Neighbours often overlap by a rounding error, or by less than a pixel.
    fn collides(&self, other: &Self, slack_ns: u64) -> bool {
        let shared_ns = self.end_ns.min(other.end_ns).saturating_sub(self.start_ns.max(other.start_ns));
        let slack_ns = slack_ns.min(self.duration_ns().min(other.duration_ns()) / 2);
        u64::try_from(shared_ns).is_ok_and(|shared_ns| shared_ns > slack_ns)
    }

    fn holds(&self, other: &Self) -> bool {
        self.start_ns <= other.start_ns && other.end_ns <= self.end_ns
    }
}

pub(super) struct Lane {
    step: Step,
    /// An event is short if it is under one such part of the step.
    parts: usize,
    long: Vec<Bar>,
    /// By class, and by the part of the step in which they begin.
    short: BTreeMap<(Class, u64), Bar>,
    /// The time in collectives, and in other ops. Events that nest count twice.
    pub wait_ns: u64,
    pub busy_ns: u64,
}

impl Lane {
    pub fn new(step: Step, parts: usize) -> Self {
        Self { step, parts, long: Vec::new(), short: BTreeMap::new(), wait_ns: 0, busy_ns: 0 }
    }

    fn part_ns(&self) -> u64 {
        (self.step.period_ns / self.parts as u64).max(1)
    }

    /// `span` overlaps the step.
    pub fn add(&mut self, Span { activity, kind, start_ns, end_ns }: Span) {
        let class = match kind {
            SpanKind::Compute => Class::Compute,
            SpanKind::Collective | SpanKind::Barrier => Class::Wait,
            SpanKind::Host | SpanKind::Callback | SpanKind::Sample => Class::Host,
            SpanKind::Program => Class::Run,
        };
        let from_ns = start_ns.max(self.step.begin_ns());
        let inside_ns = end_ns.min(self.step.end_ns).abs_diff(from_ns);
        let total = if class == Class::Wait { &mut self.wait_ns } else { &mut self.busy_ns };
        *total = total.saturating_add(inside_ns);

        let longest_ns = end_ns.abs_diff(start_ns);
        let bar = Bar { class, row: 0, activity, start_ns, end_ns, events: 1, longest_ns };
        if inside_ns >= self.part_ns() {
            self.long.push(bar);
            if self.long.len() > MAX_LONG_EVENTS * self.parts {
                self.long.sort_by_key(|bar| Reverse(bar.longest_ns));
                self.long.truncate(MAX_LONG_EVENTS * self.parts / 2);
            }
        } else if longest_ns < self.part_ns() && class != Class::Run {
            let part = from_ns.abs_diff(self.step.begin_ns()) / self.part_ns();
            self.short.entry((class, part)).and_modify(|known| known.absorb(&bar)).or_insert(bar);
        }
    }

    /// At most `limit` bars, the longest.
    pub fn into_bars(self, activities: &[Op], limit: usize) -> Vec<Bar> {
        let (part_ns, step) = (self.part_ns(), self.step);
        let name = |bar: &Bar| activities[bar.activity].name.as_str();
        let order = |bar: &Bar| (bar.start_ns, Reverse(bar.end_ns));

        // Python's tracer records every frame of the stack, and JAX records a dispatch twice.
        let mut bars = self.long;
        bars.sort_by_key(order);
        bars.dedup_by(|inner, outer| {
            let inside = |bar: &Bar| bar.end_ns.min(step.end_ns).abs_diff(bar.start_ns.max(step.begin_ns()));
            let is_frame = name(outer).starts_with('$') && inside(inner) >= inside(outer) / 20 * 19;
            if outer.holds(inner) && is_frame {
                *outer = *inner;
                return true;
            }
            let is_repeat =
                outer.class == Class::Run || outer.class == Class::Host && name(outer) == name(inner);
            outer.holds(inner) && outer.class == inner.class && is_repeat
        });
        for bar in bars.iter_mut().filter(|bar| bar.class == Class::Compute) {
            if is_control_flow(name(bar)) {
                bar.class = Class::Holder;
            } else if is_copy(name(bar)) {
                bar.class = Class::Copy;
            }
        }

        let mut short: Vec<_> = self.short.into_values().collect();
        short.dedup_by(|next, run| {
            let follows =
                next.class == run.class && next.start_ns < run.end_ns.saturating_add_unsigned(part_ns);
            if follows {
                run.absorb(next);
            }
            follows
        });
        bars.extend(short.into_iter().filter(|run| run.class != Class::Host || run.duration_ns() >= part_ns));

        // Long events are placed first, so that it is short ones that find no room.
        let mut placed: Vec<Bar> = Vec::new();
        bars.sort_by_key(|bar| Reverse((bar.longest_ns >= part_ns, bar.duration_ns())));
        for mut bar in bars {
            let is_free = |row: &usize| {
                let mut rivals = placed.iter().filter(|other| other.row == *row && other.class != Class::Run);
                bar.class == Class::Run || !rivals.any(|other| bar.collides(other, part_ns / 4))
            };
            // A sliver is not worth a row of its own.
            let in_use = placed.iter().map(|other| other.row + 1).max().unwrap_or(1);
            let rows = if bar.duration_ns() < part_ns.saturating_mul(3) { in_use } else { MAX_ROWS };
            if let Some(row) = (0..rows).find(is_free).filter(|_| placed.len() < limit) {
                bar.row = row;
                placed.push(bar);
            }
        }
        placed.sort_by_key(|bar| (bar.class != Class::Run, bar.start_ns));
        placed.shrink_to_fit();
        placed
    }
}
