//! Which ranks hold up a job that has stopped stepping.
//!
//! The culprit need have neither the rarest stack nor the lowest step: in an asynchronous loop the one rank that
//! fetches the loss has both. So a rank is named for what it is doing, and the size of its group counts last.

use std::collections::HashSet;

use sliceprof_trace::stacks::Frame;

use super::groups::{Ranks, describe, groups};
use super::standing::{Rank, Standing};

/// Processes that ended within this of each other cannot be put in order.
const SAME_END_MS: f64 = 1e3;
/// A process that uses fewer cores is idle.
const BUSY_CORES: f64 = 0.1;
/// More than a log or a poll moves.
const BUSY_BYTES_PER_SECOND: u64 = 64 << 10;

pub(super) enum Reading<'r, 'a> {
    Culprits(Ranks<'r, 'a>),
    /// All wait on JAX, and this one alone computes.
    InProgram(&'r Rank<'a>),
    /// These wait in a program that the others have not run.
    Diverged(Ranks<'r, 'a>),
    /// No rank holds up the others. This says what they are doing.
    Together(String),
    CannotTell(String),
}

/// The rules, in their order.
pub(super) fn read<'r, 'a>(ranks: &'r [Rank<'a>], is_patient: bool) -> Reading<'r, 'a> {
    use Standing::*;
    let select = |standings: &[Standing]| select(ranks, standings);
    let known = ranks.len() - select(&[Unheard, Unread]).len();
    let is_most = |some: usize| some * 2 > known;
    // On a CPU, NumPy waits for an array in native code, where only the unfinished run shows it.
    let awaits_a_run = |rank: &&Rank| rank.stacks().is_some_and(|stacks| stacks.unfinished_runs > Some(0));
    let is_anyone_held =
        !select(&[WaitingOnJax, FailedInJax]).is_empty() || select(&[Unknown]).iter().any(awaits_a_run);
    let together = || Reading::Together(describe(ranks));

    let stopped = select(&[Stopped]);
    if stopped.len() == known {
        return together();
    }
    // When most ranks have left and nobody waits for them, the rest are finishing their own work.
    let lost = first_to_end(select(&[Gone, Stopped, Failed]));
    if !lost.is_empty() && (is_anyone_held || !stopped.is_empty() || !is_most(lost.len())) {
        return Reading::Culprits(lost);
    }

    let (busy, compiling) = (select(&[Silent, OutsideJax, Compiling]), select(&[Compiling]));
    // Ranks reach the end of a shared task at different times, and the first then wait.
    let saving = ranks.iter().filter(|rank| is_saving(rank)).count();
    let are_shared = |tasks: usize, is_in: fn(&Rank) -> bool| {
        is_most(tasks) && !busy.is_empty() && busy.iter().all(|r| is_in(r))
    };
    let is_shared =
        are_shared(compiling.len(), |rank| rank.standing != OutsideJax) || are_shared(saving, is_saving);
    // A call that is at work, and has no run to wait for, is the rank's own: NumPy's, for one.
    let is_own_call =
        |rank: &Rank| is_at_work(rank) && rank.stacks().is_some_and(|it| it.unfinished_runs == Some(0));
    let may_be_held = select(&[Unknown]).into_iter().filter(|rank| !is_own_call(rank)).count();
    if is_shared && is_patient || !is_anyone_held && !is_most(may_be_held) {
        return together();
    }
    let mut tiers = [Silent, OutsideJax, Compiling, Exiting].into_iter().map(|standing| select(&[standing]));
    match tiers.find(|suspects| !suspects.is_empty()) {
        Some(suspects) => Reading::Culprits(without_the_crowd(suspects)),
        None => read_waiters(ranks),
    }
}

/// Among suspects in several places, the largest group may be waiting for the rest, at a barrier that is not JAX's.
fn without_the_crowd<'r, 'a>(suspects: Ranks<'r, 'a>) -> Ranks<'r, 'a> {
    let mut groups = groups(suspects);
    if matches!(&groups[..], [.., next, largest] if next.len() < largest.len()) {
        groups.pop();
    }
    let mut suspects = groups.concat();
    suspects.sort_by_key(|rank| rank.process.rank);
    suspects
}

/// Every rank that was read is in JAX, or may be.
fn read_waiters<'r, 'a>(ranks: &'r [Rank<'a>]) -> Reading<'r, 'a> {
    use Standing::*;
    let select = |standings: &[Standing]| select(ranks, standings);
    let (unheard, raised, waiting) =
        (select(&[Unheard]), select(&[FailedInJax]), select(&[WaitingOnJax, Unknown]));
    let cores = |rank: &Rank| rank.stacks().and_then(|stacks| stacks.compute_cpu);
    // On an accelerator the program's work is not the host's, and a waiting host may spin.
    let is_on_cpu =
        |rank: &&Rank| rank.stacks().is_some_and(|stacks| stacks.platform.as_deref() == Some("cpu"));
    let computing: Ranks = waiting.iter().copied().filter(is_on_cpu).filter(|rank| is_busy(rank)).collect();
    let is_far_ahead = |only: &Rank| {
        let quarter = cores(only).unwrap_or(0.0) / 4.0;
        waiting.iter().filter(|rank| cores(rank).is_none_or(|cores| cores > quarter)).count() == 1
    };
    let diverged = diverged(&waiting);
    match (&computing[..], &raised[..]) {
        _ if !diverged.is_empty() => Reading::Diverged(diverged),
        _ if computing.len() == ranks.len() => Reading::Together("every rank is computing".into()),
        ([only], []) if is_far_ahead(only) && waiting.len() > 1 => Reading::InProgram(only),
        ([], _) if !unheard.is_empty() && unheard.len() * 2 <= ranks.len() => Reading::Culprits(unheard),
        (_, [_]) if waiting.len() + 1 == ranks.len() && !waiting.is_empty() => Reading::Culprits(raised),
        _ if raised.len() == ranks.len() => Reading::Together(describe(ranks)),
        _ => Reading::CannotTell(describe(ranks)),
    }
}

/// The ranks that are in another program where a peer, after as many runs of the main one, is in the next of those.
fn diverged<'r, 'a>(waiting: &[&'r Rank<'a>]) -> Ranks<'r, 'a> {
    let running = |rank: &Rank| rank.stacks()?.running;
    let in_main = waiting.iter().filter_map(|rank| running(rank)).filter(|run| run.is_main);
    let in_main: HashSet<_> = in_main.map(|run| run.main_runs).collect();
    let is_apart =
        |rank: &&Rank| running(rank).is_some_and(|run| !run.is_main && in_main.contains(&run.main_runs));
    waiting.iter().copied().filter(is_apart).collect()
}

/// Whether it visibly computes, reads or writes, and so may be done some time.
pub(super) fn is_at_work(rank: &Rank) -> bool {
    let work = rank.stacks().and_then(|stacks| stacks.work).unwrap_or_default();
    match rank.standing {
        // Compilers and checkpointers work on threads of their own.
        Standing::Compiling => work.demand >= BUSY_CORES || is_busy(rank),
        Standing::OutsideJax | Standing::Unknown => {
            work.cpu.max(work.demand) >= BUSY_CORES
                || work.bytes_per_second >= BUSY_BYTES_PER_SECOND
                || is_saving(rank) && is_busy(rank)
        }
        _ => false,
    }
}

pub(super) fn select<'r, 'a>(ranks: &'r [Rank<'a>], standings: &[Standing]) -> Ranks<'r, 'a> {
    ranks.iter().filter(|rank| standings.contains(&rank.standing)).collect()
}

pub(super) fn is_lost(rank: &Rank) -> bool {
    rank.standing <= Standing::Failed
}

pub(super) fn is_busy(rank: &Rank) -> bool {
    rank.stacks().and_then(|stacks| stacks.compute_cpu).is_some_and(|cores| cores >= BUSY_CORES)
}

/// The loop's own function may have such a name too, so a rank that waits for a step does not count.
pub(super) fn is_saving(rank: &Rank) -> bool {
    let is_in = |folder: &str| rank.frames.iter().any(|frame| frame.file.contains(folder));
    let is_named = |frame: &Frame| {
        let has = |words: &[&str]| words.iter().any(|word| frame.function.contains(word));
        !frame.is_framework() && has(&["save", "checkpoint", "ckpt"]) && !has(&["restore", "load"])
    };
    let may_save = rank.standing != Standing::WaitingOnJax || is_in("/multihost_utils.py");
    is_in("/orbax/checkpoint/")
        || is_in("/array_serialization/")
        || may_save && rank.frames.iter().any(is_named)
}

/// JAX aborts the peers of a rank that is lost. So a rank that is still there came first, or else the first to go.
fn first_to_end<'r, 'a>(mut lost: Ranks<'r, 'a>) -> Ranks<'r, 'a> {
    let gone_ms = |rank: &Rank| rank.stacks().and_then(|stacks| stacks.gone_ms);
    if lost.iter().any(|rank| rank.standing == Standing::Stopped) {
        lost.retain(|rank| rank.standing == Standing::Stopped);
    } else if let Some(first) = lost.iter().filter_map(|rank| gone_ms(rank)).reduce(f64::max) {
        lost.retain(|rank| gone_ms(rank).is_some_and(|gone| gone >= first - SAME_END_MS));
    }
    lost
}
