//! A process's state and CPU use, from `/proc`.

use std::time::Instant;

use procfs::process::{ProcState, Process, Stat, Task};
use sliceprof_trace::stacks::{ProcessState, Work};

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

/// The processes that one has started, and theirs: a data loader's workers may have a server between.
pub fn descendants(pid: u32) -> Vec<u32> {
    let children = |pid| Vec::from_iter(tasks(pid).flat_map(|task| task.children().unwrap_or_default()));
    let first = children(pid);
    let second = Vec::from_iter(first.iter().copied().flat_map(children));
    [first, second].concat()
}

/// A process's thread ids.
pub fn threads(pid: u32) -> Vec<u64> {
    tasks(pid).filter_map(|task| task.tid.try_into().ok()).collect()
}

/// The start of a measurement.
pub struct Usage {
    process: Process,
    began: Instant,
    /// Thread ids.
    helpers: Vec<u64>,
    working: Vec<u64>,
    before: Counters,
}

pub struct Used {
    pub cpu: f64,
    /// Without the helper threads.
    pub compute_cpu: f64,
    pub work: Work,
}

struct Counters {
    ticks: u64,
    helper_ticks: u64,
    working_ticks: u64,
    working_bytes: u64,
    /// The working threads that run or wait for a core, each with how often it has slept.
    runnable: Vec<(i32, u64)>,
}

impl Usage {
    pub fn begin(pid: u32, helpers: Vec<u64>, working: Vec<u64>) -> Option<Self> {
        let process = open(pid)?;
        let before = Counters::read(&process, &helpers, &working)?;
        Some(Self { process, began: Instant::now(), helpers, working, before })
    }

    pub fn end(self) -> Option<Used> {
        let (now, before) = (Counters::read(&self.process, &self.helpers, &self.working)?, self.before);
        let seconds = self.began.elapsed().as_secs_f64();
        let cores =
            |ticks: u64| (ticks as f64 / seconds / procfs::ticks_per_second() as f64 * 100.0).round() / 100.0;
        let all = now.ticks.saturating_sub(before.ticks);
        Some(Used {
            cpu: cores(all),
            compute_cpu: cores(all.saturating_sub(now.helper_ticks.saturating_sub(before.helper_ticks))),
            work: Work {
                cpu: cores(now.working_ticks.saturating_sub(before.working_ticks)),
                bytes_per_second: (now.working_bytes.saturating_sub(before.working_bytes) as f64 / seconds)
                    as u64,
                is_runnable: now.runnable.iter().any(|thread| before.runnable.contains(thread)),
            },
        })
    }
}

impl Counters {
    fn read(process: &Process, helpers: &[u64], working: &[u64]) -> Option<Self> {
        let task = |id: &u64| process.task_from_tid((*id).try_into().ok()?).ok();
        let sum =
            |ids: &[u64], read: fn(Task) -> Option<u64>| ids.iter().filter_map(task).filter_map(read).sum();
        let thread_ticks = |task: Task| task.stat().ok().map(ticks);
        Some(Self {
            ticks: ticks(process.stat().ok()?),
            helper_ticks: sum(helpers, thread_ticks),
            working_ticks: sum(working, thread_ticks),
            working_bytes: sum(working, |task| task.io().ok().map(|io| io.rchar + io.wchar)),
            runnable: working.iter().filter_map(task).filter_map(if_runnable).collect(),
        })
    }
}

fn if_runnable(task: Task) -> Option<(i32, u64)> {
    task.stat().ok()?.state().ok().filter(|state| *state == ProcState::Running)?;
    Some((task.tid, task.status().ok()?.voluntary_ctxt_switches?))
}

fn tasks(pid: u32) -> impl Iterator<Item = Task> {
    open(pid).and_then(|process| process.tasks().ok()).into_iter().flatten().flatten()
}

fn open(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

fn ticks(stat: Stat) -> u64 {
    stat.utime.saturating_add(stat.stime)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_thread_is_runnable_only_if_it_never_slept() {
        let script = "read line; echo; while :; do :; done";
        let mut shell = Command::new("sh");
        let mut child =
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = child.id();
        let begin = || Usage::begin(pid, Vec::new(), threads(pid)).unwrap();
        while state(pid) != ProcessState::Sleeping {
            std::thread::yield_now();
        }

        let (asleep, woken) = (begin().end(), begin());
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let used = [asleep, woken.end(), begin().end()];
        child.kill().unwrap();
        child.wait().unwrap();

        assert_eq!(used.map(|used| used.unwrap().work.is_runnable), [false, false, true]);
    }
}
