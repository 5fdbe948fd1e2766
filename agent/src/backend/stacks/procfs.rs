//! A process's state and CPU use, from `/proc`.

use std::fs;
use std::time::Instant;

use sliceprof_trace::stacks::ProcessState;

/// `USER_HZ`, which is part of Linux's interface to programs.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn state(pid: u32) -> ProcessState {
    match stat(&pid.to_string()).map(|stat| stat.state) {
        Some('R') => ProcessState::Running,
        Some('S') => ProcessState::Sleeping,
        Some('D') => ProcessState::DiskWait,
        Some('T' | 't') => ProcessState::Stopped,
        Some('Z' | 'X') => ProcessState::Gone,
        _ => ProcessState::Unknown,
    }
}

/// The start of a measurement.
pub struct Usage {
    pid: u32,
    began: Instant,
    ticks: u64,
    /// By thread id.
    helper_ticks: Vec<(u64, u64)>,
}

impl Usage {
    pub fn begin(pid: u32, helpers: Vec<u64>) -> Option<Self> {
        let helper_ticks = helpers.into_iter().filter_map(|id| Some((id, thread_ticks(pid, id)?))).collect();
        Some(Self { pid, helper_ticks, ticks: stat(&pid.to_string())?.ticks, began: Instant::now() })
    }

    /// The cores that the process has used since, with and without the helper threads.
    pub fn end(self) -> Option<(f64, f64)> {
        let (all, elapsed) =
            (stat(&self.pid.to_string())?.ticks.saturating_sub(self.ticks), self.began.elapsed());
        let used = |(id, before): &(u64, u64)| thread_ticks(self.pid, *id)?.checked_sub(*before);
        let helpers: u64 = self.helper_ticks.iter().filter_map(used).sum();
        let cores =
            |ticks: u64| (ticks as f64 / TICKS_PER_SECOND / elapsed.as_secs_f64() * 100.0).round() / 100.0;
        Some((cores(all), cores(all.saturating_sub(helpers))))
    }
}

fn thread_ticks(pid: u32, id: u64) -> Option<u64> {
    Some(stat(&format!("{pid}/task/{id}"))?.ticks)
}

struct Stat {
    state: char,
    ticks: u64,
}

fn stat(folder: &str) -> Option<Stat> {
    let bytes = fs::read(format!("/proc/{folder}/stat")).ok()?;
    // The command's name, in brackets before the state, may hold anything.
    let text = String::from_utf8_lossy(&bytes);
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    let state = fields.next()?.chars().next()?;
    let (user, system) = (fields.nth(10)?.parse::<u64>().ok()?, fields.next()?.parse().ok()?);
    Some(Stat { state, ticks: user.saturating_add(system) })
}
