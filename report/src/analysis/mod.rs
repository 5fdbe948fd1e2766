//! From the summaries of all hosts to a verdict.

pub(crate) mod align;
mod cause;
mod straggler;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use align::{FEWEST_STEPS, Grid};
pub(crate) use cause::Side;
use cause::Usual;
use serde::{Deserialize, Serialize};

use crate::statistics::median;
use crate::summary::{Summary, shorten};
use crate::words::{clip, count, milliseconds, time};

/// One host of a job. With several processes on a machine, one of those.
#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    /// What to add to the summary's times to put them on the clock that all hosts share.
    pub shift_ns: i64,
    pub summary: Summary,
}

/// What is known of a job beyond its traces.
#[derive(Debug, Clone, Default)]
pub struct Job {
    /// The hosts that should have a trace, and have none that was read.
    pub unread: Vec<String>,
    /// How long the capture's window was.
    pub window: Option<std::time::Duration>,
}

/// What a capture needs to know of its traces. The hosts come in order of rank.
pub fn assess(hosts: &[Host], _: &Job) -> sliceprof_core::steps::Assessment {
    let whole: Vec<_> = hosts.iter().map(|host| host.summary.whole_steps().to_vec()).collect();
    let common_steps = sliceprof_core::steps::common(&whole);
    sliceprof_core::steps::Assessment { finding: finding(hosts), common_steps, stalled: false }
}

pub(crate) fn finding(hosts: &[Host]) -> String {
    Analysis::of(hosts, &[]).finding
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Straggler,
    Healthy,
    Inconclusive,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Straggler {
    pub host: String,
    pub lost_ms_per_step: f64,
    /// The name of an event, or what is known when no event explains the time.
    pub cause: String,
    pub cause_side: Side,
    /// Per step in that event, on this host and on a typical peer.
    pub cause_ms: Option<f64>,
    pub cause_peer_ms: Option<f64>,
    pub slow_steps: usize,
    #[serde(skip)]
    pub index: usize,
}

pub(crate) struct Analysis<'a> {
    pub grid: Grid<'a>,
    /// By row of the grid, then by step. Empty where there is nothing to compare.
    pub excess_ns: Vec<Vec<f64>>,
    /// For each step, the median over hosts of its length and of its period. Where hosts share no
    /// steps, those of every host.
    pub lengths_ns: Vec<f64>,
    pub periods_ns: Vec<f64>,
    /// Worst first.
    pub stragglers: Vec<Straggler>,
    pub slow_slices: Vec<u32>,
    pub verdict: Verdict,
    pub finding: String,
}

impl<'a> Analysis<'a> {
    pub fn of(hosts: &'a [Host], shifts_ns: &[i64]) -> Self {
        let grid = align::align(hosts, shifts_ns);
        let per_step = |measure: fn(&crate::summary::Step) -> u64| -> Vec<f64> {
            if grid.numbers.is_empty() {
                let all = hosts.iter().flat_map(|host| &host.summary.facts.steps);
                return all.map(|step| measure(step) as f64).collect();
            }
            let typical = |step: usize| median(grid.rows.iter().map(|row| measure(row.steps[step]) as f64));
            (0..grid.numbers.len()).filter_map(typical).collect()
        };
        let mut analysis = Self {
            lengths_ns: per_step(|step| step.length_ns),
            periods_ns: per_step(|step| step.period_ns),
            grid,
            excess_ns: Vec::new(),
            stragglers: Vec::new(),
            slow_slices: Vec::new(),
            verdict: Verdict::Inconclusive,
            finding: String::new(),
        };
        analysis.finding = clip(&analysis.decide(hosts), 299);
        analysis
    }

    fn decide(&mut self, hosts: &[Host]) -> String {
        let Some(length) = median(self.lengths_ns.iter().copied()) else {
            return "Cannot tell whether a host is slow: no trace holds a whole step. Mark steps with \
                    StepTraceAnnotation, and capture for longer than a few of them."
                .into();
        };
        let pace = format!("Steps take {}.", time(length));
        let cannot_tell = |why: &str| format!("Cannot tell whether a host is slow: {why}. {pace}");
        let (compared, steps) = (self.grid.rows.len(), self.grid.numbers.len());
        if compared < 2 {
            return cannot_tell(if hosts.len() < 2 {
                "there is only one"
            } else {
                "fewer than two can be compared"
            });
        }
        if hosts.iter().all(|host| host.summary.facts.collective_ns.is_none()) {
            return cannot_tell("the traces show no collectives, in which one would wait for another");
        }
        if steps < FEWEST_STEPS {
            let shared = count(steps, "whole step");
            return cannot_tell(&format!(
                "the hosts share {shared}, and it takes {FEWEST_STEPS}; capture for longer"
            ));
        }

        let detection = straggler::detect(&self.grid);
        let mut peers = detection.peers;
        peers.retain(|peer| detection.slow.iter().all(|slow| slow.row != *peer));
        let usual = Usual::of(hosts, &self.grid, &peers);
        for slow in &detection.slow {
            let row = &self.grid.rows[slow.row];
            let cause = usual.explain(&hosts[row.host], row, &detection.excess_ns[slow.row], slow.lost_ns);
            let unexplained =
                if cause.side == Side::Device { "device compute" } else { "unannotated host time" };
            self.stragglers.push(Straggler {
                host: hosts[row.host].name.clone(),
                lost_ms_per_step: milliseconds(slow.lost_ns),
                cause_side: cause.side,
                cause_ms: cause.event.as_ref().map(|event| milliseconds(event.1)),
                cause_peer_ms: cause.event.as_ref().map(|event| milliseconds(event.2)),
                cause: cause.event.map_or(unexplained.into(), |event| shorten(&event.0)),
                slow_steps: slow.slow_steps,
                index: row.host,
            });
        }
        self.excess_ns = detection.excess_ns;
        self.slow_slices = self.find_slow_slices(hosts);

        if let Some(worst) = self.stragglers.first() {
            self.verdict = Verdict::Straggler;
            self.accuse(worst, hosts)
        } else if detection.noisy {
            cannot_tell(&format!("{steps} steps are too few for how much they vary; capture for longer"))
        } else {
            self.verdict = Verdict::Healthy;
            let of_all = if compared < hosts.len() { format!(" of {}", hosts.len()) } else { String::new() };
            format!(
                "No straggler: {compared}{of_all} hosts keep pace over {steps} steps of {}.",
                time(length)
            )
        }
    }

    /// The slices of several hosts in which at least four in five are slow.
    fn find_slow_slices(&self, hosts: &[Host]) -> Vec<u32> {
        let mut slices = BTreeMap::<u32, (usize, usize)>::new();
        for slice in self.grid.rows.iter().filter_map(|row| hosts[row.host].slice) {
            slices.entry(slice).or_default().0 += 1;
        }
        for slice in self.stragglers.iter().filter_map(|slow| hosts[slow.index].slice) {
            slices.entry(slice).or_default().1 += 1;
        }
        slices
            .into_iter()
            .filter(|(_, (all, slow))| *all > 1 && slow * 5 >= all * 4)
            .map(|(slice, _)| slice)
            .collect()
    }

    fn accuse(&self, worst: &Straggler, hosts: &[Host]) -> String {
        let name = |slow: &Straggler| clip(&slow.host, 64);
        let slice = hosts[worst.index].slice.filter(|slice| self.slow_slices.contains(slice));
        let (named, others): (Vec<_>, Vec<_>) = self.stragglers.iter().partition(|slow| {
            slow.index == worst.index || slice.is_some() && hosts[slow.index].slice == slice
        });
        let who = match slice {
            Some(slice) => format!("Slice {slice} ({}, worst {})", count(named.len(), "host"), name(worst)),
            None => name(worst),
        };
        let (lost, period) =
            (worst.lost_ms_per_step * 1e6, median(self.periods_ns.iter().copied()).unwrap_or(0.0));
        let steps = self.grid.numbers.len();
        let cost = if worst.slow_steps < steps {
            format!("on {} of {steps} steps, by {} a step on average", worst.slow_steps, time(lost))
        } else {
            format!(
                "by {} of every {} step ({:.0}%)",
                time(lost),
                time(period),
                100.0 * lost / period.max(1.0)
            )
        };
        let cause = match (worst.cause_ms, worst.cause_peer_ms) {
            (Some(own), Some(usual)) => {
                format!(
                    "{} takes {} there, {} on its peers",
                    clip(&worst.cause, 48),
                    time(own * 1e6),
                    time(usual * 1e6)
                )
            }
            _ => format!("the difference is {}", worst.cause),
        };
        let also = match others[..] {
            [] => String::new(),
            [next] => format!(" Also slow: {} ({}).", name(next), time(next.lost_ms_per_step * 1e6)),
            [next, ..] => format!(" Also slow: {} and {} more.", name(next), others.len() - 1),
        };
        format!("{who} holds the job up {cost}: {cause}.{also}")
    }
}
