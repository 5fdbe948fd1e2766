//! What the analysis is given: the hosts' summaries, and what else is known of the job.

use std::time::Duration;

use sliceprof_trace::summary::Summary;

/// One host of a job. With several processes on a machine, one of those.
#[derive(Debug, Clone, Default)]
pub struct Host {
    pub name: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    /// What to add to the summary's times to put them on the clock that all hosts share.
    pub shift_ns: i64,
    pub summary: Summary,
}

impl Host {
    pub(crate) fn on_common_clock(&self, ns: i64) -> i64 {
        ns.saturating_add(self.shift_ns)
    }

    /// When its profiler had stopped, on the common clock.
    pub(super) fn stopped_ns(&self) -> Option<i64> {
        let recorded_ns = self.summary.loop_stats().recorded_ns;
        (recorded_ns > 0)
            .then(|| self.on_common_clock(self.summary.zero_ns.saturating_add_unsigned(recorded_ns)))
    }
}

/// What is known of a job beyond its traces.
#[derive(Debug, Clone, Default)]
pub struct Job {
    /// The hosts that should have a trace, and have none that was read.
    pub unread: Vec<String>,
    /// How long the capture's window was.
    pub window: Option<Duration>,
    /// A trace was ended on its host, as by the job's own profiler or its exit.
    pub was_stopped_on_a_host: bool,
}

/// What the user knows of the hosts. Each list has an entry for every host, or is empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct Hints {
    /// Hosts with the same number are peers.
    pub roles: Vec<usize>,
    pub baseline: Vec<BaselineStep>,
}

/// A host's step in a healthy run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BaselineStep {
    pub compute_ns: f64,
    pub wait_ns: f64,
    pub rest_ns: f64,
}

impl BaselineStep {
    pub fn busy_ns(&self) -> f64 {
        self.compute_ns + self.rest_ns
    }
}

/// How many devices the traces show and how many the job has, if they show fewer.
pub(super) fn missing_devices(hosts: &[Host]) -> Option<(u64, u64)> {
    let roles = || hosts.iter().map(|host| &host.summary.role);
    let seen = roles().map(|role| u64::from(role.local_devices)).sum();
    let all = roles().map(|role| u64::from(role.job_devices)).max()?;
    (seen < all).then_some((seen, all))
}

/// When the window opened and closed, on the common clock.
pub(super) fn window(hosts: &[Host], job: &Job) -> Option<(i64, i64)> {
    if let Some(window) = job.window {
        // Whatever was asked for, nothing was seen after the last trace had stopped.
        let seen_until = hosts.iter().map(|host| host.stopped_ns().unwrap_or(i64::MAX)).max()?;
        return Some((0, seen_until.min(i64::try_from(window.as_nanos()).ok()?)));
    }
    let of = |host: &Host| {
        let (summary, step_times) = (&host.summary, host.summary.loop_stats());
        let stopping = summary.device().tracer_delay_ns();
        let (from, until) = match step_times.recorded_ns {
            0 => (step_times.active_from_ns, step_times.active_until_ns),
            ns => (summary.zero_ns, summary.zero_ns.saturating_add_unsigned(ns.saturating_sub(stopping))),
        };
        [from, until.max(step_times.active_until_ns)].map(|ns| host.on_common_clock(ns))
    };
    // Another tool's traces need not have begun together, and only their overlap is a window.
    hosts.iter().map(of).reduce(|a, b| [a[0].max(b[0]), a[1].min(b[1])]).map(|[from, until]| (from, until))
}
