//! The events that the hook of `sliceprof run` adds to a trace; `python/sliceprof/hook/window.py` writes them.

use std::collections::BTreeMap;

use prost::Message;

use super::span_types::{Span, SpanKind};
use crate::events::{Event, IdMap, Value};

/// Less than lies between two samples.
const MAX_SEAM_NS: u64 = 4_000_000;

/// What the name of one of [`super::Summary::samples`] stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sampled<'a> {
    /// A frame of the stepping thread, as `function (file:line)`. Its time includes that of its calls.
    Frame(&'a str),
    /// The innermost frame of the thread that the stepping thread waits for.
    Feeder(&'a str),
    GarbageCollection,
    Compilation,
    /// No sample could be taken, for some thread kept the GIL. The frame is the first that was seen afterwards.
    GilHeld,
}

impl<'a> Sampled<'a> {
    pub fn of(name: &'a str) -> Self {
        match name {
            "garbage collection" => Self::GarbageCollection,
            "a call that keeps the GIL" => Self::GilHeld,
            _ if name.starts_with("compilation of ") => Self::Compilation,
            _ => name.strip_prefix("waiting for ").map_or(Self::Frame(name), Self::Feeder),
        }
    }
}

/// How long the kernel kept a process from running. A figure is unset where the kernel does not give it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct CpuDelays {
    /// The time in which the others were measured.
    #[prost(uint64, tag = "1")]
    pub measured_ns: u64,
    /// By its cgroup's quota. The kernel adds this up over CPUs.
    #[prost(uint64, optional, tag = "2")]
    pub throttled_ns: Option<u64>,
    /// Of the Python thread that waited longest: its time on a run queue, and on a CPU.
    #[prost(uint64, optional, tag = "3")]
    pub run_queue_ns: Option<u64>,
    #[prost(uint64, optional, tag = "4")]
    pub running_ns: Option<u64>,
}

pub(super) struct StatIds {
    lateness: [Option<i64>; 2],
    cpu: [Option<i64>; 3],
}

impl StatIds {
    pub fn new(names: &IdMap<String>) -> Self {
        let id = |name| names.id_of(name);
        Self {
            lateness: ["began_late_ns", "ended_late_ns"].map(id),
            cpu: ["throttled_ns", "run_queue_ns", "running_ns"].map(id),
        }
    }
}

fn nanoseconds(value: Option<Value>) -> Option<u64> {
    value?.integer()?.try_into().ok()
}

/// Makes spans of the hook's events on one line. The hook cuts a long stay into pieces, which this joins.
#[derive(Default)]
pub(super) struct Joiner {
    /// By activity.
    latest: BTreeMap<usize, Span>,
}

impl Joiner {
    /// Gives a span that is now complete.
    pub fn add(&mut self, activity: usize, name: &str, event: &Event, ids: &StatIds) -> Option<Span> {
        // A call that keeps the GIL is sampled only as it returns. The event then says how late its edge is.
        let [began, ended] = event.stats.pick(ids.lateness).map(|late| nanoseconds(late).unwrap_or(0));
        let start_ns = event.start_ns.saturating_sub_unsigned(began);
        let end_ns = event.end_ns.saturating_sub_unsigned(ended).max(start_ns);
        let is_cut = !matches!(Sampled::of(name), Sampled::GarbageCollection | Sampled::Compilation);
        match self.latest.get_mut(&activity) {
            Some(latest) if is_cut && latest.end_ns.abs_diff(start_ns) <= MAX_SEAM_NS => {
                latest.end_ns = latest.end_ns.max(end_ns);
                None
            }
            _ => self.latest.insert(activity, Span { activity, kind: SpanKind::Sample, start_ns, end_ns }),
        }
    }

    pub fn finish(self) -> impl Iterator<Item = Span> {
        self.latest.into_values()
    }
}

/// What the hook says of the window as a whole.
#[derive(Default)]
pub(super) struct WindowFacts {
    total: CpuDelays,
    pub sampled_from_ns: Option<i64>,
}

impl WindowFacts {
    /// Whether the event was of that kind.
    pub fn take(&mut self, name: &str, event: &Event, ids: &StatIds) -> bool {
        match name {
            "sampling begins" => _ = self.sampled_from_ns.get_or_insert(event.start_ns),
            "CPU" => self.add_delays(event, ids),
            _ => return false,
        }
        true
    }

    /// The event's stats are for the time that it lasts.
    fn add_delays(&mut self, event: &Event, ids: &StatIds) {
        let CpuDelays { measured_ns, throttled_ns, run_queue_ns, running_ns } = &mut self.total;
        *measured_ns = measured_ns.saturating_add(event.end_ns.abs_diff(event.start_ns));
        for (total, value) in
            [throttled_ns, run_queue_ns, running_ns].into_iter().zip(event.stats.pick(ids.cpu))
        {
            if let Some(ns) = nanoseconds(value) {
                *total = Some(total.unwrap_or(0).saturating_add(ns));
            }
        }
    }

    pub fn cpu_delays(&self) -> Option<CpuDelays> {
        Some(self.total).filter(|total| total.measured_ns > 0)
    }
}
