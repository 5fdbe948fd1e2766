//! Everything that is known of a session, as `report --json` prints it and `compare` reads it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sliceprof_core::{Outcome, TargetResult};
use sliceprof_trace::statistics::{mean, median, quantile};
use sliceprof_trace::summary::{CostCategory, Device, Step, StepSource, Summary};

use crate::analysis::{Analysis, Finding, Straggler, Verdict};
use crate::recording::{host_of, targets};
use crate::rhythm::Pace;
use crate::words::milliseconds;
use crate::{Host, Recording, Unreadable};

const MAX_OPS: usize = 50;
const MAX_COSTS: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) format: u32,
    pub(crate) session: String,
    pub(crate) finding: String,
    pub(crate) verdict: Verdict,
    /// Worst first. Missing in a report of the first release, whose steps were markers as they stood.
    #[serde(default)]
    pub(crate) findings: Option<Vec<Finding>>,
    pub(crate) device: Device,
    pub(crate) step_source: Option<StepSource>,
    /// The loop's marker, or without one its main program.
    #[serde(default)]
    pub(crate) step_name: Option<String>,
    #[serde(default)]
    pub(crate) runs_per_step: Option<u32>,
    /// From one step to the next. See [`Pace::step_ns`].
    pub(crate) step_time_ms: Option<f64>,
    pub(crate) step_time_p10_ms: Option<f64>,
    pub(crate) step_time_p90_ms: Option<f64>,
    /// The steps that every compared host holds whole.
    pub(crate) compared_steps: Vec<i64>,
    /// The time from the end of the step before to the end of each.
    pub(crate) step_periods_ms: Vec<f64>,
    /// The positions, in that list, of the steps in which another loop ran.
    #[serde(default)]
    pub(crate) interrupted_steps: Vec<usize>,
    pub(crate) straggler: Option<Straggler>,
    pub(crate) stragglers: Vec<Straggler>,
    pub(crate) slow_slices: Vec<u32>,
    pub(crate) hosts: Vec<HostReport>,
    pub(crate) top_ops: Vec<TopOp>,
    pub(crate) step_costs: Vec<StepCost>,
    /// Targets of the capture that left no trace.
    pub(crate) absent: Vec<Absent>,
    pub unreadable: Vec<Unreadable>,
    pub(crate) notes: Vec<String>,
}

/// Times are those of a typical step, and its three parts add up to it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostReport {
    pub host: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
    /// Hosts with the same number are peers.
    #[serde(default)]
    pub role: Option<usize>,
    pub steps: u64,
    pub step_time_ms: Option<f64>,
    pub compute_ms: Option<f64>,
    pub collective_wait_ms: Option<f64>,
    pub other_ms: Option<f64>,
    /// Over the whole trace, so that it is known even without steps.
    pub collective_total_ms: Option<f64>,
    pub events: u64,
    pub clock_offset_us: Option<i64>,
    pub clock_uncertainty_us: Option<i64>,
    pub start_delay_us: Option<i64>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TopOp {
    pub name: String,
    pub module: String,
    pub self_time_us: f64,
    pub occurrences: u64,
}

/// What a step spends in one op or event on an average host, children included.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StepCost {
    pub name: String,
    #[serde(rename = "place")]
    pub category: CostCategory,
    pub ms_per_step: f64,
    /// The part of it in which the devices were idle.
    #[serde(default)]
    pub idle_ms_per_step: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Absent {
    pub host: String,
    pub outcome: Outcome,
    pub message: String,
}

impl Report {
    pub(crate) const FORMAT: u32 = 1;

    /// Reads what `report --json` printed.
    pub fn from_json(json: &[u8]) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        match serde_json::from_slice::<Versioned>(json)?.format {
            Self::FORMAT => serde_json::from_slice(json),
            other => Err(serde::de::Error::custom(format!("it has format {other}, not {}", Self::FORMAT))),
        }
    }
}

impl Recording {
    pub fn report(&self) -> Report {
        self.report_of(&self.analysis())
    }

    pub(crate) fn report_of(&self, analysis: &Analysis) -> Report {
        let summary = || self.hosts.iter().map(|host| &host.summary);
        let pace = &analysis.pace;
        let period = |share| quantile(pace.uninterrupted_ns(), share).map(milliseconds);
        let manifest = self.session.manifest().ok().flatten();
        let absent = manifest.iter().flat_map(|manifest| &manifest.targets);
        let absent = absent.filter(|target| target.outcome != Outcome::Captured).map(|target| Absent {
            host: host_of(target).into(),
            outcome: target.outcome,
            message: target.message.clone().unwrap_or_default(),
        });
        let targets = targets(&self.session);
        let rows = analysis.grid.rows.iter().zip(&analysis.roles);
        let compared: BTreeMap<_, _> = rows.map(|(row, role)| (row.host, (&row.steps, *role))).collect();
        let host = |(index, host): (usize, &Host)| {
            let (steps, role) = compared.get(&index).copied().unzip();
            let typical = match steps.filter(|steps| !steps.is_empty()) {
                Some(steps) => typical_step(steps, pace),
                None => {
                    let own = &host.summary.steps;
                    typical_step(&own.iter().collect::<Vec<_>>(), &Pace::of(own))
                }
            };
            HostReport::new(host, role, typical, targets.get(host.name.as_str()).copied())
        };
        // A job may mark its steps on one host only.
        let stepping = summary().filter(|summary| summary.source.is_some());
        let named = stepping.min_by_key(|summary| summary.marker_name().is_none());
        let mut report = Report {
            format: Report::FORMAT,
            session: self.session.path().into(),
            finding: analysis.line.clone(),
            verdict: analysis.verdict,
            findings: Some(analysis.findings.clone()),
            device: summary().map(Summary::device).max().unwrap_or(Device::Cpu),
            step_source: named.map(Summary::source),
            step_name: named.and_then(Summary::loop_name).map(String::from),
            runs_per_step: named.map(|summary| summary.loop_stats().runs_per_step).filter(|runs| *runs > 0),
            step_time_ms: pace.step_ns.map(milliseconds),
            step_time_p10_ms: period(0.1),
            step_time_p90_ms: period(0.9),
            compared_steps: analysis.grid.numbers.clone(),
            step_periods_ms: pace.periods_ns.iter().copied().map(milliseconds).collect(),
            interrupted_steps: (0..pace.interrupted.len()).filter(|step| pace.interrupted[*step]).collect(),
            straggler: analysis.stragglers.first().cloned(),
            stragglers: analysis.stragglers.clone(),
            slow_slices: analysis.slow_slices.clone(),
            hosts: self.hosts.iter().enumerate().map(host).collect(),
            top_ops: top_ops(&self.hosts),
            step_costs: step_costs(&self.hosts),
            absent: absent.collect(),
            unreadable: self.unreadable.clone(),
            notes: Vec::new(),
        };
        report.notes = crate::notes::of(self, analysis, &report);
        report
    }
}

/// A host's step time, and its compute, wait and rest.
fn typical_step(steps: &[&Step], pace: &Pace) -> Option<[f64; 4]> {
    let ordinary = || steps.iter().zip(&pace.ordinary).filter(|(_, is)| **is).map(|(step, _)| *step);
    let periods = || ordinary().map(|step| step.period_ns as f64);
    let (step_ns, range) = match pace.has_rhythm {
        true => (pace.step_ns?, 0.0..=f64::MAX),
        false if ordinary().count() < 4 => (median(periods())?, 0.0..=f64::MAX),
        false => (median(periods())?, quantile(periods(), 0.25)?..=quantile(periods(), 0.75)?),
    };
    let middle = || ordinary().filter(|step| range.contains(&(step.period_ns as f64)));
    let part = |part: fn(&Step) -> u64| mean(middle().map(|step| part(step) as f64));
    let scale = step_ns / part(|step| step.period_ns)?.max(1.0);
    let parts = [part(|step| step.compute_ns)?, part(|step| step.wait_ns)?, part(Step::rest_ns)?]
        .map(|ns| ns * scale);
    Some([step_ns, parts[0], parts[1], parts[2]])
}

impl HostReport {
    fn new(
        host: &Host,
        role: Option<usize>,
        typical: Option<[f64; 4]>,
        target: Option<&TargetResult>,
    ) -> Self {
        let summary = &host.summary;
        let part = |index: usize| typical.map(|parts| milliseconds(parts[index]));
        let warnings = target.iter().flat_map(|target| &target.warnings).chain(&summary.warnings);
        Self {
            host: host.name.clone(),
            rank: host.rank,
            slice: host.slice,
            role,
            steps: summary.step_count,
            step_time_ms: part(0),
            compute_ms: part(1),
            collective_wait_ms: part(2),
            other_ms: part(3),
            collective_total_ms: summary.collective_ns.map(|ns| milliseconds(ns as f64)),
            events: summary.events,
            clock_offset_us: target.and_then(|target| target.clock_offset_us),
            clock_uncertainty_us: target.and_then(|target| target.clock_uncertainty_us),
            start_delay_us: target.and_then(|target| target.start_delay_us),
            warnings: warnings.cloned().collect(),
        }
    }

    /// The time per step outside collectives.
    pub fn busy_ms(&self) -> Option<f64> {
        Some(self.compute_ms? + self.other_ms?)
    }
}

fn top_ops(hosts: &[Host]) -> Vec<TopOp> {
    let mut totals = BTreeMap::<_, (u128, u64)>::new();
    for op in hosts.iter().flat_map(|host| &host.summary.ops) {
        let (ps, occurrences) = totals.entry((&op.name, &op.module, op.program)).or_default();
        *ps += u128::from(op.self_ps);
        *occurrences += op.occurrences;
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|(_, (ps, _))| Reverse(*ps));
    let top = totals.into_iter().take(MAX_OPS).map(|((name, module, _), (ps, occurrences))| TopOp {
        name: name.clone(),
        module: module.clone(),
        self_time_us: (ps as f64 / 1e3).round() / 1e3,
        occurrences,
    });
    top.collect()
}

fn step_costs(hosts: &[Host]) -> Vec<StepCost> {
    let stepping = hosts.iter().filter(|host| !host.summary.steps.is_empty()).count();
    let mut means = BTreeMap::<_, [f64; 2]>::new();
    for cost in hosts.iter().flat_map(|host| &host.summary.costs) {
        let [all, idle] = means.entry((cost.category(), &cost.name)).or_default();
        *all += cost.ns_per_step as f64 / stepping.max(1) as f64;
        *idle += cost.idle_ns_per_step as f64 / stepping.max(1) as f64;
    }
    let cost = |((category, name), [ns, idle_ns]): ((CostCategory, &String), [f64; 2])| StepCost {
        name: name.clone(),
        category,
        ms_per_step: milliseconds(ns),
        idle_ms_per_step: Some(milliseconds(idle_ns)),
    };
    let mut costs: Vec<_> = means.into_iter().map(cost).collect();
    costs.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    costs.truncate(MAX_COSTS);
    costs
}
