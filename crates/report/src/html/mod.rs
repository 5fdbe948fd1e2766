//! The report as one page that needs no network. Only the heat map and the timeline need a script.
//!
//! `data` is what the script draws from, `timeline` reads the events for it, and `table` fills the
//! templates' rows.

mod data;
mod lane;
mod plan;
mod table;
mod timeline;

use std::io::{self, BufWriter, Write};

use askama::Template;
use sliceprof_core::statistics::mean;
use sliceprof_trace::summary::CostCategory;

use self::plan::Plan;
use self::table::{HostTable, Part, title};
use crate::analysis::{Analysis, Finding, FindingKind, Verdict};
use crate::report::TopOp;
use crate::words::{cell, count, percent, time};
use crate::{Report, SessionSummary};

const MAX_OPS: usize = 12;

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    name: &'a str,
    report: &'a Report,
    /// A class, and its words.
    verdict: (String, String),
    findings: Vec<FindingItem<'a>>,
    /// Each with its label.
    figures: Vec<(String, String)>,
    split: Option<[Part; 3]>,
    has_steps: bool,
    table: HostTable<'a>,
    ops: Vec<(&'a TopOp, Part)>,
    data: data::Data<'a>,
}

struct FindingItem<'a> {
    title: &'static str,
    share: String,
    lost: Option<String>,
    summary: &'a String,
    advice: &'a str,
    step: Option<i64>,
}

impl SessionSummary {
    /// Reads traces a second time, to draw steps of theirs.
    pub async fn write_html(&self, out: impl Write) -> io::Result<()> {
        let analysis = &self.analysis();
        let report = &self.report_of(analysis);
        let plan = Plan::new(self, analysis);
        let top_ops = &report.top_ops[..report.top_ops.len().min(MAX_OPS)];
        let timelines = timeline::read(self, analysis, &plan, top_ops).await;
        let op = |op: &TopOp| {
            let costs = report.step_costs.iter().filter(|cost| cost.category == CostCategory::Collective);
            let mut collectives = timelines.collectives.iter().chain(costs.map(|cost| &cost.name));
            let class = if collectives.any(|name| *name == op.name) { "wait" } else { "compute" };
            Part::new(class, op.self_time_us / 1e3, top_ops[0].self_time_us / 1e3)
        };
        let page = Page {
            name: report.session.trim_end_matches('/').rsplit('/').next().unwrap_or_default(),
            report,
            verdict: verdict(report, analysis.findings.len()),
            findings: analysis.findings.iter().map(|finding| FindingItem::new(finding, analysis)).collect(),
            figures: figures(report),
            split: split(report, analysis),
            has_steps: !plan.columns.is_empty(),
            table: HostTable::new(report, analysis),
            ops: top_ops.iter().map(|top| (top, op(top))).collect(),
            data: data::collect(self, analysis, &plan, timelines),
        };
        let mut out = BufWriter::new(out);
        page.write_into(&mut out)?;
        out.flush()
    }
}

impl<'a> FindingItem<'a> {
    fn new(finding: &'a Finding, analysis: &Analysis) -> Self {
        let is_per_step = finding.kind != FindingKind::Hang && finding.lost_ms_per_step > 0.0;
        Self {
            title: title(finding.kind),
            share: percent(finding.share),
            lost: is_per_step.then(|| time(finding.lost_ms_per_step * 1e6)),
            summary: &finding.summary,
            advice: &finding.advice,
            step: plan::column_of(finding, analysis).map(|column| analysis.grid.numbers[column]),
        }
    }
}

fn verdict(report: &Report, findings: usize) -> (String, String) {
    let name = format!("{:?}", report.verdict);
    let words = if report.verdict == Verdict::Inconclusive { "Too little evidence" } else { &name };
    let several = if findings > 1 { format!(" · {}", count(findings, "finding")) } else { String::new() };
    (name.to_lowercase(), format!("{words}{several}"))
}

fn figures(report: &Report) -> Vec<(String, String)> {
    let mut figures = Vec::new();
    if report.step_time_ms.is_some() {
        let [low, high] = [report.step_time_p10_ms, report.step_time_p90_ms].map(cell);
        figures.push((cell(report.step_time_ms), format!("step · p10 {low}, p90 {high}")));
    }
    let (expected, device) = (report.expected_hosts(), report.device);
    figures.push((format!("{} of {expected}", report.hosts.len()), format!("{device} hosts read")));
    figures.push((report.compared_steps.len().to_string(), "steps".into()));
    figures
}

/// Where the step's time goes, on the mean of the hosts that were compared.
fn split(report: &Report, analysis: &Analysis) -> Option<[Part; 3]> {
    let hosts = || analysis.grid.rows.iter().filter_map(|row| report.hosts[row.host].parts_ms());
    let [compute, wait, other] = [0, 1, 2].map(|part| mean(hosts().map(|parts| parts[part])));
    let parts = [compute?, wait?, other?];
    Some(Part::stack(parts, parts.iter().sum()))
}
