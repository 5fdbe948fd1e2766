//! Whether the job hangs, and because of whom.
//!
//! The culprit need have neither the rarest stack nor the lowest step: in an asynchronous loop the one rank that
//! fetches the loss has both. So a rank is named for what it is doing, and the size of its group counts last.

use std::time::Duration;

use sliceprof_core::time::human;
use sliceprof_trace::stacks::{ProcessState, Source, Stacks};

use super::Process;
use super::standing::{Rank, Standing, groups};
use crate::words::{clip, count, some_of};

const MAX_LINE: usize = 400;
/// A rank is still stepping until it has been idle for both of these, and for twice what is usual in its loop.
const OVERDUE_MS: f64 = 2e3;
const OVERDUE_STEPS: f64 = 5.0;
/// Ranks start at their own pace.
const START_GRACE_MS: f64 = 60e3;
/// What every rank does together, such as a checkpoint, is a hang after this long.
const SHARED_GRACE_MS: f64 = 600e3;
/// Processes that ended within this of each other cannot be put in order.
const SAME_END_MS: f64 = 1e3;
/// A process that uses fewer cores is idle.
const BUSY_CORES: f64 = 0.1;

pub(super) struct Judgement<'a> {
    pub is_hang: bool,
    pub culprits: Vec<&'a Process>,
    pub cause: String,
    pub advice: &'static str,
    /// The answer, in one line.
    pub line: String,
    /// Since any rank last stepped.
    pub idle_ms: Option<f64>,
}

type Ranks<'r, 'a> = Vec<&'r Rank<'a>>;

enum Reading<'r, 'a> {
    Culprits(Ranks<'r, 'a>),
    /// All wait on JAX, and this one alone computes.
    InProgram(&'r Rank<'a>),
    /// No rank holds up the others. This says what they are doing.
    Together(String),
    CannotTell(String),
}

pub(super) fn judge<'a>(ranks: &[Rank<'a>]) -> Judgement<'a> {
    let alive = || ranks.iter().filter_map(Rank::stacks).filter(|stacks| stacks.state != ProcessState::Gone);
    // What a silent rank last reported may be old.
    let answered = || alive().filter(|stacks| stacks.source == Source::Hook);
    let least = |stacks: &mut dyn Iterator<Item = &Stacks>| stacks.filter_map(|s| s.idle_ms).reduce(f64::min);
    let idle_ms = least(&mut answered()).or_else(|| least(&mut alive()));
    let no_hang = |cause: String, line: String| {
        let line = clip(&line, MAX_LINE);
        Judgement { is_hang: false, culprits: Vec::new(), cause, advice: "", line, idle_ms }
    };
    if alive().next().is_none() {
        let cause = format!("the job has ended: {}", describe(ranks));
        return no_hang(cause.clone(), format!("No hang: {cause}."));
    }
    let step = alive().filter_map(|stacks| stacks.step).max();
    if let Some(step) = step.filter(|_| alive().any(is_stepping)) {
        let lost = select(ranks, &[Standing::Gone, Standing::Stopped, Standing::Failed]);
        let but = if lost.is_empty() { String::new() } else { format!(" But {}.", describe(lost)) };
        return no_hang(
            "the job is stepping".into(),
            format!("No hang: the job is stepping, at step {step}.{but}"),
        );
    }

    let idle = idle_ms.unwrap_or(0.0);
    let since = match human(Duration::from_secs((idle / 1e3).round() as u64)) {
        idle if step.is_some() => format!("no step for {idle}"),
        idle => format!("no first step after {idle}"),
    };
    let hang = |culprits: Ranks<'_, 'a>, cause: String, said: String, advice| {
        let line = clip(&format!("The job hangs, with {since}: {said}."), MAX_LINE);
        let culprits = culprits.iter().map(|rank| rank.process).collect();
        Judgement { is_hang: true, culprits, cause, advice, line, idle_ms }
    };
    let not_yet = |cause: String| no_hang(cause.clone(), format!("No hang so far, with {since}: {cause}."));
    // A compiler that is at work will finish, however long it has taken.
    let is_compiling = ranks.iter().any(|rank| rank.standing == Standing::Compiling && is_busy(rank));
    match read(ranks) {
        Reading::Together(cause) if idle < SHARED_GRACE_MS || is_compiling => not_yet(cause),
        Reading::Together(cause) => match &groups(ranks)[..] {
            [odd, rest] if odd.len() < rest.len() && odd[0].standing == rest[0].standing => {
                hang(odd.clone(), odd[0].doing(), cause, advice(odd[0].standing))
            }
            _ => hang(Vec::new(), cause.clone(), cause, SHARED_ADVICE),
        },
        Reading::Culprits(culprits) if step.is_none() && idle < START_GRACE_MS && !is_lost(culprits[0]) => {
            not_yet(describe(ranks))
        }
        Reading::Culprits(culprits) => {
            let (first, others) = (culprits[0], others(ranks, &culprits));
            let cause =
                if groups(culprits.clone()).len() == 1 { first.doing() } else { describe(culprits.clone()) };
            let said = describe(culprits.clone()) + &others;
            hang(culprits, cause.trim_start_matches("in ").into(), said, advice(first.standing))
        }
        // Until a step has been timed, a long one is no surprise.
        _ if alive().all(|stacks| stacks.step_time_ms.is_none()) && idle < START_GRACE_MS => {
            not_yet(describe(ranks))
        }
        Reading::InProgram(rank) => {
            let cause = format!("inside the compiled program, {}", rank.doing());
            let said = format!("{} alone uses CPU, {cause}", name(&[rank]));
            hang(vec![rank], cause, said, PROGRAM_ADVICE)
        }
        Reading::CannotTell(why) => {
            let cause = format!("the stacks cannot tell which rank is at fault: {why}");
            hang(Vec::new(), cause.clone(), cause, PROGRAM_ADVICE)
        }
    }
}

fn is_stepping(stacks: &Stacks) -> bool {
    let steps = stacks.step_time_ms.unwrap_or(0.0) * OVERDUE_STEPS;
    let overdue = OVERDUE_MS.max(steps).max(stacks.usual_idle_ms.unwrap_or(0.0) * 2.0);
    let may_step = stacks.state != ProcessState::Stopped && !stacks.has_finished && stacks.failure.is_none();
    may_step && stacks.idle_ms.is_some_and(|idle| idle < overdue)
}

/// The rules, in their order.
fn read<'r, 'a>(ranks: &'r [Rank<'a>]) -> Reading<'r, 'a> {
    use Standing::*;
    let select = |standings: &[Standing]| select(ranks, standings);
    let known = ranks.len() - select(&[Unheard, Unread]).len();
    let is_most = |some: usize| some * 2 > known;
    let is_anyone_held = !select(&[WaitingOnJax, FailedInJax]).is_empty();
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
    let are_shared = |tasks: usize, is_in: fn(&Rank) -> bool| is_most(tasks) && busy.iter().all(|r| is_in(r));
    if are_shared(compiling.len(), |rank| rank.standing != OutsideJax) || are_shared(saving, is_saving) {
        return together();
    }
    if is_anyone_held || is_most(select(&[Unknown]).len()) {
        let tiers = [&[Silent][..], &[OutsideJax], &[Compiling], &[Exiting]];
        if let Some(suspects) = tiers.into_iter().map(select).find(|suspects| !suspects.is_empty()) {
            return Reading::Culprits(suspects);
        }
    } else {
        return together();
    }
    read_waiters(ranks)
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
    match (&computing[..], &raised[..]) {
        _ if computing.len() == ranks.len() => Reading::Together("every rank is computing".into()),
        ([only], []) if is_far_ahead(only) && waiting.len() > 1 => Reading::InProgram(only),
        ([], _) if !unheard.is_empty() && unheard.len() * 2 <= ranks.len() => Reading::Culprits(unheard),
        (_, [_]) if waiting.len() + 1 == ranks.len() && !waiting.is_empty() => Reading::Culprits(raised),
        _ if raised.len() == ranks.len() => Reading::Together(describe(ranks)),
        _ => Reading::CannotTell(describe(ranks)),
    }
}

fn select<'r, 'a>(ranks: &'r [Rank<'a>], standings: &[Standing]) -> Ranks<'r, 'a> {
    ranks.iter().filter(|rank| standings.contains(&rank.standing)).collect()
}

fn is_lost(rank: &Rank) -> bool {
    rank.standing <= Standing::Failed
}

fn is_busy(rank: &Rank) -> bool {
    rank.stacks().and_then(|stacks| stacks.compute_cpu).is_some_and(|cores| cores >= BUSY_CORES)
}

fn is_saving(rank: &Rank) -> bool {
    rank.frames.iter().any(|frame| {
        let function = frame.function.to_lowercase();
        frame.file.contains("/orbax/checkpoint/")
            || frame.file.ends_with("/jax/experimental/array_serialization/serialization.py")
            || function.contains("save") && !frame.is_jax()
            || ["checkpoint", "ckpt"].iter().any(|word| function.contains(word)) && !frame.is_jax()
    })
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

/// `worker-2 (rank 2) is in load (data.py:3); 3 ranks are waiting on JAX in main (train.py:9)`
fn describe<'r, 'a: 'r>(ranks: impl IntoIterator<Item = &'r Rank<'a>>) -> String {
    let groups = groups(ranks);
    let clause = |group: &Ranks| {
        format!("{} {} {}", name(group), if group.len() == 1 { "is" } else { "are" }, group[0].doing())
    };
    let mut clauses: Vec<_> = groups.iter().take(3).map(clause).collect();
    let more: usize = groups.iter().skip(3).map(Vec::len).sum();
    clauses.extend((more > 0).then(|| format!("{more} more elsewhere")));
    clauses.join("; ")
}

fn name(group: &[&Rank]) -> String {
    match group {
        [Rank { process: Process { name, rank: Some(rank), .. }, .. }] => {
            format!("{} (rank {rank})", clip(name, 64))
        }
        [_] | [_, _] => some_of(&group.iter().map(|rank| &rank.process.name).collect::<Vec<_>>()),
        _ => count(group.len(), "rank"),
    }
}

fn others(ranks: &[Rank], culprits: &[&Rank]) -> String {
    let waiting = select(ranks, &[Standing::WaitingOnJax]).len();
    match (culprits[0].standing, waiting) {
        (Standing::Unheard, _) => ", and so probably at fault, since no rank that was read is".into(),
        (_, 0) => String::new(),
        (_, 1) => "; 1 rank is waiting on JAX".into(),
        _ => format!("; {waiting} ranks are waiting on JAX"),
    }
}

const SHARED_ADVICE: &str =
    "Look at what the ranks share there, such as a file system, a bucket or a data service.";
const PROGRAM_ADVICE: &str = "Python's stacks end where the program begins. Look for a loop or a custom call that does \
    not end, for ranks that run different programs, and in the runtime's log for a failed device or link.";

fn advice(standing: Standing) -> &'static str {
    match standing {
        Standing::Gone => {
            "Read that process's log, and its host's for an out-of-memory kill or a preemption."
        }
        Standing::Stopped => "Find what stopped the process. `kill -CONT PID` lets it go on.",
        Standing::Failed | Standing::FailedInJax => "That process's log has the traceback.",
        Standing::Silent => {
            "Native code keeps the GIL there. `py-spy dump --native --pid PID` shows its frames."
        }
        Standing::Compiling => {
            "Only some ranks compile, so their shapes or code differ. `JAX_LOG_COMPILES=1` shows what."
        }
        Standing::Exiting => "It left the loop before the others. Check that every rank has as many batches.",
        Standing::Unheard => "Check that host: it may be down or cut off, or only its agent may have died.",
        Standing::OutsideJax | Standing::Unknown | Standing::WaitingOnJax | Standing::Unread => {
            "Find what that line waits for. The rank's `.stacks.json` in the session has all of its threads."
        }
    }
}
