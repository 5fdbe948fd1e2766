//! The job's processes. Of any other, only what `ps` shows everybody is read: its parent, group and start.

use std::collections::HashMap;
use std::time::Duration;

use procfs::process::{Process, Stat, all_processes};
use procfs::{Current, ProcResult, Uptime, ticks_per_second};
use serde::{Deserialize, Serialize};

/// The process that `run` became. It may have ended before the agent has started.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pid: i32,
    /// A later process with the same id is another.
    started: u64,
    group: i32,
    session: i32,
}

impl Job {
    pub fn of_this_process() -> ProcResult<Self> {
        let Stat { pid, starttime, pgrp, session, .. } = Process::myself()?.stat()?;
        Ok(Self { pid, started: starttime, group: pgrp, session })
    }

    pub fn pid(self) -> u32 {
        self.pid.unsigned_abs()
    }

    /// False once the command has ended, even if its parent has not yet waited for it.
    pub fn is_running(self) -> bool {
        let stat = Process::new(self.pid).and_then(|command| command.stat());
        stat.is_ok_and(|stat| stat.starttime == self.started && is_alive(&stat))
    }

    /// The command and its descendants, parents first.
    pub fn processes(self) -> impl Iterator<Item = Process> {
        let mut children = HashMap::<_, Vec<_>>::new();
        // A container's first process adopts the agent.
        for stat in living().filter(|stat| stat.pid.unsigned_abs() != std::process::id()) {
            children.entry(stat.ppid).or_default().push(stat.pid);
        }
        let (mut found, mut next) = (Vec::from_iter(self.is_running().then_some(self.pid)), 0);
        while let Some(parent) = found.get(next) {
            found.extend(children.remove(parent).unwrap_or_default());
            next += 1;
        }
        found.into_iter().filter_map(|pid| Process::new(pid).ok())
    }

    /// Whether the command may have left a process behind. An orphan has the same parent as the agent.
    ///
    /// If it has left the command's group, it looks like any daemon. So that counts only if it started within
    /// `recently`, when given. Taking a stranger for the job's only keeps the agent a little longer.
    pub fn may_have_orphans(self, recently: Option<Duration>) -> bool {
        let Ok(agent) = Process::myself().and_then(|agent| agent.stat()) else { return false };
        let since = recently
            .zip(Uptime::current().ok())
            .map_or(0, |(span, now)| ((now.uptime - span.as_secs_f64()) * ticks_per_second() as f64) as u64);
        living().any(|other| {
            let is_detached = other.pgrp == other.pid || other.session != self.session;
            other.ppid == agent.ppid
                && other.starttime >= self.started
                && other.comm != agent.comm
                && (other.pgrp == self.group || is_detached && other.starttime >= since)
        })
    }
}

fn living() -> impl Iterator<Item = Stat> {
    all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok()).filter(is_alive)
}

fn is_alive(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X')
}
