//! The report as one page that needs no network. Only the heat map needs a script.

mod timeline;

use std::collections::HashSet;

use serde_json::json;
use timeline::{Block, SAMPLES, Timeline};

use crate::analysis::{Analysis, Verdict};
use crate::report::HostReport;
use crate::statistics::median;
use crate::summary::Place;
use crate::summary::scan::Role;
use crate::words::{cell, count, time};
use crate::{Recording, Report};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const MOST_OPS: usize = 12;

impl Recording {
    /// Reads a few of the traces a second time, to draw a step of theirs.
    pub async fn html(&self) -> String {
        let analysis = self.analysis();
        let report = self.report_of(&analysis);
        let slow: HashSet<_> = report.stragglers.iter().map(|slow| slow.host.as_str()).collect();
        let timeline = timeline::read(self, &analysis).await;
        let body = [
            headline(&report),
            self.heat_map(&analysis, &slow),
            timeline.map(|timeline| self.timeline(&timeline, &slow)).unwrap_or_default(),
            hosts(&report, &slow),
            ops(&report),
        ];
        format!(
            r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>sliceprof: {}</title>
<style>{STYLE}</style></head>
<body><main>{}</main>
<script>{SCRIPT}</script></body></html>
"#,
            escape(session_name(&report)),
            body.join("\n")
        )
    }

    fn heat_map(&self, analysis: &Analysis, slow: &HashSet<&str>) -> String {
        let Some(period) =
            median(analysis.pace.periods_ns.iter().copied()).filter(|_| !analysis.excess_ns.is_empty())
        else {
            return String::new();
        };
        let rows = analysis.grid.rows.iter().zip(&analysis.excess_ns).map(|(row, excess)| {
            let host = &self.hosts[row.host];
            let per_mille: Vec<_> = excess.iter().map(|ns| (1000.0 * ns / period).round() as u32).collect();
            json!({"name": host.name, "slice": host.slice, "slow": slow.contains(host.name.as_str()), "late": per_mille})
        });
        let data = json!({"periodMs": period / 1e6, "steps": analysis.grid.numbers, "hosts": rows.collect::<Vec<_>>()});
        format!(
            r#"<section><header><h2>Who is late, step by step</h2>
<p>Time a host spent outside collectives, beyond what its peers needed. <span id="heat-hint"></span></p>
<div class="legend">on pace <i class="ramp"></i> <span id="heat-top"></span></div></header>
<div id="heat" class="chart"><div id="heat-names"></div><canvas role="img" aria-label="Lateness by host and step"></canvas><div id="heat-steps" class="axis"></div></div>
<div id="tip" hidden></div><script type="application/json" id="heat-data">{}</script></section>"#,
            // No name can close the element that holds it.
            data.to_string().replace('<', "\\u003c")
        )
    }

    fn timeline(&self, timeline: &Timeline, slow: &HashSet<&str>) -> String {
        let block = |block: &Block| {
            let class = match block.role {
                Role::Collective | Role::Barrier => "wait",
                Role::Compute | Role::Program => "compute",
                Role::Host | Role::Callback => "other",
            };
            let [left, width] =
                [block.first, block.samples].map(|samples| 100.0 * samples as f64 / SAMPLES as f64);
            let label =
                format!("{} <b>{}</b>", escape(&block.name), time(width / 100.0 * timeline.length_ns as f64));
            let title = label.replace("<b>", "").replace("</b>", "");
            let label = if width > 6.0 { &label } else { "" };
            format!(
                r#"<i class="{class}" style="left:{left:.1}%;width:{width:.1}%" title="{title}">{label}</i>"#
            )
        };
        let rows = each(&timeline.hosts, |(host, lanes)| {
            let name = self.hosts[*host].name.as_str();
            let lanes = [&lanes.thread, &lanes.device].into_iter().filter(|lane| !lane.is_empty());
            let lanes = each(lanes, |lane| format!(r#"<div class="lane">{}</div>"#, each(lane, block)));
            let class = if slow.contains(name) { " slow" } else { "" };
            format!(
                r#"<div class="name{class}" title="{0}"><bdi>{0}</bdi></div><div class="lanes">{lanes}</div>"#,
                escape(name)
            )
        });
        let ticks = each(0..=4, |tick| {
            format!("<span>{}</span>", time(timeline.length_ns as f64 * f64::from(tick) / 4.0))
        });
        let clock = if timeline.ends_aligned {
            "lined up by its end, as their clocks disagree"
        } else {
            "on one clock"
        };
        let of_all = if timeline.hosts.len() < self.hosts.len() {
            format!(" of {}", self.hosts.len())
        } else {
            String::new()
        };
        format!(
            r#"<section id="timeline"><header><h2>A typical step</h2>
<p>Step {} on {}{of_all} hosts, {clock}: the training thread above, the device below.</p>{}</header>
<div class="chart">{rows}<div class="axis">{ticks}</div></div></section>"#,
            timeline.step,
            timeline.hosts.len(),
            legend("host"),
        )
    }
}

fn headline(report: &Report) -> String {
    let (class, verdict) = match report.verdict {
        Verdict::Straggler => ("straggler", count(report.stragglers.len(), "slow host")),
        Verdict::Stalled => ("straggler", "Stalled".into()),
        Verdict::Bottleneck => ("straggler", "Bottleneck".into()),
        Verdict::Healthy => ("healthy", "Healthy".into()),
        Verdict::Inconclusive => ("inconclusive", "Too little evidence".into()),
    };
    let mut figures = Vec::new();
    if report.step_time_ms.is_some() {
        let spread = format!(
            "median step · p10 {}, p90 {}",
            cell(report.step_time_p10_ms),
            cell(report.step_time_p90_ms)
        );
        figures.push((cell(report.step_time_ms), spread));
    }
    if let Some(worst) = &report.straggler {
        figures.push((cell(Some(worst.lost_ms_per_step)), "lost per step".into()));
    }
    let expected = report.hosts.len() + report.absent.len() + report.unreadable.len();
    figures.push((
        format!("{} of {expected}", report.hosts.len()),
        format!("{:?}", report.device).to_uppercase() + " hosts read",
    ));
    figures.push((report.compared_steps.len().to_string(), "steps compared".into()));
    format!(
        r#"<nav><b>sliceprof</b><span title="{}">{}</span></nav>
<section class="finding {class}"><span class="verdict">{verdict}</span><h1>{}</h1><dl>{}</dl><ul>{}</ul></section>"#,
        escape(&report.session),
        escape(session_name(report)),
        escape(&report.finding),
        each(figures, |(figure, label)| format!("<div><dt>{label}</dt><dd>{figure}</dd></div>")),
        each(&report.notes, |note| format!("<li>{}</li>", escape(note))),
    )
}

fn hosts(report: &Report, slow: &HashSet<&str>) -> String {
    let failed = |host: &str, outcome: &str, message: &str| {
        let (host, message) = (escape(host), escape(message));
        format!(
            r#"<tr><th>{host}</th><td><span class="tag bad">{outcome}</span></td><td colspan="8" class="message">{message}</td></tr>"#
        )
    };
    let parts = |host: &HostReport| {
        [host.compute_ms, host.collective_wait_ms, host.other_ms].map(|ms| ms.unwrap_or(0.0))
    };
    let longest = report.hosts.iter().map(|host| parts(host).iter().sum()).fold(f64::MIN_POSITIVE, f64::max);
    let row = |host: &HostReport| {
        let [compute, wait, other] = parts(host).map(|ms| 100.0 * ms / longest);
        let bar = each([("other", other), ("compute", compute), ("wait", wait)], |(class, width)| {
            format!(r#"<i class="{class}" style="width:{width:.1}%"></i>"#)
        });
        let micros =
            |us: i64| if us.unsigned_abs() < 1000 { format!("{us} µs") } else { time(us as f64 * 1e3) };
        let offset = host.clock_offset_us.map_or("-".into(), |offset| {
            micros(offset)
                + &host.clock_uncertainty_us.map(|error| format!(" ± {}", micros(error))).unwrap_or_default()
        });
        let times = [host.step_time_ms, host.other_ms, host.compute_ms, host.collective_wait_ms].map(cell);
        let cause = report.stragglers.iter().find(|slow| slow.host == host.host).map(|slow| {
            format!(
                r#" <span class="tag bad" title="{}">+{}</span>"#,
                escape(&slow.cause),
                cell(Some(slow.lost_ms_per_step))
            )
        });
        format!(
            r#"<tr><th>{}{}</th><td><span class="tag">captured</span>{}</td><td class="bar"><div>{bar}</div></td><td>{}</td>{}<td>{offset}</td><td>{}</td></tr>"#,
            escape(&host.host),
            each(&host.warnings, |warning| format!("<small>{}</small>", escape(warning))),
            cause.unwrap_or_default(),
            host.steps,
            each(times, |time| format!("<td>{time}</td>")),
            host.start_delay_us.map_or("-".into(), micros),
        )
    };
    let (slow, healthy): (Vec<_>, Vec<_>) =
        report.hosts.iter().partition(|host| slow.contains(host.host.as_str()));
    let rows = [
        each(slow, row),
        each(&report.unreadable, |file| failed(&file.host, "unreadable", &file.error)),
        each(&report.absent, |host| failed(&host.host, &host.outcome.to_string(), &host.message)),
        each(healthy, row),
    ];
    let filter = if report.hosts.len() > 16 {
        r#"<input type="search" id="filter" placeholder="Find a host" aria-label="Find a host">"#
    } else {
        ""
    };
    format!(
        r#"<section id="hosts"><header><h2>Hosts</h2><p>Per step, slow and missing hosts first. {filter}</p>{}</header>
<div class="scroll"><table><thead><tr><th>Host</th><th>Outcome</th><th></th><th>Steps</th><th>Step</th><th>Other</th><th>Compute</th><th>Wait</th><th>Clock offset</th><th>Start delay</th></tr></thead>
<tbody>{}</tbody></table></div></section>"#,
        legend("other"),
        rows.concat()
    )
}

fn ops(report: &Report) -> String {
    let Some(largest) = report.top_ops.first() else { return String::new() };
    let rows = each(report.top_ops.iter().take(MOST_OPS), |op| {
        let waits =
            report.step_costs.iter().any(|cost| cost.place == Place::Collective && cost.name == op.name);
        let class = if waits { "wait" } else { "compute" };
        format!(
            r#"<tr><th>{}</th><td>{}</td><td class="bar"><div><i class="{class}" style="width:{:.1}%"></i></div></td><td>{}</td><td>{}</td></tr>"#,
            escape(&op.name),
            escape(&op.module),
            100.0 * op.self_time_us / largest.self_time_us.max(f64::MIN_POSITIVE),
            time(op.self_time_us * 1e3),
            op.occurrences
        )
    });
    format!(
        r#"<section id="ops"><header><h2>Top ops</h2><p>Summed over every host and device.</p></header>
<div class="scroll"><table><thead><tr><th>Op</th><th>Module</th><th></th><th>Self time</th><th>Count</th></tr></thead><tbody>{rows}</tbody></table></div></section>"#
    )
}

fn legend(other: &str) -> String {
    format!(
        r#"<div class="legend"><i class="other"></i>{other} <i class="compute"></i>compute <i class="wait"></i>collective wait</div>"#
    )
}

fn session_name(report: &Report) -> &str {
    report.session.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

fn each<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

/// For text, and for attributes in double quotes.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
