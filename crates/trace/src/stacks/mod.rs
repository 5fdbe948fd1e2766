//! `<target>.stacks.json`: one process's Python stacks and its state, at one instant.
//!
//! It holds no variable, no source text and no exception's message. The format only ever gains fields and values.

mod frame;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub use self::frame::{Frame, own_caller, own_frame};

const MAX_BYTES: u64 = 8 << 20;
const MAX_THREADS: usize = 64;
const MAX_FRAMES: usize = 128;
/// With these, a summary stays under the 64 KiB that the coordinator takes.
const SUMMARY_THREADS: usize = 24;
const SUMMARY_FRAMES: usize = 64;
/// Of a stack that is too deep, so many of the outermost frames stay: they are the job's own.
const OUTER_FRAMES: usize = 24;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    pub format: u32,
    pub source: Source,
    /// Why the hook gave no stacks, and why the process could not be read from outside.
    pub problem: Option<String>,
    pub state: ProcessState,
    /// As the agent's host or container numbers it.
    pub pid: Option<u32>,
    /// Cores in use over a short interval.
    pub cpu: Option<f64>,
    /// The part of them outside the job's other Python threads: XLA's threads, and the one that steps.
    pub compute_cpu: Option<f64>,
    /// What the thread that steps was doing meanwhile, and its helpers if it waits for them.
    pub work: Option<Work>,
    /// JAX's default backend, such as `cpu` or `tpu`.
    pub platform: Option<String>,
    /// Unset means JAX.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub framework: Option<String>,
    /// The step that began last.
    pub step: Option<i64>,
    pub step_time_ms: Option<f64>,
    /// Since it last began a step or dispatched a program.
    pub idle_ms: Option<f64>,
    /// The longest that its loop is idle as a rule.
    pub usual_idle_ms: Option<f64>,
    /// Its coordinator calls it stalled once it has been idle for this long.
    pub stall_limit_ms: Option<f64>,
    /// Runs that it has dispatched and that are known not to have ended.
    pub unfinished_runs: Option<u32>,
    /// The oldest of them.
    pub running: Option<Running>,
    /// The oldest that has not ended, or else its last. Known in a stall, from PyTorch's Flight Recorder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collective: Option<Collective>,
    /// Its program came to its end without an error.
    pub has_finished: bool,
    /// What ended its program. The process may live on, waiting for its peers to shut down.
    pub failure: Option<Failure>,
    /// For how long the process has been gone.
    pub gone_ms: Option<f64>,
    pub threads: Vec<Thread>,
    pub omitted_threads: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    pub name: String,
    pub group: String,
    /// Each group counts its own.
    pub number: u64,
    pub has_ended: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// In cores.
    pub cpu: f64,
    /// Read and written.
    pub bytes_per_second: u64,
    /// The share of a core that the busiest thread would take if it never had to wait for one.
    #[serde(default)]
    pub demand: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Running {
    pub is_main: bool,
    /// How many runs of the main program came before it.
    pub main_runs: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Hook,
    /// The hook gave none, so the process's memory was read.
    Outside,
    #[default]
    #[serde(other)]
    None,
}

/// As the kernel has it for the main thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessState {
    Running,
    Sleeping,
    DiskWait,
    Stopped,
    Gone,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    /// As in "raised ValueError" or "exited with status 3".
    pub what: String,
    /// It came out of a wait on JAX, as it does when a peer is lost.
    pub is_from_jax: bool,
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    /// Unset for one that Python did not start.
    pub name: Option<String>,
    /// The kernel's.
    pub id: Option<u64>,
    /// Set for a thread of another process, such as a data loader's worker.
    pub process: Option<u32>,
    pub is_stepping: bool,
    /// Known only from outside.
    pub holds_gil: bool,
    pub activity: Activity,
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub omitted_frames: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// For a result, for room to dispatch, or at a barrier: so perhaps for another rank.
    WaitingOnJax,
    Compiling,
    Exiting,
    /// On a queue, a future, an event or a join.
    WaitingOnThread,
    OutsideJax,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Stacks {
    pub const FORMAT: u32 = 1;

    /// Reads a file or a summary.
    pub fn read(file: impl Read) -> io::Result<Self> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
        let mut json = Vec::new();
        if file.take(MAX_BYTES + 1).read_to_end(&mut json)? as u64 > MAX_BYTES {
            return Err(invalid(format!(
                "it has over {} MiB, which no file of stacks does",
                MAX_BYTES >> 20
            )));
        }
        let stacks: Self = serde_json::from_slice(&json)
            .map_err(|cause| invalid(format!("it is damaged: {cause}; fetch or copy it again")))?;
        match stacks.format {
            Self::FORMAT => Ok(stacks.bounded()),
            0 => Err(invalid("it states no format, so sliceprof did not write it".into())),
            other => Err(invalid(format!(
                "it has format {other}, and this sliceprof reads {}; upgrade",
                Self::FORMAT
            ))),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn framework(&self) -> &str {
        self.framework.as_deref().unwrap_or("JAX")
    }

    pub fn stepping_thread(&self) -> Option<&Thread> {
        self.threads.iter().find(|thread| thread.is_stepping)
    }

    /// Cuts every list and text to size. Threads that only wait for work are the first to go.
    pub fn bounded(mut self) -> Self {
        self.threads.sort_by_key(|thread| {
            (!thread.is_stepping, !thread.holds_gil, thread.activity == Activity::WaitingOnThread)
        });
        self.keep_threads(MAX_THREADS);
        for thread in &mut self.threads {
            thread.keep_frames(MAX_FRAMES);
            thread.frames.iter_mut().for_each(Frame::shorten);
            thread.name.iter_mut().for_each(|name| frame::keep_start(name, 64));
        }
        if let Some(failure) = &mut self.failure {
            frame::keep_start(&mut failure.what, 100);
            cut_middle(&mut failure.frames, MAX_FRAMES);
            failure.frames.iter_mut().for_each(Frame::shorten);
        }
        self.problem.iter_mut().for_each(|problem| frame::keep_start(problem, 500));
        let collective = self.collective.iter_mut().flat_map(|it| [&mut it.name, &mut it.group]);
        let words = self.platform.iter_mut().chain(&mut self.framework).chain(collective);
        words.for_each(|word| frame::keep_start(word, 40));
        self
    }

    /// All that the verdict rests on: the stepping thread's stack, and where each other thread is.
    pub fn summary(mut self) -> Self {
        for thread in &mut self.threads {
            if thread.is_stepping {
                thread.keep_frames(SUMMARY_FRAMES);
            } else {
                thread.omitted_frames = thread.omitted_frames.saturating_add(keep_place(&mut thread.frames));
            }
        }
        if let Some(failure) = &mut self.failure {
            keep_place(&mut failure.frames);
        }
        let (mut seen, count) = (HashSet::new(), self.threads.len());
        self.threads.retain(|thread| seen.insert((thread.activity, thread.frames.clone())));
        self.omitted_threads = self.omitted_threads.saturating_add(count - self.threads.len());
        self.keep_threads(SUMMARY_THREADS);
        self
    }

    fn keep_threads(&mut self, most: usize) {
        self.omitted_threads = self.omitted_threads.saturating_add(self.threads.len().saturating_sub(most));
        self.threads.truncate(most);
    }
}

impl Thread {
    fn keep_frames(&mut self, most: usize) {
        self.omitted_frames = self.omitted_frames.saturating_add(cut_middle(&mut self.frames, most));
    }
}

/// Gives how many it removed.
fn cut_middle(frames: &mut Vec<Frame>, most: usize) -> usize {
    let (start, excess) = (most - OUTER_FRAMES, frames.len().saturating_sub(most));
    if excess > 0 {
        frames.drain(start..start + excess);
    }
    excess
}

/// Keeps the innermost frame, the innermost of the job's own, and that one's caller. Gives how many it removed.
fn keep_place(frames: &mut Vec<Frame>) -> usize {
    let count = frames.len();
    *frames =
        frames.first().into_iter().chain(own_frame(frames)).chain(own_caller(frames)).cloned().collect();
    frames.dedup();
    count - frames.len()
}
