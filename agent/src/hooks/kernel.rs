//! What the kernel says of a watched process: its age, its memory, and how it ended.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use procfs::process::{Process, Stat, StatFlags};
use procfs::{Current, Meminfo, Uptime};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use sliceprof_core::ledger::{EndKind, Memory};

pub struct Handle {
    process: Process,
    pidfd: Option<OwnedFd>,
}

pub enum Life {
    Alive,
    /// Before Linux 6.15, the status is lost if the parent takes it first.
    Ended(Option<ExitStatus>),
}

impl Handle {
    pub fn open(pid: u32) -> Option<Self> {
        let pid = Pid::from_raw(pid.try_into().ok()?)?;
        let process = Process::new(pid.as_raw_nonzero().get()).ok()?;
        Some(Self { process, pidfd: pidfd_open(pid, PidfdFlags::empty()).ok() })
    }

    pub fn age(&self) -> Option<Duration> {
        let started = self.process.stat().ok()?.starttime as f64 / procfs::ticks_per_second() as f64;
        Duration::try_from_secs_f64(Uptime::current().ok()?.uptime - started).ok()
    }

    pub fn life(&self) -> Life {
        match self.process.stat() {
            // Its main thread may have ended alone.
            Ok(stat) if stat.state == 'Z' && stat.num_threads <= 1 => {
                Life::Ended(stat.exit_code.map(ExitStatus::from_raw))
            }
            Ok(_) => Life::Alive,
            Err(_) => {
                Life::Ended(self.pidfd.as_ref().and_then(|pidfd| sliceprof_sys::exit_status(pidfd.as_fd())))
            }
        }
    }

    /// Its status, if every thread is on its way out. A driver that frees its devices can make that take long.
    pub fn exiting(&self) -> Option<ExitStatus> {
        let is_exiting = |stat: Stat| stat.flags & StatFlags::PF_EXITING.bits() != 0;
        let mut threads = self.process.tasks().ok()?.flatten().filter_map(|task| task.stat().ok());
        let status = self.process.stat().ok()?.exit_code?;
        threads.all(is_exiting).then(|| ExitStatus::from_raw(status))
    }

    /// Without the files that it has mapped, which the kernel can drop.
    pub fn memory(&self) -> Option<Memory> {
        let pages = self.process.statm().ok()?;
        let used = pages.resident.saturating_sub(pages.shared) * procfs::page_size();
        let on_host = Meminfo::current().ok()?.mem_available?;
        Some(Memory {
            used,
            free: self.memory_limit().map_or(on_host, |limit| limit.saturating_sub(used).min(on_host)),
        })
    }

    /// The tightest of its cgroup and that one's parents. A container has only its own mounted, at the root.
    fn memory_limit(&self) -> Option<u64> {
        let groups = self.process.cgroups().ok()?.0;
        let limits = groups.iter().flat_map(|group| {
            let is_v1 = group.controllers.iter().any(|controller| controller == "memory");
            let (root, file) = if is_v1 { ("/memory", "memory.limit_in_bytes") } else { ("", "memory.max") };
            let paths = std::path::Path::new(&group.pathname).ancestors();
            paths.filter(move |_| is_v1 || group.hierarchy == 0).filter_map(move |path| {
                fs::read_to_string(format!("/sys/fs/cgroup{root}{}/{file}", path.display()))
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
            })
        });
        limits.min()
    }
}

/// How many processes this host has killed for want of memory.
pub fn memory_kills() -> Option<i64> {
    procfs::vmstat().ok()?.get("oom_kill").copied()
}

/// What a status says of a process that gave no word of its end.
pub fn interpret(status: Option<ExitStatus>, is_out_of_memory: bool) -> (EndKind, String) {
    let by = |name: &str| format!("was killed by {name}");
    let signal = status.and_then(|status| status.signal());
    match (status.and_then(|status| status.code()), signal.and_then(Signal::from_named_raw)) {
        (Some(0), _) => (EndKind::Finished, "came to its end".into()),
        // Python would have spoken, so native code did this, as JAX's does when it loses a peer.
        (Some(code), _) => (EndKind::Aborted, format!("exited with status {code}")),
        (_, Some(Signal::KILL) | None) if is_out_of_memory => {
            (EndKind::Failed, "was killed for want of memory".into())
        }
        (_, Some(Signal::KILL)) => (EndKind::Killed, by("SIGKILL")),
        (_, Some(Signal::TERM)) => (EndKind::Stopped, by("SIGTERM")),
        (_, Some(Signal::INT)) => (EndKind::Stopped, by("SIGINT")),
        (_, Some(Signal::HUP)) => (EndKind::Stopped, by("SIGHUP")),
        (_, Some(Signal::ABORT)) => (EndKind::Aborted, by("SIGABRT")),
        (_, Some(Signal::SEGV)) => (EndKind::Failed, by("SIGSEGV")),
        (_, Some(Signal::BUS)) => (EndKind::Failed, by("SIGBUS")),
        _ => match signal {
            Some(number) => (EndKind::Failed, by(&format!("signal {number}"))),
            None => (EndKind::Killed, "was killed, or crashed".into()),
        },
    }
}
