//! Sorts the Kineto traces of one folder into captures.
//!
//! PyTorch's trace handler writes every cycle of its schedule, and every run of the job, into the same folder.

use std::collections::{BTreeMap, HashMap};

use sliceprof_logdir::Session;
use sliceprof_trace::events::Contents;

use crate::Unreadable;

/// How far apart traces of the same steps may seem, as hosts' clocks differ.
const MAX_SKEW_NS: i64 = 10_000_000_000;

#[derive(Clone, Copy)]
pub(crate) struct Recording {
    rank: Option<u32>,
    world_size: Option<u32>,
    steps: Option<(i64, i64)>,
    start_ns: i64,
    stop_ns: i64,
}

impl Recording {
    pub fn of(contents: &Contents) -> Option<Self> {
        let (process, times) = (contents.torch.as_ref()?, contents.times);
        let (rank, world_size, steps) = (process.rank, process.world_size, process.steps);
        Some(Self { rank, world_size, steps, start_ns: times.start_ns?, stop_ns: times.stop_ns? })
    }

    fn is_with(&self, other: &Self) -> bool {
        let gap_ns = self.start_ns.max(other.start_ns).saturating_sub(self.stop_ns.min(other.stop_ns));
        let share_steps = self.steps.zip(other.steps).is_none_or(|(a, b)| a.0 <= b.1 && b.0 <= a.1);
        // Ranks that are profiled on demand start together, and need not be at the same step.
        let mostly_overlap = gap_ns.saturating_mul(2) < self.start_ns.saturating_sub(self.stop_ns);
        self.world_size == other.world_size && (mostly_overlap || share_steps && gap_ns <= MAX_SKEW_NS)
    }
}

/// The files to leave out, by index. The capture that is kept has the most ranks, and is the newest of any tie.
pub(crate) fn set_aside(
    session: &Session,
    mut files: Vec<(usize, Recording)>,
) -> BTreeMap<usize, Unreadable> {
    // A manifest says what belongs together.
    if !matches!(session.manifest(), Ok(None)) {
        return BTreeMap::new();
    }
    files.sort_by_key(|(_, recording)| std::cmp::Reverse(recording.start_ns));
    // Each capture has its newest recording, and its files by rank. A file with no rank is one of its own.
    let mut captures = Vec::<(Recording, HashMap<Result<u32, usize>, usize>)>::new();
    for (file, recording) in &files {
        let rank = recording.rank.ok_or(*file);
        match captures
            .iter_mut()
            .rev()
            .find(|(newest, ranks)| newest.is_with(recording) && !ranks.contains_key(&rank))
        {
            Some((_, ranks)) => drop(ranks.insert(rank, *file)),
            None => captures.push((*recording, HashMap::from([(rank, *file)]))),
        }
    }
    let Some((chosen, ranks)) = captures.iter().rev().max_by_key(|(_, ranks)| ranks.len()) else {
        return BTreeMap::new();
    };
    let aside = |&(file, recording): &(usize, Recording)| {
        let error = match (ranks.get(&recording.rank.ok_or(file)), recording.rank) {
            (Some(kept), _) if *kept == file => return None,
            (Some(kept), Some(rank)) if chosen.is_with(&recording) => {
                format!("it is a second trace of rank {rank}, beside {}; remove one", session.traces()[*kept].file())
            }
            _ => "it is of another capture than the traces that were read; give each capture a folder, or name its files".into(),
        };
        Some((file, Unreadable::new(&session.traces()[file], &error)))
    };
    files.iter().filter_map(aside).collect()
}
