//! A process's state and CPU use, from `/proc`.

use std::time::Instant;

use procfs::process::{ProcState, Process, Stat};
use sliceprof_trace::stacks::ProcessState;

pub fn state(pid: u32) -> ProcessState {
    match open(pid).and_then(|process| process.stat().ok()?.state().ok()) {
        Some(ProcState::Running) => ProcessState::Running,
        Some(ProcState::Sleeping) => ProcessState::Sleeping,
        Some(ProcState::Waiting) => ProcessState::DiskWait,
        Some(ProcState::Stopped | ProcState::Tracing) => ProcessState::Stopped,
        Some(ProcState::Zombie | ProcState::Dead) => ProcessState::Gone,
        _ => ProcessState::Unknown,
    }
}

/// Whether the kernel lets this process read that one's memory.
pub fn is_readable(pid: u32) -> bool {
    open(pid).is_some_and(|process| process.mem().is_ok())
}

/// The start of a measurement.
pub struct Usage {
    process: Process,
    began: Instant,
    ticks: u64,
    /// By thread id.
    helper_ticks: Vec<(u64, u64)>,
}

impl Usage {
    pub fn begin(pid: u32, helpers: Vec<u64>) -> Option<Self> {
        let process = open(pid)?;
        let helper_ticks =
            helpers.into_iter().filter_map(|id| Some((id, thread_ticks(&process, id)?))).collect();
        Some(Self { helper_ticks, ticks: ticks(process.stat().ok()?), began: Instant::now(), process })
    }

    /// The cores that the process has used since, with and without the helper threads.
    pub fn end(self) -> Option<(f64, f64)> {
        let all = ticks(self.process.stat().ok()?).saturating_sub(self.ticks);
        let one_core = self.began.elapsed().as_secs_f64() * procfs::ticks_per_second() as f64;
        let used = |(id, before): &(u64, u64)| thread_ticks(&self.process, *id)?.checked_sub(*before);
        let helpers: u64 = self.helper_ticks.iter().filter_map(used).sum();
        let cores = |ticks: u64| (ticks as f64 / one_core * 100.0).round() / 100.0;
        Some((cores(all), cores(all.saturating_sub(helpers))))
    }
}

fn open(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

fn thread_ticks(process: &Process, id: u64) -> Option<u64> {
    Some(ticks(process.task_from_tid(id.try_into().ok()?).ok()?.stat().ok()?))
}

fn ticks(stat: Stat) -> u64 {
    stat.utime.saturating_add(stat.stime)
}
