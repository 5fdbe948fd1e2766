//! What one trace comes down to: a few kilobytes that travel in its place.
//!
//! Each profiler's vocabulary has a reader, which gives an `outline` of the loop and then `spans` of time.
//! For XLA, `prepass` finds program runs, launches and markers, `steps` makes steps of them, and `hlo` says
//! where each op comes from. For PyTorch, `torch` does. The rest knows no profiler: `track` adds the spans up
//! by step, and `breakdown` divides the step.

mod breakdown;
mod build;
mod chip;
mod cover;
mod detail;
mod event_type;
mod handoffs;
mod hlo;
mod hook;
mod hook_costs;
mod message;
mod nesting;
mod op_times;
mod outline;
pub mod planes;
mod prepass;
mod sample;
mod scope;
mod span_reader;
mod span_types;
pub mod spans;
mod stated;
mod steps;
#[cfg(test)]
mod tests;
mod torch;
mod totals;
mod track;
mod xla;
mod xla_spans;

use std::sync::LazyLock;
use std::time::Duration;

use prost::Message;
use sliceprof_core::steps::Runs;

pub use self::build::build;
pub use self::detail::*;
pub use self::hook::{CpuDelays, Sampled};
pub use self::message::*;
pub use self::sample::{MIN_PAUSE_NS, MIN_STEPS, is_long, runs_of};
pub use self::totals::{Cutoffs, MAX_TRANSFERS};

const MAX_ENCODING: usize = 32 << 10;
const MAX_RUNS: usize = 256;

impl Summary {
    /// Sorted runs of the numbers of the steps that the trace holds whole. Without markers they count from 0.
    pub fn whole_steps(&self) -> Runs {
        self.runs.chunks_exact(2).take(MAX_RUNS).map(|run| run[0]..=run[1]).collect()
    }

    /// The step time to size a window by, if the trace shows enough of the job's main loop.
    pub fn step_period(&self) -> Option<Duration> {
        (self.period_ns > 0).then(|| Duration::from_nanos(self.period_ns))
    }

    /// At most 32 KiB.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut summary = (bytes.len() <= MAX_ENCODING).then(|| Self::decode(bytes).ok())??;
        // A coordinator holds thousands at once.
        summary.steps.shrink_to_fit();
        summary.costs.shrink_to_fit();
        summary.samples.shrink_to_fit();
        Some(summary)
    }

    /// What the job calls to name a stretch of its own code.
    pub fn annotation(&self) -> &'static str {
        if self.is_torch { "torch.profiler.record_function" } else { "jax.profiler.TraceAnnotation" }
    }

    pub fn loop_stats(&self) -> &LoopStats {
        static NONE: LazyLock<LoopStats> = LazyLock::new(LoopStats::default);
        self.loop_stats.as_ref().unwrap_or(&NONE)
    }

    /// The name of the loop's step marker, if it has one.
    pub fn marker_name(&self) -> Option<&str> {
        self.marker.as_ref()?.given_name()
    }

    /// The name of the loop's marker, or else of its main program.
    pub fn loop_name(&self) -> Option<&str> {
        self.marker_name().or(Some(self.loop_stats().program.as_str()).filter(|name| !name.is_empty()))
    }

    /// Whether `steps` holds only some of the steps.
    pub fn is_sampled(&self) -> bool {
        self.step_count > self.steps.len() as u64
    }
}

impl Marker {
    /// A loop without markers has only its thread.
    fn given_name(&self) -> Option<&str> {
        Some(self.name.as_str()).filter(|name| !name.is_empty())
    }
}

impl LoopStats {
    fn spanning(steps: &[Step], has_numbers: bool) -> Self {
        let from_ns = steps.first().map_or(0, Step::begin_ns);
        Self { has_numbers, from_ns, until_ns: steps.last().map_or(0, |step| step.end_ns), ..Self::default() }
    }
}
