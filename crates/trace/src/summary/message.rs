//! The fields of a summary. Summaries cross the link and are never stored, so the link's version covers them.

use prost::{Enumeration, Message};
use serde::{Deserialize, Serialize};

use super::Resource;

/// The steps of one host, and where their time went.
#[derive(Clone, PartialEq, Message)]
pub struct Summary {
    #[prost(enumeration = "Device", tag = "1")]
    pub device: i32,
    #[prost(enumeration = "StepSource", optional, tag = "2")]
    pub source: Option<i32>,
    /// Whether step numbers rise and are known to be the job's own, so that hosts can be matched by them.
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
    /// The step time to size a window by. Zero where the trace shows too little of the job's loop.
    #[prost(uint64, tag = "7")]
    pub period_ns: u64,
    /// The busiest device's ops in a mean step, by what they wait for.
    #[prost(message, repeated, tag = "8")]
    pub parts: Vec<Part>,
    /// Largest first.
    #[prost(message, repeated, tag = "9")]
    pub costs: Vec<Cost>,
    #[prost(uint64, tag = "10")]
    pub events: u64,
    /// Time in collectives over the whole trace; unset when it shows none.
    #[prost(uint64, optional, tag = "11")]
    pub collective_ns: Option<u64>,
    /// When the last op ended.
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
    /// Unset in a summary whose steps are markers as they stand, whatever the devices did.
    #[prost(message, optional, tag = "18")]
    pub loop_stats: Option<LoopStats>,
    /// The main program's collectives that take longest even when nobody is late.
    #[prost(message, repeated, tag = "19")]
    pub transfers: Vec<Transfer>,
    #[prost(message, required, tag = "20")]
    pub role: RoleHints,
    /// What the hook of `sliceprof run` saw Python do: see [`super::Sampled`]. Those that cost most come first.
    #[prost(message, repeated, tag = "21")]
    pub samples: Vec<Cost>,
    #[prost(message, optional, tag = "22")]
    pub cpu_delays: Option<super::CpuDelays>,
    /// Of the device that got fullest in the window.
    #[prost(message, optional, tag = "23")]
    pub memory: Option<DeviceMemory>,
    /// Whether PyTorch's profiler wrote the trace.
    #[prost(bool, tag = "24")]
    pub is_torch: bool,
    /// As the trace itself states it.
    #[prost(uint32, optional, tag = "25")]
    pub rank: Option<u32>,
    /// The first collectives, in order, of a trace with too few steps to compare hosts by.
    #[prost(message, repeated, tag = "26")]
    pub calls: Vec<Call>,
    /// Where the recording began in the trace's own times, which are Unix times or count from the window's start.
    #[prost(sint64, tag = "27")]
    pub zero_ns: i64,
}

/// One call of a collective, on one rank.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Call {
    /// A hash of its process group. Where the trace names none, of the stream that it ran on.
    #[prost(fixed32, tag = "1")]
    pub channel: u32,
    #[prost(bool, tag = "2")]
    pub has_group: bool,
    /// Its number in the group.
    #[prost(sint64, optional, tag = "3")]
    pub number: Option<i64>,
    /// A hash of its kind. Zero where members need not end together, as in a send or a broadcast.
    #[prost(uint32, tag = "4")]
    pub kind: u32,
    #[prost(sint64, tag = "5")]
    pub start_ns: i64,
    #[prost(uint64, tag = "6")]
    pub duration_ns: u64,
    /// The part of it that no computing hides.
    #[prost(uint64, tag = "7")]
    pub exposed_ns: u64,
    /// For how long the device was idle since the call before.
    #[prost(uint64, tag = "8")]
    pub idle_before_ns: u64,
}

impl Call {
    pub fn end_ns(&self) -> i64 {
        self.start_ns.saturating_add_unsigned(self.duration_ns)
    }
}

/// How the job's loop ran, beyond its steps.
#[derive(Clone, PartialEq, Message)]
pub struct LoopStats {
    /// The main program, where steps are its runs.
    #[prost(string, tag = "1")]
    pub program: String,
    #[prost(uint32, tag = "2")]
    pub runs_per_step: u32,
    /// The markers and programs of other loops.
    #[prost(string, repeated, tag = "3")]
    pub other_loops: Vec<String>,
    /// Whether [`Step::run_id`] is set, and so the same on every host.
    #[prost(bool, tag = "4")]
    pub has_run_ids: bool,
    /// Whether step numbers come from markers. Unless [`Summary::numbered`], they may be a little high.
    #[prost(bool, tag = "5")]
    pub has_numbers: bool,
    /// Whether steps are markers that ran ahead, each given the mean period of its cycle.
    #[prost(bool, tag = "6")]
    pub averaged: bool,
    /// The least time that the host's own loop needs for a step, however fast the devices are.
    #[prost(uint64, tag = "7")]
    pub host_need_ns: u64,
    /// Whether the loop launches at a pace of its own, such as its input's, and not when results arrive.
    #[prost(bool, tag = "8")]
    pub self_paced: bool,
    /// From the beginning of the first whole step to the end of the last, and what other loops add.
    #[prost(sint64, tag = "9")]
    pub from_ns: i64,
    #[prost(sint64, tag = "10")]
    pub until_ns: i64,
    /// The first and the last sign of any loop: a marker, a launch or an op.
    #[prost(sint64, tag = "11")]
    pub active_from_ns: i64,
    #[prost(sint64, tag = "12")]
    pub active_until_ns: i64,
    /// How long the profiler ran, with the time that it took to stop. Zero if the trace does not say.
    #[prost(uint64, tag = "13")]
    pub recorded_ns: u64,
    /// Runs that were launched or begun, and did not end in the trace.
    #[prost(uint32, tag = "14")]
    pub unfinished_runs: u32,
    /// The ops that the first of those got through.
    #[prost(uint32, tag = "15")]
    pub unfinished_ops: u32,
    /// How many of all steps are long, of which a sample keeps more than their share.
    #[prost(uint64, tag = "16")]
    pub long_steps: u64,
    /// Whether device events begin late or stop early, so that steps of the host's loop are left out.
    #[prost(bool, tag = "17")]
    pub partly_traced: bool,
    /// How long before a launch its batch is handed to the devices.
    #[prost(uint64, optional, tag = "18")]
    pub batch_lead_ns: Option<u64>,
    /// The steps whose markers began long after the step before had ended, longest first.
    #[prost(message, repeated, tag = "19")]
    pub late_starts: Vec<LateStart>,
    /// Whether the trace holds more runs or markers than were read.
    #[prost(bool, tag = "20")]
    pub is_truncated: bool,
    /// Whether [`Summary::calls`] holds all of the trace's.
    #[prost(bool, tag = "21")]
    pub has_all_calls: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct LateStart {
    /// When the step began.
    #[prost(sint64, tag = "1")]
    pub begin_ns: i64,
    #[prost(uint64, tag = "2")]
    pub delay_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Step {
    #[prost(sint64, tag = "1")]
    pub number: i64,
    #[prost(sint64, tag = "2")]
    pub end_ns: i64,
    /// From the end of the step before to the end of this one. Wait and compute lie within it.
    #[prost(uint64, tag = "4")]
    pub period_ns: u64,
    #[prost(uint64, tag = "5")]
    pub wait_ns: u64,
    #[prost(uint64, tag = "6")]
    pub compute_ns: u64,
    #[prost(sint64, tag = "7")]
    pub run_id: i64,
    /// The part of the period that another loop took, such as an evaluation.
    #[prost(uint64, tag = "8")]
    pub other_loop_ns: u64,
}

impl Step {
    pub fn between(number: i64, begin_ns: i64, end_ns: i64) -> Self {
        let period_ns = end_ns.abs_diff(begin_ns.min(end_ns));
        Self { number, end_ns, period_ns, ..Self::default() }
    }

    pub fn begin_ns(&self) -> i64 {
        self.end_ns.saturating_sub_unsigned(self.period_ns)
    }

    /// The time that the host needed for itself, which is what its peers wait for.
    pub fn busy_ns(&self) -> u64 {
        self.period_ns.saturating_sub(self.wait_ns)
    }

    /// The time in which the devices wait for their own host.
    pub fn rest_ns(&self) -> u64 {
        self.busy_ns().saturating_sub(self.compute_ns)
    }

    pub fn holds_another_loop(&self) -> bool {
        self.other_loop_ns > self.period_ns / 5
    }
}

/// The thread that drives the loop, and the annotation that marks its steps, if any.
#[derive(Clone, PartialEq, Message)]
pub struct Marker {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(sint64, tag = "2")]
    pub line_id: i64,
}

/// The ops of a step that wait for one resource.
#[derive(Clone, PartialEq, Message)]
pub struct Part {
    #[prost(enumeration = "Resource", tag = "1")]
    pub resource: i32,
    #[prost(uint64, tag = "2")]
    pub ns_per_step: u64,
    /// The layer, the op or the collective that takes most of it.
    #[prost(string, tag = "3")]
    pub most_in: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct DeviceMemory {
    #[prost(uint64, tag = "1")]
    pub peak_bytes: u64,
    /// What its allocator may use.
    #[prost(uint64, optional, tag = "2")]
    pub capacity_bytes: Option<u64>,
}

/// The time that a step spends in events of one name, their children included.
#[derive(Clone, PartialEq, Message)]
pub struct Cost {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(enumeration = "CostCategory", tag = "2")]
    pub category: i32,
    #[prost(uint64, tag = "3")]
    pub ns_per_step: u64,
    /// The part of it in which the devices had nothing to do. Only that part can slow the job.
    #[prost(uint64, tag = "4")]
    pub idle_ns_per_step: u64,
    /// The most idle time in one event of the name, by which a pause is told from a steady cost.
    #[prost(uint64, tag = "5")]
    pub longest_idle_ns: u64,
    /// Of a host event or a sample: how many others of its thread mostly hold it.
    #[prost(uint32, tag = "6")]
    pub depth: u32,
    /// Of an op: the innermost parts of its scope, and its line with only the file's name.
    #[prost(string, optional, tag = "7")]
    pub scope: Option<String>,
    #[prost(string, optional, tag = "8")]
    pub source: Option<String>,
}

/// One collective, in one replica group of this host.
#[derive(Clone, PartialEq, Message)]
pub struct Transfer {
    #[prost(string, tag = "1")]
    pub op: String,
    /// The same on every member of the group.
    #[prost(fixed64, tag = "2")]
    pub group: u64,
    /// What a step would spend in it if every call were as short as the quick ones.
    #[prost(uint64, tag = "3")]
    pub ns_per_step: u64,
}

/// What tells hosts with different work apart.
#[derive(Clone, PartialEq, Message)]
pub struct RoleHints {
    /// The programs that run again and again, main first.
    #[prost(string, repeated, tag = "1")]
    pub programs: Vec<String>,
    /// A hash of the names of its sends and receives. The ends of a pipeline lack some.
    #[prost(fixed64, tag = "2")]
    pub point_to_point: u64,
    /// Its place along the main program's collective-permutes.
    #[prost(uint32, optional, tag = "3")]
    pub stage: Option<u32>,
    #[prost(uint64, tag = "4")]
    pub permute_ns_per_step: u64,
    /// The devices that run the main program on this host, and in the whole job. Zero if unknown.
    #[prost(uint32, tag = "5")]
    pub local_devices: u32,
    #[prost(uint32, tag = "6")]
    pub job_devices: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    Cpu = 0,
    Gpu = 1,
    Tpu = 2,
}

impl Device {
    /// How long its profiler may take to start, or to stop. A trace's own times include that.
    pub fn tracer_delay_ns(self) -> u64 {
        if self == Self::Cpu { 100_000_000 } else { 5_000_000_000 }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepSource {
    /// `StepTraceAnnotation` and its like.
    HostMarkers = 0,
    /// A device's `Steps` line, or the kernels that PyTorch's markers launched.
    DeviceSteps = 1,
    /// The runs of the main program.
    ProgramRuns = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Enumeration, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CostCategory {
    /// An op or a kernel that is not a collective.
    Device = 0,
    Collective = 1,
    /// The thread that drives the loop.
    StepThread = 2,
    OtherThread = 3,
}
