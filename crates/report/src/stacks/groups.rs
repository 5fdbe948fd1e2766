//! Ranks that do the same thing in the same place.

use std::collections::HashMap;

use super::Process;
use super::standing::{Rank, sites};
use crate::words::{clip, count, some_of};

pub(super) type Ranks<'r, 'a> = Vec<&'r Rank<'a>>;

/// Ranks with equal stacks: the most suspect first, and then the smallest.
pub(super) fn groups<'r, 'a>(ranks: impl IntoIterator<Item = &'r Rank<'a>>) -> Vec<Ranks<'r, 'a>> {
    let (mut groups, mut indexes) = (Vec::<Vec<_>>::new(), HashMap::new());
    for rank in ranks {
        let blocker = rank.blocker.map(|thread| sites(&thread.frames));
        let key = (rank.standing, sites(rank.frames), blocker, rank.pending());
        let index = *indexes.entry(key).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Vec::new());
        }
        groups[index].push(rank);
    }
    groups.sort_by_key(|group| (group[0].standing, group.len()));
    groups
}

/// `worker-2 (rank 2) is in load (data.py:3); 3 ranks are waiting on JAX in main (train.py:9)`
pub(super) fn describe<'r, 'a: 'r>(ranks: impl IntoIterator<Item = &'r Rank<'a>>) -> String {
    let groups = groups(ranks);
    let clause = |group: &Ranks| {
        format!("{} {} {}", name(group), if group.len() == 1 { "is" } else { "are" }, group[0].doing())
    };
    let mut clauses: Vec<_> = groups.iter().take(3).map(clause).collect();
    let more: usize = groups.iter().skip(3).map(Vec::len).sum();
    clauses.extend((more > 0).then(|| format!("{more} more elsewhere")));
    clauses.join("; ")
}

pub(super) fn name(group: &[&Rank]) -> String {
    match group {
        [Rank { process: Process { name, rank: Some(rank), .. }, .. }] => {
            format!("{} (rank {rank})", clip(name, 64))
        }
        [_] | [_, _] => some_of(&group.iter().map(|rank| &rank.process.name).collect::<Vec<_>>()),
        _ => count(group.len(), "rank"),
    }
}
