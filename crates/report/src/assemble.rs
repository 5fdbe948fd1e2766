//! Makes a [`Report`] of a session's summaries and their analysis.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use sliceprof_core::statistics::{mean, median, quantile};
use sliceprof_core::{Outcome, TargetResult};
use sliceprof_trace::summary::{CostCategory, Cutoffs, Device, Step, Summary};

use crate::analysis::Analysis;
use crate::report::{Absent, HostReport, Report, StepCost, TopOp};
use crate::session::{host_of, manifest, targets};
use crate::step_times::StepTimes;
use crate::words::milliseconds;
use crate::{Host, SessionSummary};

const MAX_OPS: usize = 50;

impl SessionSummary {
    pub fn report(&self) -> Report {
        self.report_of(&self.analysis())
    }

    pub(crate) fn report_of(&self, analysis: &Analysis) -> Report {
        let summaries = || self.hosts.iter().map(|host| &host.summary);
        let times = &analysis.grid.times;
        let period = |share| quantile(times.uninterrupted_ns(), share).map(milliseconds);
        let manifest = manifest(&self.session);
        let absent = manifest.iter().flat_map(|manifest| &manifest.targets);
        let absent = absent.filter(|target| target.outcome != Outcome::Captured).map(|target| Absent {
            host: host_of(target).into(),
            outcome: target.outcome,
            message: target.message.clone().unwrap_or_default(),
        });
        let targets = targets(&self.session);
        let host = |(index, host): (usize, &Host)| {
            let (steps, role) = analysis
                .grid
                .row_of(index)
                .map(|row| (&analysis.grid.rows[row].steps, analysis.roles[row]))
                .unzip();
            let typical = match steps.filter(|steps| !steps.is_empty()) {
                Some(steps) => typical_step(steps, times),
                None => {
                    let own = &host.summary.steps;
                    typical_step(&own.iter().collect::<Vec<_>>(), &StepTimes::of(own))
                }
            };
            HostReport::new(host, role, typical, targets.get(host.name.as_str()).copied())
        };
        // A job may mark its steps on one host only.
        let stepping = summaries().filter(|summary| summary.source.is_some());
        let named = stepping.min_by_key(|summary| summary.marker_name().is_none());
        let mut report = Report {
            format: Report::FORMAT,
            session: self.session.path().into(),
            finding: analysis.line.clone(),
            verdict: analysis.verdict,
            findings: Some(analysis.findings.clone()),
            device: summaries().map(Summary::device).max().unwrap_or(Device::Cpu),
            step_source: named.map(Summary::source),
            step_name: named.and_then(Summary::loop_name).map(String::from),
            runs_per_step: named.map(|summary| summary.loop_stats().runs_per_step).filter(|runs| *runs > 0),
            step_time_ms: times.step_ns.map(milliseconds),
            step_time_p10_ms: period(0.1),
            step_time_p90_ms: period(0.9),
            compared_steps: analysis.grid.numbers.clone(),
            step_periods_ms: times.periods_ns.iter().copied().map(milliseconds).collect(),
            interrupted_steps: (0..times.interrupted.len()).filter(|step| times.interrupted[*step]).collect(),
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
fn typical_step(steps: &[&Step], times: &StepTimes) -> Option<[f64; 4]> {
    let ordinary = || steps.iter().zip(&times.ordinary).filter(|(_, is)| **is).map(|(step, _)| *step);
    let periods = || ordinary().map(|step| step.period_ns as f64);
    let (step_ns, range) = match times.has_cycle {
        true => (times.step_ns?, 0.0..=f64::MAX),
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
}

fn top_ops(hosts: &[Host]) -> Vec<TopOp> {
    let mut totals = BTreeMap::<_, (u128, u64)>::new();
    for ops in hosts.iter().map(|host| &host.summary.ops) {
        // On a CPU or GPU each process numbers its programs itself, so namesakes are matched by their order.
        let programs: BTreeSet<_> = ops.iter().map(|op| (&op.module, op.program)).collect();
        for op in ops {
            let nth = programs.range((&op.module, 0)..(&op.module, op.program)).count();
            let (ps, occurrences) = totals.entry((&op.name, &op.module, nth)).or_default();
            *ps += u128::from(op.self_ps);
            *occurrences += op.occurrences;
        }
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
    let stepping = hosts.iter().filter(|host| !host.summary.steps.is_empty()).count().max(1);
    let cutoffs = Cutoffs::typical(hosts.iter().map(|host| &host.summary.costs[..]));
    let mut sums = BTreeMap::<_, (usize, f64, f64)>::new();
    for cost in hosts.iter().flat_map(|host| &host.summary.costs) {
        let (listed, ns, idle_ns) = sums.entry((cost.category(), &cost.name)).or_default();
        *listed += 1;
        *ns += cost.ns_per_step as f64;
        *idle_ns += cost.idle_ns_per_step as f64;
    }
    let cost = |((category, name), (listed, ns, idle_ns)): ((CostCategory, &String), (usize, f64, f64))| {
        // A host that does not list a small cost may have it all the same.
        let known = if cutoffs.may_hide(category, ns / listed as f64) { listed } else { stepping } as f64;
        StepCost {
            name: name.clone(),
            category,
            ms_per_step: milliseconds(ns / known),
            idle_ms_per_step: Some(milliseconds(idle_ns / known)),
        }
    };
    let mut costs: Vec<_> = sums.into_iter().map(cost).collect();
    costs.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    costs.truncate(StepCost::MOST);
    costs
}
