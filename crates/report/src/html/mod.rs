//! The report as one page that needs no network. Only its three charts need a script.
//!
//! `data` is what the script draws from, `timeline` reads the events for it, and `table` fills the
//! templates' rows.

mod data;
mod flame;
mod gaps;
mod lane;
mod plan;
mod table;
mod timeline;

use std::io::{self, BufWriter, Write};

use askama::Template;
use sliceprof_core::statistics::mean;

use self::plan::Plan;
use self::table::{HostTable, Part, title};
use crate::analysis::{Analysis, Finding, Verdict};
use crate::profile::TopOp;
use crate::words::{cell, count, percent, place, session_name, time};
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
    split: Option<Vec<Part>>,
    has_steps: bool,
    table: HostTable<'a>,
    /// Each with its bar, and where it comes from.
    ops: Vec<(&'a TopOp, Part, String)>,
    /// Whether the hosts come before the model.
    has_culprit: bool,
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
        let timelines = timeline::read(self, analysis, &plan).await;
        let gaps = gaps::of(self, analysis, report);
        let ops = top_ops.iter().map(|op| {
            let bar =
                Part::new(flame::class(op.resource), op.self_time_us / 1e3, top_ops[0].self_time_us / 1e3);
            (op, bar, place(op.scope.as_deref(), op.source.as_deref()).unwrap_or_default())
        });
        let page = Page {
            name: session_name(&report.session),
            report,
            verdict: verdict(report, analysis.findings.len()),
            findings: analysis.findings.iter().map(|finding| FindingItem::new(finding, analysis)).collect(),
            figures: figures(report),
            split: split(report, analysis),
            has_steps: !plan.columns.is_empty(),
            table: HostTable::new(report, analysis, &gaps),
            ops: ops.collect(),
            has_culprit: report.advice_on_bound().is_none(),
            data: data::collect(self, analysis, report, &gaps, &plan, timelines),
        };
        let mut out = BufWriter::new(out);
        page.write_into(&mut out)?;
        out.flush()
    }
}

impl<'a> FindingItem<'a> {
    fn new(finding: &'a Finding, analysis: &Analysis) -> Self {
        Self {
            title: title(finding.kind),
            share: percent(finding.share),
            lost: (finding.lost_ms_per_step > 0.0).then(|| time(finding.lost_ms_per_step * 1e6)),
            summary: &finding.summary,
            advice: &finding.advice,
            step: plan::column_of(finding, analysis).map(|column| analysis.grid.numbers[column]),
        }
    }
}

fn verdict(report: &Report, findings: usize) -> (String, String) {
    let name = format!("{:?}", report.verdict);
    let words = match report.verdict {
        Verdict::Inconclusive if report.advice_on_bound().is_some() => "One host",
        Verdict::Inconclusive => "Too little evidence",
        _ => &name,
    };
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
    figures.extend(report.flop_rate().map(|(rate, of)| (rate, format!("a device,{of}"))));
    figures.extend(report.memory().map(|(peak, of)| (peak, format!("peak memory{of}"))));
    figures
}

/// Where the step's time goes, on the mean of the hosts that were compared.
fn split(report: &Report, analysis: &Analysis) -> Option<Vec<Part>> {
    let hosts = || analysis.grid.rows.iter().filter_map(|row| report.hosts[row.host].parts_ms());
    let [compute, wait, other] = [0, 1, 2].map(|part| mean(hosts().map(|parts| parts[part])));
    let parts = [compute?, wait?, other?];
    let copy_ms = mean(analysis.grid.rows.iter().filter_map(|row| report.hosts[row.host].copy_ms));
    Some(Part::stack(parts, copy_ms.filter(|_| report.has_copies()), parts.iter().sum()))
}
