//! A process's state and CPU use, from `/proc`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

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
    /// Of the working threads, by id.
    schedules: HashMap<i32, Schedule>,
}

/// What the scheduler has done with a thread so far. Some kernels keep no times.
#[derive(Clone, Copy, Default)]
struct Schedule {
    ran: Duration,
    /// For a core, or for its cgroup's quota. A wait counts only once it has ended.
    waited: Duration,
    /// How often it has slept, if it is awake.
    sleeps: Option<u64>,
}

impl Usage {
    pub fn begin(pid: u32, helpers: Vec<u64>, working: Vec<u64>) -> Option<Self> {
        let process = open(pid)?;
        let before = Counters::read(&process, &helpers, &working)?;
        Some(Self { process, began: Instant::now(), helpers, working, before })
    }

    pub fn end(self) -> Option<Used> {
        let (now, before) = (Counters::read(&self.process, &self.helpers, &self.working)?, self.before);
        let span = self.began.elapsed();
        let (seconds, round) = (span.as_secs_f64(), |cores: f64| (cores * 100.0).round() / 100.0);
        let cores = |ticks: u64| round(ticks as f64 / seconds / procfs::ticks_per_second() as f64);
        let demands =
            now.schedules.iter().filter_map(|(id, now)| Some(now.demand(before.schedules.get(id)?, span)));
        let all = now.ticks.saturating_sub(before.ticks);
        Some(Used {
            cpu: cores(all),
            compute_cpu: cores(all.saturating_sub(now.helper_ticks.saturating_sub(before.helper_ticks))),
            work: Work {
                cpu: cores(now.working_ticks.saturating_sub(before.working_ticks)),
                bytes_per_second: (now.working_bytes.saturating_sub(before.working_bytes) as f64 / seconds)
                    as u64,
                demand: round(demands.fold(0.0, f64::max)),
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
            schedules: working.iter().filter_map(task).map(|task| (task.tid, Schedule::of(&task))).collect(),
        })
    }
}

impl Schedule {
    fn of(task: &Task) -> Self {
        let times = task.schedstat().map(|it| [it.sum_exec_runtime, it.run_delay].map(Duration::from_nanos));
        let [ran, waited] = times.unwrap_or_default();
        let is_awake =
            task.stat().and_then(|stat| stat.state()).is_ok_and(|state| state == ProcState::Running);
        let sleeps = task.status().ok().and_then(|status| status.voluntary_ctxt_switches);
        Self { ran, waited, sleeps: sleeps.filter(|_| is_awake) }
    }

    /// A throttled or starved thread uses next to no CPU, however much it has to do.
    fn demand(&self, before: &Self, span: Duration) -> f64 {
        let ran = self.ran.saturating_sub(before.ran);
        let unhindered = span.saturating_sub(self.waited.saturating_sub(before.waited)).max(ran);
        match self.sleeps {
            Some(sleeps) if before.sleeps == Some(sleeps) => 1.0,
            _ if ran.is_zero() => 0.0,
            _ => ran.div_duration_f64(unhindered),
        }
    }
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
    fn a_wait_for_a_core_excuses_a_busy_thread_and_not_one_that_polls() {
        let demand = |ran, waited| {
            let [ran, waited, span] = [ran, waited, 400].map(Duration::from_millis);
            Schedule { ran, waited, sleeps: None }.demand(&Schedule::default(), span)
        };
        assert_eq!([demand(200, 0), demand(16, 368), demand(2, 200), demand(0, 400)], [0.5, 0.5, 0.01, 0.0]);
    }

    #[test]
    fn a_thread_that_never_slept_wants_a_whole_core_and_one_that_never_woke_none() {
        let script = "read line; echo; while :; do :; done";
        let mut shell = Command::new("sh");
        let mut child =
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = child.id();
        let begin = || Usage::begin(pid, Vec::new(), threads(pid)).unwrap();
        while state(pid) != ProcessState::Sleeping {
            std::thread::yield_now();
        }

        let asleep = begin().end();
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let used = [asleep, begin().end()];
        child.kill().unwrap();
        child.wait().unwrap();

        assert_eq!(used.map(|used| used.unwrap().work.demand), [0.0, 1.0]);
    }
}
