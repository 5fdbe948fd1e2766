//! Everything that is known of a session, as `report --json` prints it and `compare` reads it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use sliceprof_core::{Outcome, TargetResult};

use crate::analysis::{Analysis, Straggler, Verdict};
use crate::recording::{host_of, targets};
use crate::statistics::{mean, median, quantile};
use crate::summary::{Device, Facts, Place, Step, StepSource};
use crate::words::{clip, milliseconds, some_of, time};
use crate::{Host, Recording, Unreadable};

const MOST_OPS: usize = 50;
const MOST_COSTS: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) format: u32,
    pub(crate) session: String,
    pub(crate) finding: String,
    pub(crate) verdict: Verdict,
    pub(crate) device: Device,
    pub(crate) step_source: Option<StepSource>,
    /// The median length of a step's marker.
    pub(crate) step_time_ms: Option<f64>,
    pub(crate) step_time_p10_ms: Option<f64>,
    pub(crate) step_time_p90_ms: Option<f64>,
    /// The steps that every compared host holds whole.
    pub(crate) compared_steps: Vec<i64>,
    /// The time from each step's end to the next one's, which includes what lies between markers.
    pub(crate) step_periods_ms: Vec<f64>,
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

/// Times are per step: the median for the step itself, and means, which add up, for its parts.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HostReport {
    pub host: String,
    pub rank: Option<u32>,
    pub slice: Option<u32>,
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
    pub place: Place,
    pub ms_per_step: f64,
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
        self.report_of(&Analysis::of(&self.hosts, &self.shifts_ns))
    }

    pub(crate) fn report_of(&self, analysis: &Analysis) -> Report {
        let facts = || self.hosts.iter().map(|host| &host.summary.facts);
        let length = |share| quantile(analysis.lengths_ns.iter().copied(), share).map(milliseconds);
        let manifest = self.session.manifest().ok().flatten();
        let absent = manifest.iter().flat_map(|manifest| &manifest.targets);
        let absent = absent.filter(|target| target.outcome != Outcome::Captured).map(|target| Absent {
            host: host_of(target).into(),
            outcome: target.outcome,
            message: target.message.clone().unwrap_or_default(),
        });
        let targets = targets(&self.session);
        let compared: BTreeMap<_, _> = analysis.grid.rows.iter().map(|row| (row.host, &row.steps)).collect();
        let host = |(index, host): (usize, &Host)| {
            let own: Vec<_> = host.summary.facts.steps.iter().collect();
            let steps = compared.get(&index).copied().filter(|steps| !steps.is_empty()).unwrap_or(&own);
            HostReport::new(host, steps, targets.get(host.name.as_str()).copied())
        };
        let mut report = Report {
            format: Report::FORMAT,
            session: self.session.path().into(),
            finding: analysis.finding.clone(),
            verdict: analysis.verdict,
            device: facts().map(Facts::device).max().unwrap_or(Device::Cpu),
            step_source: facts().find(|facts| facts.source.is_some()).map(Facts::source),
            step_time_ms: length(0.5),
            step_time_p10_ms: length(0.1),
            step_time_p90_ms: length(0.9),
            compared_steps: analysis.grid.numbers.clone(),
            step_periods_ms: analysis.periods_ns.iter().copied().map(milliseconds).collect(),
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
        report.notes = self.notes(analysis, &report);
        report
    }

    /// What is missing, and what that means for the figures.
    fn notes(&self, analysis: &Analysis, report: &Report) -> Vec<String> {
        let mut notes = Vec::new();
        let mut note = |applies: &dyn Fn(usize, &Facts) -> bool, what: &str| {
            let hosts =
                self.hosts.iter().enumerate().filter(|(index, host)| applies(*index, &host.summary.facts));
            let names: Vec<_> = hosts.map(|(_, host)| host.name.as_str()).collect();
            if !names.is_empty() {
                notes.push(format!("{}: {what}.", some_of(&names)));
            }
        };
        let compared: HashSet<_> = analysis.grid.rows.iter().map(|row| row.host).collect();
        let manifest = self.session.manifest();
        note(
            &|_, facts| facts.steps.is_empty(),
            "no whole step in the trace; mark steps with StepTraceAnnotation",
        );
        note(
            &|host, facts| !facts.steps.is_empty() && !compared.contains(&host),
            "not compared, for want of the collectives or the steps that the other hosts recorded",
        );
        note(
            &|_, facts| {
                facts.collective_ns.is_some()
                    && facts.steps.last().is_some_and(|step| step.begin_ns() >= facts.ops_until_ns)
            },
            "device events stop before the last step, and later steps are not compared; capture a shorter window",
        );
        note(
            &|_, facts| facts.step_count > facts.steps.len() as u64,
            "per-step figures rest on a sample of the steps; op totals count every event",
        );
        note(
            &|_, facts| facts.hostname.is_none(),
            "no host name in the trace, so the file's name stands for it",
        );
        note(
            &|_, facts| facts.start_time_ns.is_none() && matches!(manifest, Ok(None)),
            "no start time in the trace, so it is taken to begin with the earliest host",
        );

        if let Err(error) = manifest {
            notes.push(format!(
                "{}. The traces are taken to be on one clock already.",
                clip(&error.to_string(), 400)
            ));
        }
        if report.step_source == Some(StepSource::ProgramRuns) {
            notes
                .push("There are no step markers: each run of the main XLA program counts as a step.".into());
        }
        if analysis.grid.by_time && compared.len() > 1 {
            notes.push("Steps carry no shared numbers, so they were matched by when they ended.".into());
        }
        if let (Some(length), Some(period)) =
            (report.step_time_ms, median(report.step_periods_ms.iter().copied()))
            && period > 1.05 * length
        {
            notes.push(format!(
                "Another {} passes between one step and the next.",
                time((period - length) * 1e6)
            ));
        }
        if report.top_ops.is_empty() {
            notes.push("The traces name no XLA ops.".into());
        }
        if !report.absent.is_empty() || !report.unreadable.is_empty() {
            notes.push(
                "Some hosts have no readable trace, and a slow one among them would not be seen.".into(),
            );
        }
        notes
    }
}

impl HostReport {
    fn new(host: &Host, steps: &[&Step], target: Option<&TargetResult>) -> Self {
        let facts = &host.summary.facts;
        let average =
            |part: fn(&Step) -> u64| mean(steps.iter().map(|step| part(step) as f64)).map(milliseconds);
        let warnings = target.iter().flat_map(|target| &target.warnings).chain(&facts.warnings);
        Self {
            host: host.name.clone(),
            rank: target.map(|target| target.rank),
            slice: host.slice,
            steps: facts.step_count,
            step_time_ms: median(steps.iter().map(|step| step.length_ns as f64)).map(milliseconds),
            compute_ms: average(|step| step.compute_ns),
            collective_wait_ms: average(|step| step.wait_ns),
            other_ms: average(|step| step.busy_ns().saturating_sub(step.compute_ns)),
            collective_total_ms: facts.collective_ns.map(|ns| milliseconds(ns as f64)),
            events: facts.events,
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
    for op in hosts.iter().flat_map(|host| &host.summary.facts.ops) {
        let (ps, occurrences) = totals.entry((&op.name, &op.module, op.program)).or_default();
        *ps += u128::from(op.self_ps);
        *occurrences += op.occurrences;
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|(_, (ps, _))| Reverse(*ps));
    let top = totals.into_iter().take(MOST_OPS).map(|((name, module, _), (ps, occurrences))| TopOp {
        name: name.clone(),
        module: module.clone(),
        self_time_us: (ps as f64 / 1e3).round() / 1e3,
        occurrences,
    });
    top.collect()
}

fn step_costs(hosts: &[Host]) -> Vec<StepCost> {
    let stepping = hosts.iter().filter(|host| !host.summary.facts.steps.is_empty()).count();
    let mut means = BTreeMap::<_, f64>::new();
    for cost in hosts.iter().flat_map(|host| &host.summary.facts.costs) {
        *means.entry((cost.place(), &cost.name)).or_default() += cost.ns_per_step as f64 / stepping as f64;
    }
    let cost = |((place, name), ns): ((Place, &String), f64)| StepCost {
        name: name.clone(),
        place,
        ms_per_step: milliseconds(ns),
    };
    let mut costs: Vec<_> = means.into_iter().map(cost).collect();
    costs.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    costs.truncate(MOST_COSTS);
    costs
}
