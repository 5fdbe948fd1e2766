//! One typical step on a few hosts, read again from their traces.

use std::collections::BTreeMap;
use std::sync::Arc;

use sliceprof_logdir::TraceReader;
use sliceprof_logdir::events::Error;

use crate::Recording;
use crate::analysis::Analysis;
use crate::recording::read_each;
use crate::statistics::median;
use crate::summary::scan::{Role, Scanner, Span, accelerator, is_host};
use crate::summary::{Device, Marker, open, step_name};

/// A lane is sampled at this many instants, so its size does not depend on the trace.
pub(super) const SAMPLES: usize = 1000;
const MOST_HOSTS: usize = 8;

pub(super) struct Timeline {
    pub step: i64,
    pub length_ns: u64,
    /// Whether clocks were too far apart to use, so that each host's step was made to end together.
    pub ends_aligned: bool,
    pub hosts: Vec<(usize, Lanes)>,
}

#[derive(Default)]
pub(super) struct Lanes {
    pub thread: Vec<Block>,
    pub device: Vec<Block>,
}

pub(super) struct Block {
    pub role: Role,
    /// The longest event in the block.
    pub name: String,
    pub first: usize,
    pub samples: usize,
}

pub(super) async fn read(recording: &Recording, analysis: &Analysis<'_>) -> Option<Timeline> {
    let (grid, column) = (&analysis.grid, typical_step(analysis)?);
    let steps: Vec<_> =
        shown_rows(analysis).map(|row| (grid.rows[row].host, grid.rows[row].steps[column])).collect();
    let ends = steps.iter().map(|(host, step)| step.end_ns.saturating_add(recording.hosts[*host].shift_ns));
    let (first_end, last_end) = (ends.clone().min()?, ends.clone().max()?);
    let longest = steps.iter().map(|(_, step)| step.period_ns).max()?;
    let ends_aligned = last_end.abs_diff(first_end) > longest / 2;
    let leads = ends.map(|end| if ends_aligned { 0 } else { last_end.abs_diff(end) });
    let length_ns =
        steps.iter().zip(leads.clone()).map(|((_, step), lead)| step.period_ns.saturating_add(lead)).max()?;

    let view = |((host, step), lead): (&(usize, &crate::summary::Step), u64)| {
        let from_ns = step.end_ns.saturating_add_unsigned(lead).saturating_sub_unsigned(length_ns);
        (recording.files[*host], (*host, from_ns, recording.hosts[*host].summary.facts.marker.clone()))
    };
    let views: Arc<BTreeMap<_, _>> = Arc::new(steps.iter().zip(leads).map(view).collect());
    let files = steps.iter().map(|(host, _)| recording.files[*host]).collect();
    let draw = move |file, reader| {
        let (host, from_ns, marker) = &views[&file];
        Ok((*host, lanes(reader, *from_ns, length_ns, marker.as_ref())?))
    };
    let hosts =
        read_each(&recording.session, files, draw).await.into_iter().filter_map(|(_, lanes)| lanes.ok());
    Some(Timeline { step: grid.numbers[column], length_ns, ends_aligned, hosts: hosts.collect() })
}

/// The step of median length, among those on which the worst host is slow.
fn typical_step(analysis: &Analysis) -> Option<usize> {
    let worst = analysis.stragglers.first().and_then(|slow| {
        let row = analysis.grid.rows.iter().position(|row| row.host == slow.index)?;
        Some((analysis.excess_ns.get(row)?, slow.lost_ms_per_step * 1e6))
    });
    let steps = (0..analysis.grid.numbers.len())
        .filter(|step| worst.is_none_or(|(excess, lost)| excess[*step] >= 0.9 * lost));
    let usual = median(steps.clone().map(|step| analysis.pace.periods_ns[step]))?;
    steps.min_by_key(|step| (analysis.pace.periods_ns[*step] - usual).abs() as u64)
}

/// The worst hosts, and healthy ones from across the job.
fn shown_rows(analysis: &Analysis) -> impl Iterator<Item = usize> + use<> {
    let rank =
        |row: &usize| analysis.stragglers.iter().position(|slow| slow.index == analysis.grid.rows[*row].host);
    let (mut shown, healthy): (Vec<_>, Vec<_>) =
        (0..analysis.grid.rows.len()).partition(|row| rank(row).is_some());
    shown.sort_by_cached_key(rank);
    shown.truncate(MOST_HOSTS / 2);
    let every = healthy.len().div_ceil(MOST_HOSTS - shown.len()).max(1);
    shown.extend(healthy.into_iter().step_by(every));
    shown.sort_unstable();
    shown.into_iter()
}

fn lanes(
    file: Box<dyn TraceReader>,
    from_ns: i64,
    length_ns: u64,
    marker: Option<&Marker>,
) -> Result<Lanes, Error> {
    let (mut trace, layout) = open(file)?;
    let mut scanner = Scanner::new(&mut trace, &layout)?;
    let blank = || Lane { from_ns, length_ns, samples: vec![[None; 2]; SAMPLES] };
    let (mut lanes, mut devices) = (Lanes::default(), Vec::new());
    for plane in layout.planes.iter().filter(|plane| is_host(plane) || accelerator(plane).is_some()) {
        let (mut thread, mut device) = (blank(), blank());
        scanner.plane(&mut trace, plane, &mut |line, span| match span.role {
            Role::Host if marker.is_some_and(|marker| marker.line_id == line.id) => thread.paint(span),
            Role::Host => {}
            _ => device.paint(span),
        })?;
        let name = |span: &Span| scanner.activities[span.activity].name.as_str();
        let is_marker = |span: &Span| marker.is_some_and(|marker| marker.name == step_name(name(span)));
        if lanes.thread.is_empty() {
            lanes.thread = thread.blocks(name, is_marker);
        }
        if accelerator(plane).is_some() || scanner.device == Device::Cpu {
            devices.push(device.blocks(name, |_| false));
        }
    }
    // The device that waits least is the one that the report's figures are of.
    let wait = |blocks: &[Block]| {
        blocks.iter().filter(|block| block.role == Role::Collective).map(|block| block.samples).sum::<usize>()
    };
    lanes.device =
        devices.into_iter().min_by_key(|blocks| (blocks.is_empty(), wait(blocks))).unwrap_or_default();
    Ok(lanes)
}

struct Lane {
    from_ns: i64,
    length_ns: u64,
    /// The two weightiest spans at each instant. The first may be the step's own marker.
    samples: Vec<[Option<Span>; 2]>,
}

fn weight(span: &Span) -> (bool, bool, u64) {
    (span.role == Role::Collective, span.role != Role::Program, span.end_ns.abs_diff(span.start_ns))
}

impl Lane {
    fn paint(&mut self, span: Span) {
        let sample = |at: i64| {
            let share = at.saturating_sub(self.from_ns) as f64 / self.length_ns as f64;
            ((share * SAMPLES as f64).round() as usize).min(SAMPLES)
        };
        let covered = sample(span.start_ns)..sample(span.end_ns);
        for [first, second] in &mut self.samples[covered] {
            if first.as_ref().map(weight) < Some(weight(&span)) {
                *second = first.replace(span);
            } else if second.as_ref().map(weight) < Some(weight(&span)) {
                *second = Some(span);
            }
        }
    }

    /// Host events each get a block. Ops are too many for that, and merge with their like.
    fn blocks<'a>(&self, name: impl Fn(&Span) -> &'a str, hidden: impl Fn(&Span) -> bool) -> Vec<Block> {
        let shown = |spans: &[Option<Span>; 2]| spans.iter().flatten().find(|span| !hidden(span)).copied();
        let samples: Vec<_> = self.samples.iter().map(shown).collect();
        let sort = |span: &Option<Span>| {
            span.map(|span| {
                (span.role == Role::Collective, (span.role == Role::Host).then_some(span.activity))
            })
        };
        let (mut blocks, mut first) = (Vec::new(), 0);
        for run in samples.chunk_by(|a, b| sort(a) == sort(b)) {
            if let Some(span) = run.iter().flatten().max_by_key(|span| weight(span)) {
                blocks.push(Block { role: span.role, name: name(span).into(), first, samples: run.len() });
            }
            first += run.len();
        }
        blocks
    }
}
