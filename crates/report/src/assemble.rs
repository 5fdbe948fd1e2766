//! Makes a [`Report`] of a session's summaries and their analysis.

use std::collections::BTreeMap;

use sliceprof_core::statistics::quantile;
use sliceprof_core::{Outcome, TargetResult};
use sliceprof_trace::summary::{Cost, Cutoffs, Device, Resource, Summary};

use crate::analysis::{Analysis, bound};
use crate::report::{Absent, HostReport, Report, StepCost};
use crate::session::{host_of, manifest, targets};
use crate::step_times::{StepTimes, TypicalStep};
use crate::words::milliseconds;
use crate::{Host, SessionSummary};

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
        let absent = absent
            .filter(|target| target.outcome != Outcome::Captured)
            .map(|target| Absent::new(host_of(target), target));
        let targets = targets(&self.session);
        let host = |(index, host): (usize, &Host)| {
            let (steps, role) = analysis
                .grid
                .row_of(index)
                .map(|row| (&analysis.grid.rows[row].steps, analysis.roles[row]))
                .unzip();
            let typical = match steps.filter(|steps| !steps.is_empty()) {
                Some(steps) => TypicalStep::of(steps, times),
                None => {
                    let own = &host.summary.steps;
                    TypicalStep::of(&own.iter().collect::<Vec<_>>(), &StepTimes::of(own))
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
            bound: analysis.bound.clone(),
            chip: self.profile.chip_use(),
            scopes: self.profile.scopes(),
            collectives: self.profile.collectives(),
            top_ops: self.profile.top_ops(),
            step_costs: step_costs(&self.hosts),
            absent: absent.collect(),
            unreadable: [&self.unreadable[..], &self.set_aside].concat(),
            set_aside: self.set_aside.len(),
            first_device: self.profile.first_device(),
            notes: Vec::new(),
        };
        report.notes = crate::notes::of(self, analysis, &report);
        report
    }
}

impl HostReport {
    fn new(
        host: &Host,
        role: Option<usize>,
        typical: Option<TypicalStep>,
        target: Option<&TargetResult>,
    ) -> Self {
        let summary = &host.summary;
        let part = |part: &dyn Fn(TypicalStep) -> f64| typical.map(|step| milliseconds(part(step)));
        let warnings = target.iter().flat_map(|target| &target.warnings).chain(&summary.warnings);
        Self {
            host: host.name.clone(),
            rank: host.rank,
            slice: host.slice,
            role,
            steps: summary.step_count,
            step_time_ms: part(&|step| step.step_ns),
            compute_ms: part(&|step| step.compute_ns),
            copy_ms: part(&|step| step.compute_ns * bound::part_of_ops(summary, Resource::Copies)),
            collective_wait_ms: part(&|step| step.wait_ns),
            other_ms: part(&|step| step.rest_ns),
            collective_total_ms: summary.collective_ns.map(|ns| milliseconds(ns as f64)),
            peak_memory_bytes: summary.memory.map(|memory| memory.peak_bytes),
            memory_capacity_bytes: summary.memory.and_then(|memory| memory.capacity_bytes),
            events: summary.events,
            clock_offset_us: target.and_then(|target| target.clock_offset_us),
            clock_uncertainty_us: target.and_then(|target| target.clock_uncertainty_us),
            start_delay_us: target.and_then(|target| target.start_delay_us),
            warnings: warnings.cloned().collect(),
        }
    }
}

fn step_costs(hosts: &[Host]) -> Vec<StepCost> {
    let stepping = hosts.iter().filter(|host| !host.summary.steps.is_empty()).count().max(1);
    let cutoffs = Cutoffs::typical(hosts.iter().map(|host| &host.summary.costs[..]));
    let mut sums = BTreeMap::<_, (&Cost, usize, f64, f64)>::new();
    for cost in hosts.iter().flat_map(|host| &host.summary.costs) {
        let (_, listed, ns, idle_ns) =
            sums.entry((cost.category(), &cost.name)).or_insert((cost, 0, 0.0, 0.0));
        *listed += 1;
        *ns += cost.ns_per_step as f64;
        *idle_ns += cost.idle_ns_per_step as f64;
    }
    let cost = |(first, listed, ns, idle_ns): (&Cost, usize, f64, f64)| {
        let category = first.category();
        // A host that does not list a small cost may have it all the same.
        let known = if cutoffs.may_hide(category, ns / listed as f64) { listed } else { stepping } as f64;
        StepCost {
            name: first.name.clone(),
            category,
            scope: first.scope.clone(),
            source: first.source.clone(),
            ms_per_step: milliseconds(ns / known),
            idle_ms_per_step: Some(milliseconds(idle_ns / known)),
        }
    };
    let mut costs: Vec<_> = sums.into_values().map(cost).collect();
    costs.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    costs.truncate(StepCost::MOST);
    costs
}
