//! What one trace comes down to: a few kilobytes that travel in its place.
//!
//! A trace is read twice. The `survey` finds program runs, launches and markers, from which `steps` makes
//! the steps. The `scan` then tells what kind of time each event is, and `track` adds it up by step.

mod build;
mod cover;
mod facts;
mod hlo;
pub(crate) mod names;
mod sample;
pub(crate) mod scan;
mod steps;
mod survey;
#[cfg(test)]
mod tests;
mod totals;
mod track;

use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use build::{first_line, open, start_time};
pub use build::{summarize, summarize_loop};
pub(crate) use facts::*;
pub(crate) use names::shorten;
use prost::Message;
pub(crate) use sample::{is_long, runs_of};
pub(crate) use totals::{MAX_DEVICE_COSTS, MAX_TRANSFERS};

use crate::statistics::{mean, median};

/// The first byte of an encoded summary. Adding a field does not change it.
const FORMAT: u8 = 1;
const MAX_ENCODING: usize = 32 << 10;
const MAX_RUNS: usize = 256;

/// The steps of one host, where their time went, and its costliest ops.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    pub(crate) facts: Facts,
    whole_steps: Vec<RangeInclusive<i64>>,
}

impl Summary {
    pub(crate) fn new(mut facts: Facts) -> Self {
        if facts.pace.is_none() {
            facts.upgrade();
        }
        let runs = facts.runs.chunks_exact(2).take(MAX_RUNS);
        Self { whole_steps: runs.map(|run| run[0]..=run[1]).collect(), facts }
    }

    /// Sorted runs of the numbers of the steps that the trace holds whole. Without markers they count from 0.
    pub fn whole_steps(&self) -> &[RangeInclusive<i64>] {
        &self.whole_steps
    }

    /// The step time to size a window by, if the trace shows enough of the job's main loop.
    pub fn step_period(&self) -> Option<Duration> {
        (self.facts.period_ns > 0).then(|| Duration::from_nanos(self.facts.period_ns))
    }

    /// At most 32 KiB.
    pub fn to_bytes(&self) -> Vec<u8> {
        [vec![FORMAT], self.facts.encode_to_vec()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [FORMAT, facts @ ..] if bytes.len() <= MAX_ENCODING => Facts::decode(facts).ok().map(Self::new),
            _ => None,
        }
    }
}

impl Facts {
    pub fn pace(&self) -> &Pace {
        static NONE: LazyLock<Pace> = LazyLock::new(Pace::default);
        self.pace.as_ref().unwrap_or(&NONE)
    }

    pub fn role(&self) -> &RoleHints {
        static NONE: LazyLock<RoleHints> = LazyLock::new(RoleHints::default);
        self.role.as_ref().unwrap_or(&NONE)
    }

    /// The name of the loop's marker, or else of its main program.
    pub fn loop_name(&self) -> Option<&str> {
        let names = self.marker.iter().map(|marker| &marker.name).chain([&self.pace().program]);
        names.map(String::as_str).find(|name| !name.is_empty())
    }

    /// An agent of the first release takes markers for steps. That is true only where they fill the time,
    /// evenly, and so hold the wait for the device.
    fn upgrade(&mut self) {
        if self.collective_ns.is_some() {
            let until = self.ops_until_ns;
            self.steps.retain(|step| step.begin_ns() < until);
        }
        let length = median(self.steps.iter().map(|step| step.length_ns as f64));
        let period = mean(self.steps.iter().map(|step| step.period_ns as f64));
        if self.source() != StepSource::ProgramRuns && length.zip(period).is_some_and(|(l, p)| l < p / 2.0) {
            (self.steps, self.runs, self.step_count, self.period_ns) = (Vec::new(), Vec::new(), 0, 0);
            self.warnings.push("an older agent timed only the dispatch; run `sliceprof report`".into());
        }
        self.costs.iter_mut().for_each(|cost| cost.idle_ns_per_step = cost.ns_per_step);
        let from_ns = self.steps.first().map_or(0, Step::begin_ns);
        let until_ns = self.steps.last().map_or(0, |step| step.end_ns);
        self.pace = Some(Pace {
            has_numbers: self.numbered,
            from_ns,
            until_ns,
            active_from_ns: from_ns,
            active_until_ns: until_ns.max(self.ops_until_ns),
            ..Pace::default()
        });
    }
}
