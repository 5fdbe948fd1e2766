//! What each rank has yet to finish, and how far it got in each process group.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sliceprof_trace::flight::{Dump, State};

/// A file's name may end in any number. No job has more ranks.
const MAX_RANKS: u32 = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Group {
    pub name: String,
    pub description: String,
    pub members: Vec<u32>,
}

/// The same on every rank that takes part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Operation {
    Collective {
        group: usize,
        number: i64,
    },
    /// The lower rank first. Where the dump does not name the peer, the rank itself twice.
    Transfer {
        group: usize,
        ends: [u32; 2],
    },
}

pub(super) struct Call {
    pub operation: Operation,
    pub name: String,
    pub input_sizes: Vec<Vec<i64>>,
    pub state: State,
}

#[derive(Default)]
pub(super) struct Rank {
    /// Oldest first.
    pub pending: Vec<Call>,
    /// By group: the last collective that it enqueued, and the last that it is known to have completed.
    pub progress: HashMap<usize, (i64, Option<i64>)>,
    pub other_counters: Vec<(i64, i64)>,
}

#[derive(Default)]
pub(super) struct Job {
    pub groups: Vec<Group>,
    pub ranks: BTreeMap<u32, Rank>,
    /// The ranks whose file is there, and could not be read.
    pub unreadable: BTreeSet<u32>,
    index: HashMap<Group, usize>,
}

impl Operation {
    pub fn group(self) -> usize {
        let (Self::Collective { group, .. } | Self::Transfer { group, .. }) = self;
        group
    }
}

impl Call {
    /// Whether no member can finish it before all have begun it.
    pub fn synchronizes(&self) -> bool {
        let name = self.name.to_lowercase().replace('_', "");
        ["allreduce", "allgather", "alltoall", "reducescatter", "barrier"]
            .iter()
            .any(|kind| name.contains(kind))
    }
}

impl Job {
    pub fn add(&mut self, rank: u32, dump: Dump) {
        let mut groups = HashMap::new();
        for (name, group) in dump.groups {
            let group = Group { name: name.clone(), description: group.description, members: group.ranks };
            let index = *self.index.entry(group).or_insert_with_key(|group| {
                self.groups.push(group.clone());
                self.groups.len() - 1
            });
            groups.insert(name, index);
        }
        let mut own = Rank { other_counters: dump.other_counters, ..Rank::default() };
        for entry in dump.entries {
            let Some(&group) = groups.get(&entry.group) else { continue };
            let operation = if entry.is_point_to_point {
                let peer = peer(&entry.operation, &self.groups[group]).unwrap_or(rank);
                Operation::Transfer { group, ends: [rank.min(peer), rank.max(peer)] }
            } else {
                // A group's collectives end in order, so those before its first entry have.
                let (enqueued, completed) =
                    own.progress.entry(group).or_insert((entry.number, entry.number.checked_sub(1)));
                *enqueued = entry.number.max(*enqueued);
                if entry.state == State::Completed {
                    *completed = Some(entry.number).max(*completed);
                }
                Operation::Collective { group, number: entry.number }
            };
            if entry.state != State::Completed {
                own.pending.push(Call {
                    operation,
                    name: entry.operation,
                    input_sizes: entry.input_sizes,
                    state: entry.state,
                });
            }
        }
        self.ranks.insert(rank, own);
    }

    /// Settles what no one dump can tell.
    pub fn finish(mut self) -> Self {
        // Before PyTorch 2.16, Gloo lists no members.
        let last = self.ranks.keys().chain(&self.unreadable).copied().filter(|rank| *rank < MAX_RANKS).max();
        for (index, group) in self.groups.iter_mut().enumerate().filter(|(_, group)| group.members.is_empty())
        {
            group.members = match group.name == Dump::DEFAULT_GROUP {
                true => last.iter().flat_map(|last| 0..=*last).collect(),
                false => self
                    .ranks
                    .iter()
                    .filter(|(_, own)| own.progress.contains_key(&index))
                    .map(|(rank, _)| *rank)
                    .collect(),
            };
        }
        // A retired collective that some member never enqueued has timed out.
        let slowest = |(index, group): (usize, &Group)| {
            group.members.iter().filter_map(|rank| Some(self.ranks.get(rank)?.progress.get(&index)?.0)).min()
        };
        let slowest: Vec<_> = self.groups.iter().enumerate().map(slowest).collect();
        let has_timed_out = |call: &Call| {
            matches!(call.operation, Operation::Collective { group, number } if Some(number) > slowest[group])
                && call.synchronizes()
        };
        for own in self.ranks.values_mut() {
            own.pending.retain(|call| call.state != State::Retired || has_timed_out(call));
        }
        self
    }

    pub fn members<'a>(&'a self, operation: &'a Operation) -> &'a [u32] {
        match operation {
            Operation::Collective { group, .. } => &self.groups[*group].members,
            Operation::Transfer { ends, .. } => ends,
        }
    }

    /// The ranks of the job whose dump was not read, in order.
    pub fn missing(&self) -> BTreeSet<u32> {
        let members = self.groups.iter().flat_map(|group| &group.members).chain(&self.unreadable);
        members.copied().filter(|rank| !self.ranks.contains_key(rank)).collect()
    }
}

/// `send 0->3` and `recv 0<-3` name their peer by its place in the group.
fn peer(operation: &str, group: &Group) -> Option<u32> {
    let (_, place) = operation.split_once("->").or_else(|| operation.split_once("<-"))?;
    let place: u32 = place.trim().parse().ok()?;
    match group.members.is_empty() {
        true => Some(place).filter(|_| group.name == Dump::DEFAULT_GROUP),
        false => group.members.get(place as usize).copied(),
    }
}
