//! `--abort-after`: ends a job that has hung for too long, so that its scheduler starts it again.

use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use sliceprof_agent::{Agent, say};
use sliceprof_core::time::human;
use tokio::time::sleep;

use super::processes::Job;

/// A container ends with its first process, and so does a coordinator in it that has other hosts to tell.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub async fn when_hung(agent: &Agent, job: Job, limit: Duration) {
    if limit.is_zero() {
        return;
    }
    let reason = agent.hung_for(limit).await;
    say(&format!("{reason} That has lasted for {}, so --abort-after ends the job.", human(limit)));
    if job.pid() == 1 {
        sleep(LAST_WORDS).await;
    }
    // Not SIGTERM: JAX takes that for a preemption, and a job that then exits with 0 is not restarted.
    let hooked = agent.hooked_pids().into_iter().filter_map(|pid| pid.try_into().ok());
    let pids =
        Vec::from_iter(job.processes().map(|process| process.pid).chain(hooked).filter_map(Pid::from_raw));
    for pid in pids {
        let _ = kill_process(pid, Signal::KILL);
        if pid.is_init() {
            // A namespace's first process takes SIGKILL only from the kernel, which sends it when CPU time is up.
            let _ = kill_process(pid, Signal::CONT);
            let _ = prlimit(Some(pid), Resource::Cpu, Rlimit { current: Some(0), maximum: Some(0) });
        }
    }
}
