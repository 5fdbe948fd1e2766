//! Finds the steps of a trace.

use std::cell::Cell;
use std::collections::BTreeMap;

use sliceprof_logdir::events::{Error, Line, Plane, Trace, Value};

use super::names::{shorten, step_name};
use super::scan::is_host;
use super::{MOST_RUNS, Marker, Step};
use crate::statistics::median;

/// More markers than this are not read: it is a step every millisecond for two minutes.
pub(super) const MOST_MARKERS: usize = 1 << 17;

#[derive(Debug, Clone, Copy)]
struct Mark {
    number: i64,
    start_ns: i64,
    end_ns: i64,
}

/// The steps that the job annotated. Where several loops are, the one with most steps.
pub(super) fn on_host(trace: &mut Trace, planes: &[Plane]) -> Result<Option<(Marker, Vec<Step>)>, Error> {
    let mut loops: BTreeMap<String, (i64, Vec<Mark>)> = BTreeMap::new();
    let mut room = MOST_MARKERS;
    for plane in planes.iter().filter(|plane| is_host(plane)) {
        let stats = trace.stat_names(plane)?;
        let ids @ [Some(_), Some(_)] = ["_r", "step_num"].map(|name| stats.id_of(name)) else { continue };
        let kinds = trace.event_metadata(plane, |kind| (shorten(step_name(&kind.name)), Cell::new(true)))?;
        let may_mark = |id| kinds.get(id).is_some_and(|(_, may_mark)| may_mark.get());
        for line in &plane.lines {
            let mut events = trace.events(line);
            while room > 0
                && let Some(event) = events.read_where(&may_mark)?
            {
                let Some((name, may_mark)) = kinds.get(event.metadata_id) else { continue };
                match event.stats.pick(ids).map(|value| value?.integer()) {
                    [Some(1..), Some(number)] => {
                        let (_, marks) = loops.entry(name.clone()).or_insert((line.id, Vec::new()));
                        marks.push(Mark { number, start_ns: event.start_ns, end_ns: event.end_ns });
                        room -= 1;
                    }
                    // Stats of another sort rule the name out, so most events are never decoded.
                    [None, None] if !event.stats.is_empty() && !loops.contains_key(name) => {
                        may_mark.set(false)
                    }
                    _ => {}
                }
            }
        }
    }
    let busiest = loops.into_iter().max_by_key(|(_, (_, marks))| marks.len());
    Ok(busiest.map(|(name, (line_id, marks))| (Marker { name, line_id }, steps(marks))))
}

/// The steps on a device's `Steps` line.
pub(super) fn on_device(trace: &mut Trace, plane: &Plane) -> Result<Vec<Step>, Error> {
    let Some(line) = line_named(plane, "Steps") else { return Ok(Vec::new()) };
    let step_num = trace.stat_names(plane)?.id_of("step_num");
    let numbers = trace.event_metadata(plane, |kind| kind.name.rsplit(' ').next()?.parse::<i64>().ok())?;
    let mut marks = Vec::new();
    let mut events = trace.events(line);
    while marks.len() < MOST_MARKERS
        && let Some(event) = events.read()?
    {
        let [stated] = event.stats.pick([step_num]);
        let number = stated.and_then(Value::integer).or_else(|| *numbers.get(event.metadata_id)?);
        let number = number.unwrap_or(marks.len() as i64);
        marks.push(Mark { number, start_ns: event.start_ns, end_ns: event.end_ns });
    }
    Ok(steps(without_cut_ends(marks)))
}

/// The runs of the program that repeats and takes most of a device's time.
pub(super) fn program_runs(trace: &mut Trace, plane: &Plane) -> Result<Vec<Step>, Error> {
    let Some(line) = line_named(plane, "XLA Modules") else { return Ok(Vec::new()) };
    let mut programs: BTreeMap<i64, Vec<Mark>> = BTreeMap::new();
    let mut events = trace.events(line);
    while events.seen() < MOST_MARKERS as u64
        && let Some(event) = events.read()?
    {
        let runs = programs.entry(event.metadata_id).or_default();
        runs.push(Mark { number: runs.len() as i64, start_ns: event.start_ns, end_ns: event.end_ns });
    }
    let total = |runs: &Vec<Mark>| runs.iter().map(|run| u128::from(run.length())).sum::<u128>();
    let main = programs.into_values().filter(|runs| runs.len() > 1).max_by_key(total);
    Ok(steps(without_cut_ends(main.unwrap_or_default())))
}

fn line_named<'a>(plane: &'a Plane, name: &str) -> Option<&'a Line> {
    plane.lines.iter().find(|line| line.name == name)
}

impl Mark {
    fn length(&self) -> u64 {
        self.end_ns.abs_diff(self.start_ns)
    }
}

/// A host records a marker only whole, but a device also records the part of a step that the
/// window's edge leaves. Such a step is told by being shorter than those between the ends.
fn without_cut_ends(mut marks: Vec<Mark>) -> Vec<Mark> {
    marks.sort_by_key(|mark| mark.start_ns);
    let [_, inner @ .., _] = &marks[..] else { return marks };
    let Some(shortest) = inner.iter().map(Mark::length).min() else { return marks };
    marks.retain(|mark| mark.length() >= shortest - shortest / 20);
    marks
}

/// Orders marks, and gives each step the time since the one before: a job may well load its batch
/// outside the marker.
fn steps(mut marks: Vec<Mark>) -> Vec<Step> {
    marks.sort_by_key(|mark| mark.start_ns);
    marks.dedup_by(|next, kept| {
        let same_step =
            next.end_ns <= kept.end_ns || next.number == kept.number && next.start_ns < kept.end_ns;
        if same_step {
            kept.end_ns = kept.end_ns.max(next.end_ns);
        }
        same_step
    });
    let gaps = marks.windows(2).map(|pair| pair[1].start_ns.saturating_sub(pair[0].end_ns) as f64);
    let usual_gap = median(gaps).unwrap_or(0.0) as i64;
    let mut before: Option<Mark> = None;
    let step = |mark: Mark| {
        let assumed = mark.start_ns.saturating_sub(usual_gap).min(mark.end_ns);
        let begin = match before.replace(mark) {
            Some(before) if before.number.checked_add(1) == Some(mark.number) => before.end_ns,
            Some(before) => assumed.max(before.end_ns),
            None => assumed,
        };
        let (length_ns, period_ns) = (mark.length(), mark.end_ns.abs_diff(begin));
        Step { number: mark.number, end_ns: mark.end_ns, length_ns, period_ns, ..Step::default() }
    };
    marks.into_iter().map(step).collect()
}

/// The first and last number of each run of consecutive steps.
pub(super) fn runs(steps: &[Step]) -> Vec<i64> {
    let mut numbers: Vec<_> = steps.iter().map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).take(MOST_RUNS);
    runs.flat_map(|run| [run[0], run[run.len() - 1]]).collect()
}

/// Keeps `most` steps, such that hosts which share steps keep the same ones. Taking every nth
/// would hide a host that is slow on the others, so numbered steps are chosen by a hash.
pub(super) fn sample(steps: &mut Vec<Step>, most: usize, numbered: bool) {
    if numbered && steps.len() > most {
        steps.sort_by_key(|step| step.number.cast_unsigned().wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }
    steps.truncate(most);
    steps.sort_by_key(|step| step.end_ns);
}
