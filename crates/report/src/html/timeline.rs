//! Reads the events of chosen steps from the traces again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sliceprof_trace::Error;
use sliceprof_trace::events::{Contents, Trace};
use sliceprof_trace::summary::planes::{accelerator, is_host};
use sliceprof_trace::summary::spans::{Span, SpanKind, SpanReader};
use sliceprof_trace::summary::{Device, Step};

use super::lane::{Bar, Lane};
use super::plan::Plan;
use crate::SessionSummary;
use crate::analysis::Analysis;
use crate::session::read_each;

/// At most this many parts of a step are told apart: about five pixels each.
const MAX_PARTS: usize = 200;

/// By row of the grid. An error is for a trace that could not be read again.
pub(super) type Timelines = BTreeMap<usize, Result<Drawn, Error>>;

/// The steps of one host.
pub(super) struct Drawn {
    /// What the bars' `activity` indexes.
    pub names: Vec<String>,
    /// By column of the grid.
    pub steps: Vec<(usize, Vec<DrawnLane>)>,
}

pub(super) struct DrawnLane {
    pub title: Arc<str>,
    pub is_device: bool,
    pub bars: Vec<Bar>,
}

struct Request {
    /// Each with its column. Those that matter most come first.
    steps: Vec<(usize, Step)>,
    bars: usize,
    needed: usize,
    loop_thread: Option<i64>,
}

/// The names that a reader looks out for.
struct Wanted {
    causes: BTreeSet<String>,
}

impl Wanted {
    /// A cause from the hook's samples may join two names: `a at b`, or `a waiting for b`.
    fn is_cause(&self, name: &str) -> bool {
        let begins = |cause: &String| {
            let rest = cause.strip_prefix(name);
            rest.is_some_and(|rest| rest.starts_with(" at ") || rest.starts_with(" waiting for "))
        };
        self.causes.contains(name) || self.causes.iter().any(begins)
    }
}

pub(super) async fn read(summaries: &SessionSummary, analysis: &Analysis<'_>, plan: &Plan) -> Timelines {
    let (mut requests, mut rows) = (HashMap::new(), HashMap::new());
    for host in &plan.hosts {
        let row = &analysis.grid.rows[host.row];
        let request = Request {
            steps: host.columns.iter().map(|column| (*column, *row.steps[*column])).collect(),
            bars: host.bars,
            needed: host.needed,
            loop_thread: summaries.hosts[row.host].summary.marker.as_ref().map(|marker| marker.line_id),
        };
        requests.insert(summaries.files[row.host], request);
        rows.insert(summaries.files[row.host], host.row);
    }
    let own_causes = analysis.stragglers.iter().map(|slow| &slow.cause);
    let wanted = Wanted {
        causes: analysis.findings.iter().map(|finding| &finding.cause).chain(own_causes).cloned().collect(),
    };
    let files = requests.keys().copied().collect();
    let (requests, wanted) = (Arc::new(requests), Arc::new(wanted));
    let draw = move |file, trace: &mut Trace, contents: &_| draw(trace, contents, &requests[&file], &wanted);

    read_each(&summaries.session, files, draw)
        .await
        .into_iter()
        .map(|(file, drawn)| (rows[&file], drawn))
        .collect()
}

/// One lane for each step that is wanted, in order of time.
struct Lanes<'a> {
    steps: &'a [Step],
    lanes: Vec<Lane>,
}

impl<'a> Lanes<'a> {
    fn new(steps: &'a [Step], parts: usize) -> Self {
        Self { steps, lanes: steps.iter().map(|step| Lane::new(*step, parts)).collect() }
    }

    fn add(&mut self, span: Span) {
        let first = self.steps.partition_point(|step| step.end_ns <= span.start_ns);
        let overlapped = self.steps[first..].iter().take_while(|step| step.begin_ns() < span.end_ns).count();
        self.lanes[first..first + overlapped].iter_mut().for_each(|lane| lane.add(span));
    }
}

fn draw(trace: &mut Trace, contents: &Contents, request: &Request, wanted: &Wanted) -> Result<Drawn, Error> {
    let mut reader = SpanReader::new(trace, contents)?;
    let bars_a_step = request.bars / request.needed.max(1);
    let parts = bars_a_step.clamp(1, MAX_PARTS);
    let mut in_time: Vec<_> = (0..request.steps.len()).collect();
    in_time.sort_by_key(|index| request.steps[*index].1.end_ns);
    let steps: Vec<_> = in_time.iter().map(|index| request.steps[*index].1).collect();

    let [mut thread, mut others] = [(); 2].map(|()| Lanes::new(&steps, parts));
    let mut devices: Vec<Option<(Arc<str>, Lane)>> = steps.iter().map(|_| None).collect();
    for plane in contents.planes.iter().filter(|plane| is_host(plane) || accelerator(plane).is_some()) {
        let mut device = Lanes::new(&steps, parts);
        // Names are known only after a plane's first scan, and only then can other threads be sifted.
        let mut elsewhere = BTreeSet::new();
        reader.plane(trace, plane, &mut |line, span| match span.kind {
            SpanKind::Host | SpanKind::Barrier if request.loop_thread == Some(line.id) => thread.add(span),
            SpanKind::Barrier => others.add(span),
            SpanKind::Host | SpanKind::Sample => drop(elsewhere.insert(span.activity)),
            _ => device.add(span),
        })?;
        elsewhere.retain(|activity| wanted.is_cause(&reader.activities[*activity].name));
        if !elsewhere.is_empty() {
            reader.plane(trace, plane, &mut |line, span| match span.kind {
                _ if !elsewhere.contains(&span.activity) => {}
                SpanKind::Sample => thread.add(span),
                SpanKind::Host if request.loop_thread != Some(line.id) => others.add(span),
                _ => {}
            })?;
        }

        // The report's figures are those of the device that waits least, of those that join collectives.
        let rank = |lane: &Lane| (lane.wait_ns > 0, Reverse(lane.wait_ns), lane.busy_ns);
        let title: Arc<str> = match reader.device {
            Device::Cpu if contents.torch.is_some() => "Ops and collectives",
            Device::Cpu => "XLA on the CPU",
            _ => &plane.name,
        }
        .into();
        for (kept, lane) in devices.iter_mut().zip(device.lanes) {
            if kept.as_ref().is_none_or(|(_, kept)| rank(&lane) > rank(kept)) {
                *kept = Some((title.clone(), lane));
            }
        }
    }

    let titles: [Arc<str>; 2] = ["The loop's thread", "Other threads"].map(Into::into);
    let lanes = thread.lanes.into_iter().zip(others.lanes).zip(devices).map(|((thread, others), device)| {
        let threads = titles.iter().cloned().zip([thread, others]).map(|lane| (lane, false, 4));
        let lanes =
            threads.chain(device.map(|lane| (lane, true, 2))).map(|((title, lane), is_device, share)| {
                DrawnLane { title, is_device, bars: lane.into_bars(&reader.activities, bars_a_step / share) }
            });
        lanes.filter(|lane| !lane.bars.is_empty()).collect::<Vec<_>>()
    });
    let by_priority: BTreeMap<_, _> = in_time.into_iter().zip(lanes).collect();

    let (mut room, mut names, mut indexes, mut kept) = (request.bars, Vec::new(), HashMap::new(), Vec::new());
    for (index, mut lanes) in by_priority {
        let Some(left) = room.checked_sub(cost(&lanes)).or((index < request.needed).then_some(0)) else {
            continue;
        };
        room = left;
        for bar in lanes.iter_mut().flat_map(|lane| &mut lane.bars) {
            bar.activity = *indexes.entry(bar.activity).or_insert_with(|| {
                names.push(reader.activities[bar.activity].name.clone());
                names.len() - 1
            });
        }
        kept.push((request.steps[index].0, lanes));
    }
    Ok(Drawn { names, steps: kept })
}

/// In bars. What is written about a step and about each lane takes the room of two.
fn cost(lanes: &[DrawnLane]) -> usize {
    2 + lanes.iter().map(|lane| 2 + lane.bars.len()).sum::<usize>()
}
