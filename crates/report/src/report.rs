//! Everything that is known of a session, as `report --json` prints it and `compare` reads it.

use std::fmt;

use serde::{Deserialize, Serialize};
use sliceprof_core::{Outcome, TargetResult};
use sliceprof_logdir::TraceFile;
use sliceprof_trace::summary::{CostCategory, Device, StepSource};

use crate::analysis::{Bound, Finding, Straggler, Verdict};
use crate::profile::{ChipUse, CollectiveCost, DeviceTotals, ScopeCost, TopOp};
use crate::words::{bytes, clip, percent, rate};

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
    pub(crate) bound: Option<Bound>,
    #[serde(default)]
    pub(crate) chip: ChipUse,
    #[serde(default)]
    pub(crate) scopes: Vec<ScopeCost>,
    #[serde(default)]
    pub(crate) collectives: Vec<CollectiveCost>,
    pub(crate) top_ops: Vec<TopOp>,
    #[serde(default)]
    pub(crate) first_device: DeviceTotals,
    pub(crate) step_costs: Vec<StepCost>,
    /// Targets of the capture that left no trace.
    pub(crate) absent: Vec<Absent>,
    pub unreadable: Vec<Unreadable>,
    /// How many of `unreadable` are traces of another capture, or duplicates.
    #[serde(default)]
    pub(crate) set_aside: usize,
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
    /// The part of that in ops that only move data.
    pub copy_ms: Option<f64>,
    pub collective_wait_ms: Option<f64>,
    pub other_ms: Option<f64>,
    /// Over the whole trace, so that it is known even without steps.
    pub collective_total_ms: Option<f64>,
    /// Of its fullest device, in the window.
    pub peak_memory_bytes: Option<u64>,
    pub memory_capacity_bytes: Option<u64>,
    pub events: u64,
    pub clock_offset_us: Option<i64>,
    pub clock_uncertainty_us: Option<i64>,
    pub start_delay_us: Option<i64>,
    pub warnings: Vec<String>,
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
    pub scope: Option<String>,
    pub source: Option<String>,
}

impl StepCost {
    /// So many are kept, the largest first.
    pub const MOST: usize = 100;
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Absent {
    pub host: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    pub outcome: Outcome,
    pub message: String,
}

impl Absent {
    pub fn new(host: &str, target: &TargetResult) -> Self {
        let message = target.message.clone().unwrap_or_default();
        Self {
            host: host.into(),
            rank: Some(target.rank),
            slice: target.slice,
            outcome: target.outcome,
            message,
        }
    }
}

impl fmt::Display for Absent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} is {}: {}", self.host, self.outcome, self.message)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Unreadable {
    pub host: String,
    pub error: String,
    #[serde(skip)]
    pub(crate) file: String,
}

impl Unreadable {
    pub(crate) fn new(trace: &TraceFile, error: &dyn fmt::Display) -> Self {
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
        self.hosts.len() + self.absent.len() + self.unreadable.len().saturating_sub(self.set_aside)
    }

    /// `None` unless the first line says what bounds the step.
    pub(crate) fn advice_on_bound(&self) -> Option<&'static str> {
        self.bound.as_ref().filter(|bound| self.finding.contains(&bound.words())).map(Bound::advice)
    }

    /// Whether copies take enough of the compute to show in a figure of three digits.
    pub(crate) fn has_copies(&self) -> bool {
        self.hosts.iter().any(|host| host.copy_ms > host.compute_ms.map(|ms| ms / 200.0))
    }

    /// The fullest device's peak, and that against its capacity.
    pub(crate) fn memory(&self) -> Option<(String, String)> {
        let host = self.hosts.iter().max_by_key(|host| host.peak_memory_bytes)?;
        let peak = host.peak_memory_bytes?;
        let of = |all: u64| format!(" of {} ({})", bytes(all), percent(peak as f64 / all.max(1) as f64));
        Some((bytes(peak), host.memory_capacity_bytes.map(of).unwrap_or_default()))
    }

    /// A device's rate, and that against its peak.
    pub(crate) fn flop_rate(&self) -> Option<(String, String)> {
        let (own, peak) = (self.chip.flops_per_second?, self.chip.peak_flops_per_second?);
        let share = match 100.0 * own / peak {
            ..0.1 => "under 0.1%".into(),
            share => format!("{share:.1}%"),
        };
        let at_least = if self.chip.ops_without_cost_model.is_empty() { "" } else { "at least " };
        Some((format!("{at_least}{}", rate(own, "FLOP")), format!(" of {} ({share})", rate(peak, "FLOP"))))
    }

    /// The folder that XProf opens this session from.
    pub fn logdir(&self) -> Option<&str> {
        let (logdir, _) = self.session.rsplit_once("plugins/profile/")?;
        Some(if logdir.is_empty() { "." } else { logdir.strip_suffix('/')? })
    }

    pub fn session(&self) -> &str {
        &self.session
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
