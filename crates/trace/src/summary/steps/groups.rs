//! Joins the runs of the main program into steps, and numbers them.

use std::ops::Range;

use super::launches::Launches;
use crate::names;
use crate::summary::prepass::{Mark, Program, Run, holding};
use sliceprof_core::statistics::{median, quantile};

/// The runs of one step.
pub(super) struct Group {
    pub runs: Range<usize>,
    /// The marker that launched the first.
    pub mark: Option<Mark>,
}

/// Gives the groups, and how many runs make a step.
pub(super) fn by_markers(marks: &[Mark], launches: &Launches) -> (Vec<Group>, usize) {
    let marks = spans(marks, &launches.all);
    let mut launched = vec![0_usize; marks.len()];
    launches.all.iter().filter_map(|at| holding(&marks, *at)).for_each(|mark| launched[mark] += 1);
    let sizes = launched.into_iter().filter(|count| *count > 0).map(|count| count as f64);
    let size = quantile(sizes, 0.6).map_or(1, |size| size.ceil() as usize);

    let owners: Vec<_> = launches.of_runs.iter().map(|at| holding(&marks, (*at)?)).collect();
    let (mut groups, mut from) = (Vec::new(), 0);
    for stretch in owners.chunk_by(|a, b| a == b) {
        let runs = from..from + stretch.len();
        match stretch[0] {
            Some(mark) => groups.push(Group { runs: runs.clone(), mark: Some(marks[mark]) }),
            // Runs that were launched before the first marker are counted back from it.
            None if from == 0 => groups.extend(chunks(runs.clone(), size, runs.len() % size)),
            None => groups.extend(chunks(runs.clone(), size, 0)),
        }
        from = runs.end;
    }
    (groups, size)
}

/// What each step's marker covers. Markers that share a number are one step. Where they hold no launch, as
/// one around the input does, each stands for the time until the next.
fn spans(marks: &[Mark], launches: &[i64]) -> Vec<Mark> {
    let mut marks = marks.to_vec();
    if marks.windows(2).all(|pair| pair[0].number == pair[1].number) && marks.len() > 1 {
        marks.iter_mut().for_each(|mark| mark.number = None);
    }
    marks.dedup_by(|next, kept| {
        let is_same = next.number.is_some() && next.number == kept.number;
        if is_same {
            kept.end_ns = next.end_ns;
        }
        is_same
    });
    let mut holders: Vec<_> = launches.iter().filter_map(|at| holding(&marks, *at)).collect();
    holders.dedup();
    if holders.is_empty() || holders.len() * 2 < marks.len().min(launches.len()) {
        for index in 1..marks.len() {
            marks[index - 1].end_ns = marks[index].start_ns.saturating_sub(1);
        }
    }
    marks
}

/// Without markers each run is a step, unless an optimizer's program follows every nth.
pub(super) fn without_markers(runs: &[Run], programs: &[Program]) -> (Vec<Group>, usize) {
    let accumulated = |optimizer: &Program| {
        let before = |update: &Run| runs.partition_point(|run| run.end_ns <= update.end_ns);
        let places: Vec<_> = optimizer.runs.iter().map(before).filter(|place| *place > 0).collect();
        let size = places.get(1)? - places[0];
        let is_regular = places.windows(2).all(|pair| pair[1] - pair[0] == size)
            && places[0] <= size
            && runs.len() - places.last()? <= size;
        (size > 1 && is_regular).then(|| (size, places[0] % size))
    };
    let optimizers = programs.iter().filter(|program| names::is_optimizer(&program.name));
    let (size, head) = optimizers.filter_map(accumulated).min().unwrap_or((1, 0));
    (chunks(0..runs.len(), size, head).collect(), size)
}

/// `head` runs, and then groups of `size`.
fn chunks(runs: Range<usize>, size: usize, head: usize) -> impl Iterator<Item = Group> {
    let rest = (runs.start + head..runs.end).step_by(size).map(move |from| from..runs.end.min(from + size));
    let all = (head > 0).then_some(runs.start..runs.start + head).into_iter().chain(rest);
    all.map(|runs| Group { runs, mark: None })
}

/// The usual difference between one number and the next.
pub(super) fn stride(numbers: impl IntoIterator<Item = Option<i64>>) -> i64 {
    let known: Vec<_> = (0_i64..).zip(numbers).filter_map(|(place, number)| Some((place, number?))).collect();
    let strides = known.windows(2).map(|pair| pair[1].1.saturating_sub(pair[0].1) / (pair[1].0 - pair[0].0));
    median(strides.filter(|stride| *stride > 0).map(|stride| stride as f64)).map_or(1, |stride| stride as i64)
}

/// Counts on, or back, from the numbers that markers gave. Without any, from 0.
pub(super) fn numbers(known: &[Option<i64>]) -> Vec<i64> {
    let stride = stride(known.iter().copied());
    let first = (0_i64..).zip(known).find_map(|(place, number)| Some((place, (*number)?)));
    let mut next = first.map_or(0, |(place, number)| number.saturating_sub(place.saturating_mul(stride)));
    let number = |known: &Option<i64>| {
        let number = known.unwrap_or(next);
        next = number.saturating_add(stride);
        number
    };
    known.iter().map(number).collect()
}
