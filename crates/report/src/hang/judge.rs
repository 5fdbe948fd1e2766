//! Finds the ranks that a hang waits for.
//!
//! A rank with a call pending is a victim, however many others wait for it. So the culprit is one that has nothing
//! pending, one whose calls the others have finished, one that disagrees with its group, or one that left no dump.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sliceprof_trace::flight::State;

use super::job::{Call, Job, Operation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    /// It has nothing pending, and has not entered the call.
    Absent,
    /// The others finished the call, and it never saw it end.
    DeviceFailed,
    /// It gave that number to another collective, or to other sizes.
    Mismatch,
    /// It waits in another call, for those that wait for it.
    OutOfOrder,
    /// It enqueued the call, which has started only on the others.
    NotStarted,
    NoDump,
}

#[derive(Default)]
pub(super) struct Judgement<'a> {
    /// Each with the call that shows it.
    pub culprits: BTreeMap<u32, (Fault, &'a Call)>,
    /// Without culprits: the call at which the waits end, the ranks in it, and whether they wait in a circle or disagree.
    pub impasse: Option<(&'a Call, Vec<u32>, bool)>,
}

/// An operation that some ranks have pending.
struct Wait<'a> {
    calls: Vec<(u32, &'a Call)>,
    /// The ranks whose oldest call it is.
    front: Vec<u32>,
}

type Waits<'a> = BTreeMap<Operation, Wait<'a>>;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Absent,
    Entered,
    Finished,
    Unknown,
}

struct Judge<'a> {
    job: &'a Job,
    waits: Waits<'a>,
    /// By group: the first and the last number that any rank has pending.
    open: HashMap<usize, (i64, i64)>,
    found: Judgement<'a>,
}

pub(super) fn judge(job: &Job) -> Judgement<'_> {
    let mut judge = Judge::new(job);
    // One call can end on some members only, when another dies in it. Two in a row cannot.
    judge.find_failed_devices(2);
    judge.find_absent();
    judge.find_mismatches();
    judge.find_missing();
    if judge.found.culprits.is_empty() {
        judge.find_failed_devices(1);
    }
    if judge.found.culprits.is_empty() && judge.found.impasse.is_none() {
        judge.follow_waits();
    }
    judge.found
}

impl<'a> Judge<'a> {
    fn new(job: &'a Job) -> Self {
        let (mut waits, mut open) = (Waits::new(), HashMap::new());
        for (&rank, own) in &job.ranks {
            for (index, call) in own.pending.iter().enumerate() {
                let wait =
                    waits.entry(call.operation).or_insert(Wait { calls: Vec::new(), front: Vec::new() });
                if wait.calls.last().is_none_or(|(last, _)| *last != rank) {
                    wait.calls.push((rank, call));
                }
                wait.front.extend((index == 0).then_some(rank));
                if let Operation::Collective { group, number } = call.operation {
                    let (first, last) = open.entry(group).or_insert((number, number));
                    (*first, *last) = (number.min(*first), number.max(*last));
                }
            }
        }
        Self { job, waits, open, found: Judgement::default() }
    }

    fn part(&self, rank: u32, operation: Operation) -> Part {
        let Some(own) = self.job.ranks.get(&rank) else { return Part::Unknown };
        let Operation::Collective { group, number } = operation else {
            return if own.pending.is_empty() { Part::Absent } else { Part::Entered };
        };
        // With no entry in the group, the rank either stopped just before the open calls, or got through some.
        let by_counter = || {
            let (first, last) = *self.open.get(&group)?;
            let stopped =
                own.other_counters.iter().find(|(enqueued, _)| enqueued.checked_add(1) == Some(first));
            let counter =
                stopped.or_else(|| own.other_counters.iter().find(|(_, done)| (first..=last).contains(done)));
            counter.map(|(_, completed)| (*completed, Some(*completed)))
        };
        match own.progress.get(&group).copied().or_else(by_counter) {
            Some((_, completed)) if completed >= Some(number) => Part::Finished,
            Some((enqueued, _)) if enqueued >= number => Part::Entered,
            _ => Part::Absent,
        }
    }

    fn blame(&mut self, culprits: Vec<(u32, Fault, &'a Call)>) {
        for (rank, fault, call) in culprits {
            self.found.culprits.entry(rank).or_insert((fault, call));
        }
    }

    /// The waits of the ranks that are not at fault, those with the most ranks first.
    fn waits_of_victims(&self) -> Vec<(Operation, &Wait<'a>, &'a Call)> {
        let call = |wait: &Wait<'a>| {
            wait.calls.iter().find(|(rank, _)| !self.found.culprits.contains_key(rank)).map(|it| it.1)
        };
        let mut waits: Vec<_> =
            self.waits.iter().filter_map(|(operation, wait)| Some((*operation, wait, call(wait)?))).collect();
        waits.sort_by_key(|(_, wait, _)| std::cmp::Reverse(wait.front.len()));
        waits
    }

    /// After a GPU error a rank goes on enqueueing, and sees nothing end.
    fn find_failed_devices(&mut self, least: usize) {
        let is_finished = |operation: &&Operation| {
            self.job.members(operation).iter().any(|member| self.part(*member, **operation) == Part::Finished)
        };
        let finished: BTreeSet<_> = self.waits.keys().filter(is_finished).collect();
        let failed = self.job.ranks.iter().filter_map(|(rank, own)| {
            let overtaken =
                own.pending.iter().filter(|call| call.synchronizes() && finished.contains(&call.operation));
            let overtaken: Vec<_> = overtaken.collect();
            let operations: BTreeSet<_> = overtaken.iter().map(|call| call.operation).collect();
            Some((*rank, Fault::DeviceFailed, *overtaken.first().filter(|_| operations.len() >= least)?))
        });
        self.blame(failed.collect());
    }

    fn find_absent(&mut self) {
        let mut absent = Vec::new();
        for (operation, _, call) in self.waits_of_victims() {
            let is_idle = |rank: &u32| self.job.ranks.get(rank).is_some_and(|own| own.pending.is_empty());
            let idle = self.job.members(&operation).iter().copied().filter(is_idle);
            absent.extend(
                idle.filter(|rank| self.part(*rank, operation) == Part::Absent)
                    .map(|rank| (rank, Fault::Absent, call)),
            );
        }
        self.blame(absent);
    }

    fn find_mismatches(&mut self) {
        let (mut odd, mut impasse) = (Vec::new(), None);
        for (operation, wait, call) in self.waits_of_victims() {
            if wait.front.is_empty() || matches!(operation, Operation::Transfer { .. }) {
                continue;
            }
            let mut sorts = BTreeMap::<_, Vec<_>>::new();
            for (rank, call) in &wait.calls {
                // In other collectives, each member may give a size of its own.
                let sizes = matches!(&*call.name, "all_reduce" | "broadcast").then_some(&call.input_sizes);
                sorts.entry((&call.name, sizes)).or_default().push((*rank, *call));
            }
            match sorts.values().find(|calls| 2 * calls.len() > wait.calls.len()) {
                Some(usual) => {
                    let others = sorts.values().filter(|calls| calls.len() < usual.len()).flatten();
                    odd.extend(others.map(|(rank, _)| (*rank, Fault::Mismatch, usual[0].1)));
                }
                None => {
                    _ = impasse.get_or_insert((
                        call,
                        wait.calls.iter().map(|(rank, _)| *rank).collect(),
                        true,
                    ))
                }
            }
        }
        self.found.impasse = impasse;
        self.blame(odd);
    }

    /// A rank that left no dump is named only for a wait that nothing else explains: its file may just be lost.
    fn find_missing(&mut self) {
        let (job, is_explained) = (self.job, !self.found.culprits.is_empty());
        let missing = job.missing();
        if missing.len() > job.ranks.len() || self.found.impasse.is_some() {
            return;
        }
        // Of each: the collective at which others stand, a collective that lacks only it, and a transfer.
        let (mut awaited, mut lacked, mut transfers) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
        for (operation, wait, call) in self.waits_of_victims() {
            let (gone, present): (Vec<u32>, Vec<u32>) =
                job.members(&operation).iter().partition(|rank| missing.contains(rank));
            let has_entered = |rank: &u32| {
                self.part(*rank, operation) == Part::Entered && !self.found.culprits.contains_key(rank)
            };
            let lacks_no_other = if is_explained {
                present.iter().all(has_entered)
            } else {
                wait.front.len() == present.len()
            };
            let is_transfer = matches!(operation, Operation::Transfer { .. });
            for rank in gone.into_iter().filter(|rank| !(is_explained && job.unreadable.contains(rank))) {
                if !wait.front.is_empty() {
                    if is_transfer { &mut transfers } else { &mut awaited }.entry(rank).or_insert(call);
                }
                lacked.extend((lacks_no_other && !is_transfer).then_some(rank));
            }
        }
        awaited.retain(|rank, _| lacked.contains(rank));
        let named = if awaited.is_empty() && !is_explained { transfers } else { awaited };
        self.blame(named.into_iter().map(|(rank, call)| (rank, Fault::NoDump, call)).collect());
    }

    /// Goes from the call at which most ranks stand to that of a member which is elsewhere, until that ends or repeats.
    fn follow_waits(&mut self) {
        let waits = self.waits_of_victims();
        let Some(mut at) = waits.first().map(|(operation, ..)| *operation) else { return };
        let (mut path, mut seen) = (Vec::new(), HashMap::<_, usize>::new());
        let circle = loop {
            let wait = &self.waits[&at];
            let Some(&first) = wait.front.first() else { return };
            if let Some(from) = seen.insert(first, path.len()) {
                break path.split_off(from);
            }
            let fronts =
                self.job.members(&at).iter().filter_map(|rank| self.job.ranks.get(rank)?.pending.first());
            let elsewhere = fronts.map(|call| call.operation).find(|operation| *operation != at);
            path.push((wait.front.clone(), &self.job.ranks[&first].pending[0]));
            match elsewhere {
                Some(next) => at = next,
                None => break path.split_off(path.len() - 1),
            }
        };
        let Some((most, call)) = circle.iter().max_by_key(|(ranks, _)| ranks.len()).cloned() else { return };
        let state = |rank: &u32| self.job.ranks[rank].pending[0].state;
        let (fault, culprits): (_, Vec<u32>) = match &circle[..] {
            [_] if most.iter().any(|rank| state(rank) == State::Started) => (
                Fault::NotStarted,
                most.iter().copied().filter(|rank| state(rank) == State::Scheduled).collect(),
            ),
            // Of a longer circle, any link may be the wrong one.
            [(one, _), (other, _)] if one.len() != other.len() => {
                (Fault::OutOfOrder, if one.len() < other.len() { one } else { other }.clone())
            }
            _ => (Fault::OutOfOrder, Vec::new()),
        };
        let mut ranks: Vec<_> = circle.iter().flat_map(|(ranks, _)| ranks).copied().collect();
        ranks.sort_unstable();
        self.found.impasse = Some((call, ranks, circle.len() > 1));
        self.blame(culprits.into_iter().map(|rank| (rank, fault, call)).collect());
    }
}
