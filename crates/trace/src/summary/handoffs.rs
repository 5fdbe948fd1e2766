//! How long a CPU's ops really take.
//!
//! An op may hand its work to a pool and return, and an event `end: NAME` on any thread then marks its end. Lines
//! are read one after another, so the two cannot be paired without keeping them. But over whole steps, the sum
//! of the ends less the sum of the starts is the sum of the durations.

use std::collections::HashMap;
use std::ops::Range;

use crate::events::Event;
use crate::names;

/// The events of one name that start within whole steps.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    count: u64,
    starts_ns: i128,
    durations_ns: i128,
}

impl Tally {
    #[inline]
    pub fn with(self, event: &Event, steps: &Range<i64>) -> Self {
        if !steps.contains(&event.start_ns) {
            return self;
        }
        Self {
            count: self.count + 1,
            starts_ns: self.starts_ns + i128::from(event.start_ns),
            durations_ns: self.durations_ns + i128::from(event.end_ns) - i128::from(event.start_ns),
        }
    }
}

/// By the name of an op: how many times as long as its events it takes.
pub(super) fn stretches<'a>(tallies: impl Iterator<Item = (&'a str, Tally)>) -> HashMap<String, f64> {
    let tallied: Vec<_> = tallies.filter(|(_, tally)| tally.count > 0).collect();
    let ends: HashMap<_, _> =
        tallied.iter().filter_map(|&(name, tally)| Some((names::ended_op(name)?, tally))).collect();
    let stretch = |&(name, op): &(&str, Tally)| {
        let ends = ends.get(name).filter(|ends| ends.count == op.count)?;
        let stretch = (ends.starts_ns - op.starts_ns) as f64 / op.durations_ns.max(1) as f64;
        (stretch > 1.0).then(|| (name.to_owned(), stretch))
    };
    tallied.iter().filter_map(stretch).collect()
}
