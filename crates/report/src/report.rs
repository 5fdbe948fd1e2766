//! Everything that is known of a session, as `report --json` prints it and `compare` reads it.

use std::fmt;

use serde::{Deserialize, Serialize};
use sliceprof_core::Outcome;
use sliceprof_logdir::TraceFile;
use sliceprof_trace::summary::{CostCategory, Device, StepSource};

use crate::analysis::{Finding, Straggler, Verdict};
use crate::words::clip;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) format: u32,
    pub(crate) session: String,
    pub(crate) finding: String,
    pub(crate) verdict: Verdict,
    /// Worst first. Missing in a report of the first release, whose steps were markers as they stood.
    #[serde(default)]
    pub(crate) findings: Option<Vec<Finding>>,
    pub(crate) device: Device,
    pub(crate) step_source: Option<StepSource>,
    /// The loop's marker, or without one its main program.
    #[serde(default)]
    pub(crate) step_name: Option<String>,
    #[serde(default)]
    pub(crate) runs_per_step: Option<u32>,
    /// From one step to the next. See `StepTimes::step_ns`.
    pub(crate) step_time_ms: Option<f64>,
    pub(crate) step_time_p10_ms: Option<f64>,
    pub(crate) step_time_p90_ms: Option<f64>,
    /// The steps that every compared host holds whole.
    pub(crate) compared_steps: Vec<i64>,
    /// The time from the end of the step before to the end of each.
    pub(crate) step_periods_ms: Vec<f64>,
    /// The positions, in that list, of the steps in which another loop ran.
    #[serde(default)]
    pub(crate) interrupted_steps: Vec<usize>,
    pub(crate) straggler: Option<Straggler>,
    pub(crate) stragglers: Vec<Straggler>,
    pub(crate) slow_slices: Vec<u32>,
    pub(crate) hosts: Vec<HostReport>,
    pub(crate) top_ops: Vec<TopOp>,
    pub(crate) step_costs: Vec<StepCost>,
    /// Targets of the capture that left no trace.
    pub(crate) absent: Vec<Absent>,
    pub unreadable: Vec<Unreadable>,
    pub(crate) notes: Vec<String>,
}

/// Times are those of a typical step, and its three parts add up to it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostReport {
    pub host: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    /// Hosts with the same number are peers.
    #[serde(default)]
    pub role: Option<usize>,
    pub steps: u64,
    pub step_time_ms: Option<f64>,
    pub compute_ms: Option<f64>,
    pub collective_wait_ms: Option<f64>,
    pub other_ms: Option<f64>,
    /// Over the whole trace, so that it is known even without steps.
    pub collective_total_ms: Option<f64>,
    pub events: u64,
    pub clock_offset_us: Option<i64>,
    pub clock_uncertainty_us: Option<i64>,
    pub start_delay_us: Option<i64>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TopOp {
    pub name: String,
    pub module: String,
    pub self_time_us: f64,
    pub occurrences: u64,
}

/// What a step spends in one op or event on an average host, children included.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StepCost {
    pub name: String,
    #[serde(rename = "place")]
    pub category: CostCategory,
    pub ms_per_step: f64,
    /// The part of it in which the devices were idle.
    #[serde(default)]
    pub idle_ms_per_step: Option<f64>,
}

impl StepCost {
    /// So many are kept, the largest first.
    pub const MOST: usize = 100;
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Absent {
    pub host: String,
    pub outcome: Outcome,
    pub message: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Unreadable {
    pub host: String,
    pub error: String,
    #[serde(skip)]
    pub(crate) file: String,
}

impl Unreadable {
    pub(crate) fn new(trace: &TraceFile, error: &sliceprof_trace::Error) -> Self {
        Self { host: trace.host.clone(), error: error.to_string(), file: trace.file() }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let file = if self.file.is_empty() { &self.host } else { &self.file };
        write!(out, "{}: {}", clip(file, 300), clip(&self.error, 600))
    }
}

impl Report {
    pub(crate) const FORMAT: u32 = 1;

    /// With those that left no trace, or none that can be read.
    pub(crate) fn expected_hosts(&self) -> usize {
        self.hosts.len() + self.absent.len() + self.unreadable.len()
    }

    /// Reads what `report --json` printed.
    pub fn from_json(json: &[u8]) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        match serde_json::from_slice::<Versioned>(json)?.format {
            Self::FORMAT => serde_json::from_slice(json),
            other => Err(serde::de::Error::custom(format!("it has format {other}, not {}", Self::FORMAT))),
        }
    }
}

impl HostReport {
    /// Compute, wait and other.
    pub fn parts_ms(&self) -> Option<[f64; 3]> {
        Some([self.compute_ms?, self.collective_wait_ms?, self.other_ms?])
    }

    /// The time per step outside collectives.
    pub fn busy_ms(&self) -> Option<f64> {
        Some(self.compute_ms? + self.other_ms?)
    }
}
