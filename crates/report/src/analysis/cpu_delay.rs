//! Tells whether the kernel keeps a slow host from running more than it does the host's peers.

use serde::{Deserialize, Serialize};
use sliceprof_core::statistics::median;
use sliceprof_trace::summary::{CpuDelays, Summary};

use crate::words::{milliseconds, time};

/// A delay sets a host apart at this multiple of its peers', if it also comes to this part of the loss.
const MIN_RATIO: f64 = 3.0;
const MIN_PART: f64 = 0.25;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DelayKind {
    Throttling,
    RunQueue,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CpuDelay {
    pub kind: DelayKind,
    /// On this host, and on a typical peer.
    pub ms_per_step: f64,
    pub peer_ms_per_step: f64,
}

impl CpuDelay {
    /// With a space before it, to follow another.
    pub fn sentence(&self) -> String {
        let what = match self.kind {
            DelayKind::Throttling => "Its CPU limit throttles it",
            DelayKind::RunQueue => "It waits for a free CPU",
        };
        let [own, usual] = [self.ms_per_step, self.peer_ms_per_step].map(|ms| time(ms * 1e6));
        format!(" {what} for {own} a step (peers: {usual}).")
    }

    pub fn advice(&self) -> &'static str {
        match self.kind {
            DelayKind::Throttling => {
                "Raise or remove its container's CPU limit, or give it less to do on the CPU."
            }
            DelayKind::RunQueue => {
                "Find what else runs on this host's CPUs, and check the process's CPU affinity."
            }
        }
    }
}

/// The medians of some hosts, where they were measured.
pub(super) struct UsualDelays {
    throttled: Option<f64>,
    queued: Option<f64>,
}

impl UsualDelays {
    pub fn of<'a>(hosts: impl Iterator<Item = &'a Summary>) -> Self {
        let hosts: Vec<_> = hosts.filter_map(|summary| summary.cpu_delays.as_ref()).collect();
        let usual = |figure: fn(&CpuDelays) -> Option<f64>| median(hosts.iter().copied().filter_map(figure));
        Self { throttled: usual(throttled), queued: usual(queued) }
    }

    pub fn exceeded_by(&self, host: &Summary, step_ns: f64, lost_ns: f64) -> Option<CpuDelay> {
        let own = host.cpu_delays.as_ref()?;
        let apart = |kind, own: Option<f64>, usual: Option<f64>| {
            let [own_ns, usual_ns] = [own?, usual?].map(|share| share * step_ns);
            (own_ns >= MIN_RATIO * usual_ns && own_ns - usual_ns >= MIN_PART * lost_ns).then(|| CpuDelay {
                kind,
                ms_per_step: milliseconds(own_ns.min(step_ns)),
                peer_ms_per_step: milliseconds(usual_ns.min(step_ns)),
            })
        };
        // A throttled thread counts as queued too.
        apart(DelayKind::Throttling, throttled(own), self.throttled)
            .or_else(|| apart(DelayKind::RunQueue, queued(own), self.queued).filter(|_| is_crowded(own)))
    }
}

/// Whether most of these hosts wait for a CPU for this `share` of the time.
pub(super) fn crowds<'a>(hosts: impl Iterator<Item = &'a Summary>, share: f64) -> bool {
    let waiting = |host: &Summary| {
        host.cpu_delays.as_ref().filter(|own| is_crowded(own)).and_then(queued).unwrap_or(0.0)
    };
    median(hosts.map(waiting)) >= Some(share)
}

/// A thread that only works more also waits a little more. That is no cause.
fn is_crowded(delays: &CpuDelays) -> bool {
    delays.run_queue_ns >= delays.running_ns.map(|ns| ns / 2)
}

fn throttled(delays: &CpuDelays) -> Option<f64> {
    Some(delays.throttled_ns? as f64 / delays.measured_ns.max(1) as f64)
}

fn queued(delays: &CpuDelays) -> Option<f64> {
    Some(delays.run_queue_ns? as f64 / delays.measured_ns.max(1) as f64)
}
