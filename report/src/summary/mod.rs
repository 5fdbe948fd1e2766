//! What one trace comes down to: a few kilobytes that travel in its place.

mod build;
mod cover;
#[allow(dead_code)]
mod hlo;
mod names;
pub(crate) mod scan;
mod steps;
#[cfg(test)]
mod tests;
mod track;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use build::summarize;
pub(crate) use build::{first_line, open, start_time};
pub(crate) use names::{shorten, step_name};
use prost::Message;
use serde::{Deserialize, Serialize};

/// The first byte of an encoded summary. Adding a field does not change it.
const FORMAT: u8 = 1;
const LARGEST_ENCODING: usize = 32 << 10;
const MOST_RUNS: usize = 256;

/// The steps of one host, where their time went, and its costliest ops.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    pub(crate) facts: Facts,
    whole_steps: Vec<RangeInclusive<i64>>,
}

impl Summary {
    pub(crate) fn new(facts: Facts) -> Self {
        let runs = facts.runs.chunks_exact(2).take(MOST_RUNS);
        Self { whole_steps: runs.map(|run| run[0]..=run[1]).collect(), facts }
    }

    /// Sorted runs of the job's own step numbers that the trace holds whole.
    pub fn whole_steps(&self) -> &[RangeInclusive<i64>] {
        &self.whole_steps
    }

    /// The typical time from the start of one of those steps to the start of the next.
    pub fn step_period(&self) -> Option<Duration> {
        (self.facts.period_ns > 0).then(|| Duration::from_nanos(self.facts.period_ns))
    }

    /// At most 32 KiB.
    pub fn to_bytes(&self) -> Vec<u8> {
        [vec![FORMAT], self.facts.encode_to_vec()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [FORMAT, facts @ ..] if bytes.len() <= LARGEST_ENCODING => {
                Facts::decode(facts).ok().map(Self::new)
            }
            _ => None,
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Facts {
    #[prost(enumeration = "Device", tag = "1")]
    pub device: i32,
    #[prost(enumeration = "StepSource", optional, tag = "2")]
    pub source: Option<i32>,
    /// Whether step numbers are the job's own, and so mean the same on every host.
    #[prost(bool, tag = "3")]
    pub numbered: bool,
    /// In order of time. A sample, when there are fewer than `step_count`.
    #[prost(message, repeated, tag = "4")]
    pub steps: Vec<Step>,
    #[prost(uint64, tag = "5")]
    pub step_count: u64,
    /// The first and last number of each run of whole steps.
    #[prost(sint64, repeated, tag = "6")]
    pub runs: Vec<i64>,
    #[prost(uint64, tag = "7")]
    pub period_ns: u64,
    /// Largest first.
    #[prost(message, repeated, tag = "8")]
    pub ops: Vec<Op>,
    /// Largest first.
    #[prost(message, repeated, tag = "9")]
    pub costs: Vec<Cost>,
    #[prost(uint64, tag = "10")]
    pub events: u64,
    /// Time in collectives over the whole trace; unset when it shows none.
    #[prost(uint64, optional, tag = "11")]
    pub collective_ns: Option<u64>,
    /// When the last op ended. Device buffers fill up, and later steps then only look idle.
    #[prost(sint64, tag = "12")]
    pub ops_until_ns: i64,
    /// Unix time on the host's own clock.
    #[prost(sint64, optional, tag = "13")]
    pub start_time_ns: Option<i64>,
    #[prost(string, optional, tag = "14")]
    pub hostname: Option<String>,
    #[prost(string, repeated, tag = "15")]
    pub warnings: Vec<String>,
    #[prost(message, optional, tag = "16")]
    pub marker: Option<Marker>,
    /// The earliest timestamp of a line.
    #[prost(sint64, tag = "17")]
    pub first_line_ns: i64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Step {
    #[prost(sint64, tag = "1")]
    pub number: i64,
    #[prost(sint64, tag = "2")]
    pub end_ns: i64,
    /// The length of the step's marker.
    #[prost(uint64, tag = "3")]
    pub length_ns: u64,
    /// From the end of the step before to the end of this one. Wait and compute lie within it.
    #[prost(uint64, tag = "4")]
    pub period_ns: u64,
    #[prost(uint64, tag = "5")]
    pub wait_ns: u64,
    #[prost(uint64, tag = "6")]
    pub compute_ns: u64,
}

impl Step {
    pub fn begin_ns(&self) -> i64 {
        self.end_ns.saturating_sub_unsigned(self.period_ns)
    }

    /// The time that the host needed for itself, which is what its peers wait for.
    pub fn busy_ns(&self) -> u64 {
        self.period_ns.saturating_sub(self.wait_ns)
    }
}

/// The annotation that marks steps on the host, and the thread that it is on.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Marker {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(sint64, tag = "2")]
    pub line_id: i64,
}

/// An HLO op over the whole trace and all devices, as XProf counts it.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Op {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub module: String,
    #[prost(uint64, tag = "3")]
    pub program: u64,
    #[prost(uint64, tag = "4")]
    pub self_ps: u64,
    #[prost(uint64, tag = "5")]
    pub occurrences: u64,
}

/// The time that a step spends in events of one name, their children included.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Cost {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(enumeration = "Place", tag = "2")]
    pub place: i32,
    #[prost(uint64, tag = "3")]
    pub ns_per_step: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Device {
    Cpu = 0,
    Gpu = 1,
    Tpu = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StepSource {
    /// `StepTraceAnnotation` and its like.
    HostMarkers = 0,
    /// A device's `Steps` line.
    DeviceSteps = 1,
    /// The runs of the program that takes most of a device's time.
    ProgramRuns = 2,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    /// An op or a kernel that is not a collective.
    Device = 0,
    Collective = 1,
    /// The thread that marks the steps.
    StepThread = 2,
    OtherThread = 3,
}
