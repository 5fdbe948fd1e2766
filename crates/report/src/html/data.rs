//! What the page's script draws from. Hosts are rows of the grid, and steps the plan's columns.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::{fmt, io};

use serde::Serialize;
use sliceprof_core::statistics::median;
use sliceprof_trace::summary::Step;

use super::flame::{self, Frame};
use super::gaps::Gap;
use super::lane::Bar;
use super::plan::{Plan, column_of};
use super::timeline::{Drawn, DrawnLane, Timelines};
use crate::analysis::{Analysis, FindingKind};
use crate::{Report, SessionSummary};

/// A bar's start is given in so many parts of its step.
const POSITIONS: i64 = 10_000;
const MAX_NAME_BYTES: usize = 1 << 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Data<'a> {
    /// Each step's number, which addresses it. A number that repeats has a suffix.
    steps: Vec<String>,
    all_steps: usize,
    typical: usize,
    has_lateness: bool,
    /// By step: whether the hosts' ends lie too far apart to be drawn on one clock.
    ends_aligned: Vec<bool>,
    findings: Vec<FindingData<'a>>,
    hosts: Vec<HostData<'a>>,
    gaps: &'a [Gap<'a>],
    /// Whether a step's compute has copies in it.
    has_copies: bool,
    flame: Vec<Frame<'a>>,
    names: Vec<String>,
    positions: i64,
}

#[derive(Serialize)]
struct FindingData<'a> {
    hosts: Vec<usize>,
    column: Option<usize>,
    cause: &'a str,
    /// What to colour the heat map by, to show it.
    metric: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HostData<'a> {
    name: &'a str,
    slice: Option<u32>,
    role: usize,
    at_fault: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'a str>,
    /// For each step: its period, compute, wait, other and lateness, in milliseconds.
    cells: Vec<[f32; 5]>,
    timelines: BTreeMap<usize, StepData>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StepData {
    /// From the median end of this step.
    end_ns: i64,
    period_ns: u64,
    lanes: Vec<LaneData>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LaneData {
    title: Arc<str>,
    is_device: bool,
    /// Class, row, name, start, duration in nanoseconds, and number of events.
    bars: Vec<(u8, u8, u32, i64, u64, u64)>,
}

pub(super) fn collect<'a>(
    summaries: &'a SessionSummary,
    analysis: &'a Analysis,
    report: &'a Report,
    gaps: &'a [Gap],
    plan: &Plan,
    mut timelines: Timelines,
) -> Data<'a> {
    let grid = &analysis.grid;
    let position = |column: usize| plan.columns.binary_search(&column).ok();
    let at_fault: HashSet<_> = analysis.findings.iter().flat_map(|finding| &finding.indexes).collect();
    let end_ns = |row: usize, column: usize| {
        summaries.hosts[grid.rows[row].host].on_common_clock(grid.rows[row].steps[column].end_ns)
    };
    let usual_end = |column: &usize| {
        let offsets =
            || (0..grid.rows.len()).map(|row| end_ns(row, *column).saturating_sub(end_ns(0, *column)) as f64);
        let usual = median(offsets())?;
        let is_near =
            offsets().all(|offset| (offset - usual).abs() <= analysis.grid.times.periods_ns[*column] / 2.0);
        is_near.then(|| end_ns(0, *column).saturating_add(usual as i64))
    };
    let usual_ends: Vec<_> = plan.columns.iter().map(usual_end).collect();

    let causes: HashMap<_, _> =
        analysis.stragglers.iter().map(|slow| (slow.index, slow.cause.as_str())).collect();
    let mut names = Names::default();
    let host = |row: usize| {
        let (steps, host) = (&grid.rows[row].steps, grid.rows[row].host);
        let late = |column: usize| analysis.excess_ns.get(row).map_or(0.0, |excess| excess[column].max(0.0));
        let mut data = HostData {
            name: &summaries.hosts[host].name,
            slice: summaries.hosts[host].slice,
            role: analysis.roles[row],
            at_fault: at_fault.contains(&host),
            cause: causes.get(&host).copied(),
            cells: plan.columns.iter().map(|column| cell(steps[*column], late(*column))).collect(),
            timelines: BTreeMap::new(),
            error: None,
        };
        match timelines.remove(&row) {
            Some(Ok(Drawn { names: own, steps: drawn })) => {
                let ids: Vec<_> = own.into_iter().map(|name| names.id(name)).collect();
                for (column, lanes) in drawn {
                    let (Some(position), step) = (position(column), steps[column]) else { continue };
                    let end_ns =
                        usual_ends[position].map_or(0, |usual| end_ns(row, column).saturating_sub(usual));
                    let lanes = lanes.into_iter().map(|lane| LaneData::new(lane, step, &ids)).collect();
                    data.timelines.insert(position, StepData { end_ns, period_ns: step.period_ns, lanes });
                }
            }
            Some(Err(error)) => {
                data.error = Some(format!("Its trace could not be read a second time: {error}."))
            }
            None => {}
        }
        data
    };
    let hosts = (0..grid.rows.len()).map(host).collect();

    let findings = analysis.findings.iter().map(|finding| FindingData {
        hosts: finding.indexes.iter().filter_map(|host| grid.row_of(*host)).collect(),
        column: column_of(finding, analysis).and_then(position),
        cause: &finding.cause,
        metric: match finding.kind {
            FindingKind::HostBound => "other",
            FindingKind::UnevenStages => "compute",
            FindingKind::SlowLink => "wait",
            _ => "late",
        },
    });
    let mut seen = HashMap::<i64, usize>::new();
    let label = |column: &usize| {
        let number = grid.numbers[*column];
        let times = seen.entry(number).and_modify(|times| *times += 1).or_insert(1);
        if *times == 1 { number.to_string() } else { format!("{number} ({times})") }
    };
    Data {
        steps: plan.columns.iter().map(label).collect(),
        all_steps: grid.numbers.len(),
        has_lateness: !analysis.excess_ns.is_empty(),
        typical: position(plan.typical).unwrap_or(0),
        ends_aligned: usual_ends.iter().map(Option::is_none).collect(),
        findings: findings.collect(),
        hosts,
        gaps,
        has_copies: report.has_copies(),
        flame: flame::passes(report),
        names: names.list,
        positions: POSITIONS,
    }
}

/// As JSON with no `<` in it, so that no name can close the element that holds it.
impl fmt::Display for Data<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        serde_json::to_writer(ScriptText(out), self).map_err(|_| fmt::Error)
    }
}

struct ScriptText<'a, 'b>(&'a mut fmt::Formatter<'b>);

impl io::Write for ScriptText<'_, '_> {
    /// `serde_json` never splits a character between writes.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        self.0.write_str(&text.replace('<', "\\u003c")).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Rounded to the three figures that the page shows.
fn cell(step: &Step, late_ns: f64) -> [f32; 5] {
    let [period, compute, wait, other] =
        [step.period_ns, step.compute_ns, step.wait_ns, step.rest_ns()].map(|ns| ns as f64);
    [period, compute, wait, other, late_ns].map(|ns| {
        let unit = 10_f64.powf((ns.max(1.0).log10().floor() - 2.0).max(0.0));
        ((ns / unit).round() * unit / 1e6) as f32
    })
}

impl LaneData {
    fn new(DrawnLane { title, is_device, bars }: DrawnLane, step: &Step, names: &[u32]) -> Self {
        let bar = |bar: Bar| {
            let start = bar.start_ns.saturating_sub(step.begin_ns()) as f64 / step.period_ns.max(1) as f64;
            let start = (start * POSITIONS as f64).round() as i64;
            (bar.class as u8, bar.row as u8, names[bar.activity], start, bar.duration_ns(), bar.events)
        };
        Self { title, is_device, bars: bars.into_iter().map(bar).collect() }
    }
}

/// The names of events, each written once.
#[derive(Default)]
struct Names {
    list: Vec<String>,
    ids: HashMap<String, u32>,
    bytes: usize,
}

impl Names {
    fn id(&mut self, name: String) -> u32 {
        let fits = self.bytes < MAX_NAME_BYTES || self.ids.contains_key(&name);
        let name = if fits { name } else { "(a name that the page has no room for)".into() };
        *self.ids.entry(name).or_insert_with_key(|name| {
            self.bytes += name.len();
            self.list.push(name.clone());
            self.list.len() as u32 - 1
        })
    }
}
