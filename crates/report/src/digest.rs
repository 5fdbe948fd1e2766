//! A capture's answer in bounded space, made from summaries alone. A coordinator stores it as `summary.json`.

use serde::Serialize;
use sliceprof_core::steps::Assessment;

use crate::analysis::{Analysis, Hints, Verdict};
use crate::step_times::TypicalStep;
use crate::words::milliseconds;
use crate::{Host, Job};

const MAX_HOSTS: usize = 128;

#[derive(Serialize)]
pub struct Digest {
    pub(crate) format: u32,
    pub(crate) verdict: Verdict,
    pub(crate) findings: Vec<Finding>,
    pub(crate) notes: Vec<String>,
    /// Of traces: those at fault, and then those that wait least for the others.
    pub(crate) hosts: Vec<HostStep>,
    /// Of stacks: the most suspect first.
    pub(crate) groups: Vec<Group>,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    kind: crate::analysis::FindingKind,
    share: f64,
    summary: String,
    advice: String,
}

#[derive(Serialize)]
pub(crate) struct HostStep {
    name: String,
    is_at_fault: bool,
    /// A typical step's compute, wait and rest.
    parts_ms: [f64; 3],
}

#[derive(Serialize)]
pub(crate) struct Group {
    pub title: String,
    pub figures: String,
    pub summary: String,
    pub is_at_fault: bool,
    pub frames: Vec<Frame>,
}

#[derive(Serialize)]
pub(crate) struct Frame {
    pub name: String,
    pub place: String,
    pub is_framework: bool,
}

impl Digest {
    pub const FORMAT: u32 = 1;

    /// Also gives what a capture needs to know of its traces. The hosts come in order of rank.
    pub fn of_traces(hosts: &[Host], job: &Job) -> (Assessment, Self) {
        let analysis = Analysis::of(hosts, job, &Hints::default());
        let steps = analysis.grid.rows.iter().filter_map(|row| {
            let step = TypicalStep::of(&row.steps, &analysis.grid.times)?;
            Some(HostStep {
                name: hosts[row.host].name.clone(),
                is_at_fault: analysis.findings.iter().any(|finding| finding.indexes.contains(&row.host)),
                parts_ms: [step.compute_ns, step.wait_ns, step.rest_ns].map(milliseconds),
            })
        });
        let mut steps = Vec::from_iter(steps);
        steps.sort_by(|a, b| b.is_at_fault.cmp(&a.is_at_fault).then(a.parts_ms[1].total_cmp(&b.parts_ms[1])));
        steps.truncate(MAX_HOSTS);
        let digest =
            Self { hosts: steps, ..Self::new(analysis.verdict, &analysis.findings, analysis.notes.clone()) };
        (analysis.into_assessment(hosts), digest)
    }

    pub(crate) fn new(verdict: Verdict, findings: &[crate::analysis::Finding], notes: Vec<String>) -> Self {
        let findings = findings.iter().map(|finding| Finding {
            kind: finding.kind,
            share: finding.share,
            summary: finding.summary.clone(),
            advice: finding.advice.clone(),
        });
        Self {
            format: Self::FORMAT,
            verdict,
            findings: findings.collect(),
            notes,
            hosts: Vec::new(),
            groups: Vec::new(),
        }
    }
}
