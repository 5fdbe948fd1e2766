//! The report for a terminal.

mod model;

use std::collections::HashMap;
use std::fmt;

use crate::Report;
use crate::analysis::FindingKind;
use crate::report::HostReport;
use crate::table::Table;
use crate::words::{cell, clip, count};

const MAX_HOSTS: usize = 16;

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}\n", self.finding)?;
        self.write_findings(out)?;
        writeln!(out, "Session    {}", clip(&self.session, 400))?;
        if self.step_time_ms.is_some() {
            let [typical, p10, p90] =
                [self.step_time_ms, self.step_time_p10_ms, self.step_time_p90_ms].map(cell);
            let steps = count(self.step_periods_ms.len(), "step");
            let name =
                self.step_name.as_ref().map(|name| format!(" of {}", clip(name, 64))).unwrap_or_default();
            writeln!(out, "Step time  {typical} ({steps}{name}; p10 {p10}, p90 {p90})")?;
        }
        self.write_bounds(out)?;

        if self.stragglers.len() > 1 {
            let rows = self.stragglers.iter().take(MAX_HOSTS).map(|slow| {
                let lost = cell(Some(slow.lost_ms_per_step));
                [slow.host.clone(), lost, slow.slow_steps.to_string(), slow.cause.clone()]
            });
            out.write_str(&Table::new(["SLOW HOST", "LOST PER STEP", "SLOW STEPS", "CAUSE"], rows).text())?;
        }
        self.write_hosts(out)?;
        let tables =
            [model::layers(self), model::collectives(self)].into_iter().chain(model::first_device(self));
        for table in tables.chain([model::ops(self)]) {
            out.write_str(&table.text())?;
        }

        let absent = self.absent.iter().map(ToString::to_string);
        let warned = self
            .hosts
            .iter()
            .flat_map(|host| host.warnings.iter().map(|text| format!("{}: {text}", host.host)));
        let remarks = (self.unreadable.iter().map(ToString::to_string).take(MAX_HOSTS))
            .chain(absent.take(MAX_HOSTS))
            .chain(warned.take(MAX_HOSTS))
            .chain(self.notes.iter().cloned());
        for (index, remark) in remarks.enumerate() {
            writeln!(out, "{}note: {}", if index == 0 { "\n" } else { "" }, clip(&remark, 600))?;
        }
        Ok(())
    }
}

impl Report {
    fn write_bounds(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(bound) = &self.bound {
            writeln!(out, "Bound by   {}", bound.all_shares())?;
        }
        if let Some((rate, of)) = self.flop_rate() {
            let chip = self.chip.name.as_deref().map(|name| format!(" on each {}", clip(name, 64)));
            writeln!(out, "FLOP rate  {rate}{of}{}", chip.unwrap_or_default())?;
        }
        self.memory().map_or(Ok(()), |(peak, of)| writeln!(out, "Memory     {peak}{of} at the peak"))
    }

    /// The first line has mostly said all there is of a lone finding, but for its advice.
    fn write_findings(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(advice) = self.advice_on_bound() {
            writeln!(out, "Advice     {advice}")?;
        }
        match self.findings.as_deref().unwrap_or_default() {
            [only] if self.finding.contains(&only.summary) => writeln!(out, "Advice     {}", only.advice),
            [only] => writeln!(out, "Also       {} {}", clip(&only.summary, 400), only.advice),
            findings => (1..).zip(findings).try_for_each(|(place, finding)| {
                writeln!(out, "{place}. {}\n   {}\n", clip(&finding.summary, 400), finding.advice)
            }),
        }
    }

    fn write_hosts(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut hosts: Vec<_> = self.hosts.iter().collect();
        let findings = self.findings.iter().flatten();
        let marks: HashMap<_, _> = findings
            .rev()
            .flat_map(|finding| finding.hosts.iter().map(|host| (host, finding.kind)))
            .collect();
        if hosts.len() > MAX_HOSTS {
            let wait =
                |host: &HostReport| host.collective_wait_ms.or(host.collective_total_ms).unwrap_or(f64::MAX);
            hosts.sort_by(|a, b| wait(a).total_cmp(&wait(b)));
            hosts.sort_by_key(|host| !marks.contains_key(&host.host));
        }
        let shown = hosts.iter().take(MAX_HOSTS);
        let table = if self.step_time_ms.is_none() {
            let rows = shown
                .map(|host| [host.host.clone(), host.events.to_string(), cell(host.collective_total_ms)]);
            Table::new(["HOST", "EVENTS", "IN COLLECTIVES"], rows)
        } else {
            let has_copies = self.has_copies();
            let rows = shown.map(|host| {
                let copy_ms = host.copy_ms.filter(|_| has_copies);
                let compute_ms = host.compute_ms.map(|ms| ms - copy_ms.unwrap_or(0.0));
                let times = [host.step_time_ms, compute_ms].into_iter().chain(has_copies.then_some(copy_ms));
                let times = times.chain([host.collective_wait_ms, host.other_ms]).map(cell);
                let mark = match marks.get(&host.host) {
                    Some(FindingKind::SlowHost) => "<- slow",
                    Some(FindingKind::Pause) => "<- pauses",
                    Some(FindingKind::SlowLink) => "<- slow link",
                    Some(FindingKind::UnevenStages) => "<- heavy stage",
                    Some(FindingKind::Hang | FindingKind::Stopped) => "<- stopped first",
                    Some(FindingKind::RotatingPauses | FindingKind::HostBound) | None => "",
                };
                [host.host.clone(), host.steps.to_string()]
                    .into_iter()
                    .chain(times)
                    .chain([mark.into()])
                    .collect()
            });
            let headings =
                ["HOST", "STEPS", "STEP TIME", "COMPUTE", "COPIES", "COLLECTIVE WAIT", "OTHER", ""];
            let headings = headings.into_iter().filter(|heading| has_copies || *heading != "COPIES");
            Table::of(headings.map(String::from).collect(), rows)
        };
        out.write_str(&table.text())?;
        if hosts.len() > MAX_HOSTS {
            let more = hosts.len() - MAX_HOSTS;
            writeln!(out, "and {more} that wait longer; --json and --html list them all")?;
        }
        Ok(())
    }
}
