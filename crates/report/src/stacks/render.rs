//! The groups of a session of stacks, for a terminal and as a page.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, BufWriter, Write};

use askama::Template;
use sliceprof_trace::stacks::{Frame, ProcessState};

use super::report::Group;
use super::{Process, StacksReport};
use crate::analysis::Verdict;
use crate::digest::{self, Digest};
use crate::words::{clip, session_name, some_of};

const MAX_GROUPS: usize = 12;
const MAX_FRAMES: usize = 12;
const MAX_DIGEST_FRAMES: usize = 64;
const MAX_REMARKS: usize = 16;

#[derive(Template)]
#[template(path = "stacks.html")]
struct Page<'a> {
    name: &'a str,
    report: &'a StacksReport,
    is_hang: bool,
}

impl StacksReport {
    pub fn write_html(&self, out: impl Write) -> io::Result<()> {
        let name = session_name(&self.session);
        let mut out = BufWriter::new(out);
        Page { name, report: self, is_hang: self.verdict == Verdict::Stalled }.write_into(&mut out)?;
        out.flush()
    }

    fn remarks(&self) -> Vec<String> {
        let absent = self.absent.iter().map(ToString::to_string);
        let members = self.groups.iter().flat_map(|group| &group.hosts);
        let problems = members.filter_map(|host| Some(format!("{}: {}", host.host, host.problem.as_ref()?)));
        (self.unreadable.iter().map(ToString::to_string).take(MAX_REMARKS))
            .chain(absent.take(MAX_REMARKS))
            .chain(problems.take(MAX_REMARKS))
            .chain(self.notes.iter().cloned())
            .map(|remark| clip(&remark, 600))
            .collect()
    }
}

impl Digest {
    /// The processes come in order of rank.
    pub fn of_stacks(processes: &[Process]) -> Self {
        let report = StacksReport::of("", processes);
        let frame = |frame: &Frame| digest::Frame {
            name: frame.function.clone(),
            place: format!("{}:{}", frame.file, frame.line),
            is_framework: frame.is_framework(),
        };
        let groups = report.groups.iter().take(MAX_GROUPS).map(|group| digest::Group {
            title: group.title(),
            figures: group.figures(),
            summary: group.summary.clone(),
            is_at_fault: group.is_at_fault,
            frames: group.frames.iter().take(MAX_DIGEST_FRAMES).map(frame).collect(),
        });
        let more = report.groups.len().saturating_sub(MAX_GROUPS);
        let mut notes = report.remarks();
        notes.extend((more > 0).then(|| format!("`sliceprof report` has {more} more groups.")));
        Self { groups: groups.collect(), ..Self::new(report.verdict, &report.findings, notes) }
    }
}

impl fmt::Display for StacksReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", self.finding)?;
        self.findings.iter().try_for_each(|finding| writeln!(out, "{}", finding.advice))?;
        writeln!(out, "\nSession  {}", clip(&self.session, 400))?;
        for group in self.groups.iter().take(MAX_GROUPS) {
            writeln!(out, "\n{}: {}\n  {}", group.title(), group.summary, group.figures())?;
            // A run of the framework's frames shows as its innermost.
            let runs = group.frames.chunk_by(|a, b| a.is_framework() && b.is_framework());
            let shown: Vec<_> = runs.map(|run| &run[0]).take(MAX_FRAMES).collect();
            let width = shown.iter().map(|frame| frame.function.chars().count()).max().unwrap_or(0);
            for Frame { function, file, line } in &shown {
                writeln!(out, "    {function:width$}  {file}:{line}")?;
            }
            if group.frames.len() > shown.len() {
                writeln!(out, "    and {} more, in --json", group.frames.len() - shown.len())?;
            }
        }
        if self.groups.len() > MAX_GROUPS {
            writeln!(out, "\n{} more groups are in --json and --html.", self.groups.len() - MAX_GROUPS)?;
        }
        for (index, remark) in self.remarks().iter().enumerate() {
            writeln!(out, "{}note: {remark}", if index == 0 { "\n" } else { "" })?;
        }
        Ok(())
    }
}

impl Group {
    /// `Ranks 0-1, 3 (a, b, d)`
    fn title(&self) -> String {
        let hosts = some_of(&self.hosts.iter().map(|host| &host.host).collect::<Vec<_>>());
        let runs = self.ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        let runs: Vec<_> =
            runs.map(|run| span(run.iter(), "-", ToString::to_string).unwrap_or_default()).collect();
        match self.ranks.len() {
            0 => hosts,
            1 => format!("Rank {} ({hosts})", runs[0]),
            _ => format!("Ranks {} ({hosts})", clip(&runs.join(", "), 120)),
        }
    }

    /// `step 19 to 51, sleeping, 0% CPU`
    fn figures(&self) -> String {
        let hosts = || self.hosts.iter();
        let steps = span(hosts().filter_map(|host| host.step), " to ", ToString::to_string);
        let percents = hosts().filter_map(|host| Some((host.cpu? * 100.0).round() as u64));
        let cpu = span(percents, " to ", |percent| format!("{percent}%"));
        let states: BTreeSet<_> = hosts().map(|host| host.state).collect();
        let states: Vec<_> = states.into_iter().map(state).collect();
        let parts = [
            steps.map(|steps| format!("step {steps}")),
            Some(states.join(" or ")),
            cpu.map(|cpu| cpu + " CPU"),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

fn span<T: Ord>(
    values: impl Iterator<Item = T> + Clone,
    between: &str,
    show: impl Fn(&T) -> String,
) -> Option<String> {
    let (least, most) = (values.clone().min()?, values.max()?);
    Some(if least == most { show(&least) } else { [show(&least), show(&most)].join(between) })
}

fn state(state: ProcessState) -> &'static str {
    match state {
        ProcessState::Running => "running",
        ProcessState::Sleeping => "sleeping",
        ProcessState::DiskWait => "in disk wait",
        ProcessState::Stopped => "stopped",
        ProcessState::Gone => "gone",
        ProcessState::Unknown => "state unknown",
    }
}
