//! Whether the job hangs, and how to say so.

use std::time::Duration;

use sliceprof_core::ledger::Diagnosis;
use sliceprof_core::steps::Assessment;
use sliceprof_core::time::human;
use sliceprof_trace::stacks::{ProcessState, Source, Stacks};

use super::Process;
use super::groups::{Ranks, describe, groups, name};
use super::standing::{self, Rank, Standing};
use super::suspects::{Reading, is_at_work, is_busy, is_lost, is_saving, read, select};
use crate::words::clip;

const MAX_LINE: usize = 400;
/// A rank is still stepping until it has been idle for both of these, and for twice what is usual in its loop.
const OVERDUE_MS: f64 = 2e3;
const OVERDUE_STEPS: f64 = 5.0;
/// Ranks start at their own pace. This stands in for the coordinator's limit, where there is none.
const START_GRACE_MS: f64 = 60e3;
/// Other work, or a checkpoint that all ranks wait in, is a hang after this long.
const SHARED_GRACE_MS: f64 = 600e3;

pub(super) struct Judgement<'a> {
    pub is_hang: bool,
    pub culprits: Vec<&'a Process>,
    pub cause: String,
    pub advice: String,
    /// The answer, in one line.
    pub line: String,
    /// Since any rank last stepped.
    pub idle_ms: Option<f64>,
}

pub(super) fn judge<'a>(ranks: &[Rank<'a>]) -> Judgement<'a> {
    let alive = || ranks.iter().filter_map(Rank::stacks).filter(|stacks| stacks.state != ProcessState::Gone);
    // What a silent rank last reported may be old.
    let answered = || alive().filter(|stacks| stacks.source == Source::Hook);
    let least = |stacks: &mut dyn Iterator<Item = &Stacks>| stacks.filter_map(|s| s.idle_ms).reduce(f64::min);
    let idle_ms = least(&mut answered()).or_else(|| least(&mut alive()));
    let no_hang = |cause: String, line: String| {
        let line = clip(&line, MAX_LINE);
        Judgement { is_hang: false, culprits: Vec::new(), cause, advice: String::new(), line, idle_ms }
    };
    if alive().next().is_none() {
        let cause = format!("the job has ended: {}", describe(ranks));
        return no_hang(cause.clone(), format!("No hang: {cause}."));
    }
    let step = alive().filter_map(|stacks| stacks.step).max();
    let is_stepping = alive().any(is_stepping);
    // A rank that never fetches a result goes on dispatching programs that fail for want of a peer.
    let has_lost_a_rank = matches!(read(ranks, true), Reading::Culprits(lost) if matches!(lost[0].standing, Standing::Gone | Standing::Failed));
    if let Some(step) = step.filter(|_| is_stepping && !has_lost_a_rank) {
        let lost = select(ranks, &[Standing::Gone, Standing::Stopped, Standing::Failed]);
        let but = if lost.is_empty() { String::new() } else { format!(" But {}.", describe(lost)) };
        let line = format!("No hang: the job is stepping, at step {step}.{but}");
        return no_hang("the job is stepping".into(), line);
    }

    let idle = idle_ms.unwrap_or(0.0);
    let since = match human(Duration::from_secs((idle / 1e3).round() as u64)) {
        _ if is_stepping && has_lost_a_rank => "steps still being dispatched".into(),
        idle if step.is_some() => format!("no step for {idle}"),
        idle => format!("no first step after {idle}"),
    };
    let hang = |culprits: Ranks<'_, 'a>, cause: String, said: String, advice: &str| {
        let pid = culprits.first().and_then(|rank| rank.stacks()?.pid);
        let advice = pid.map_or(advice.into(), |pid| advice.replace("PID", &pid.to_string()));
        let line = clip(&format!("The job hangs, with {since}: {said}."), MAX_LINE);
        let culprits = culprits.iter().map(|rank| rank.process).collect();
        Judgement { is_hang: true, culprits, cause, advice, line, idle_ms }
    };
    let not_yet = |cause: String| {
        no_hang(cause.clone(), format!("The job is paused, with {since}, and may still go on: {cause}."))
    };
    // A compilation or a checkpoint that is at work will finish, however long it has taken.
    let will_finish =
        |rank: &Rank| is_at_work(rank) && (rank.standing == Standing::Compiling || is_saving(rank));
    let is_patient = idle < SHARED_GRACE_MS || ranks.iter().any(will_finish);
    let is_untimed = alive().all(|stacks| stacks.step_time_ms.is_none());
    let limit = alive().filter_map(|stacks| stacks.stall_limit_ms).reduce(f64::max);
    let is_early = idle < limit.unwrap_or(START_GRACE_MS);
    let is_starting = |first: &Rank| match first.standing {
        Standing::Compiling => is_untimed && is_patient,
        _ => step.is_none() && is_early && !is_lost(first),
    };
    let may_go_on = |rank: &Rank| {
        let computes = rank.standing == Standing::WaitingOnJax && is_busy(rank);
        let is_passing = matches!(rank.standing, Standing::Compiling | Standing::Exiting);
        is_at_work(rank) || is_saving(rank) || computes || is_passing
    };
    let is_excused = limit.is_none_or(|limit| idle < limit) || ranks.iter().any(may_go_on);
    match read(ranks, is_patient) {
        Reading::Together(cause) if is_patient && is_excused => not_yet(cause),
        Reading::Together(cause) => match &groups(ranks)[..] {
            [only] if ranks.len() == 1 => {
                let doing = only[0].doing();
                hang(only.clone(), doing.trim_start_matches("in ").into(), cause, advice(only[0].standing))
            }
            [odd, rest] if odd.len() < rest.len() && odd[0].standing == rest[0].standing => {
                hang(odd.clone(), odd[0].doing(), cause, advice(odd[0].standing))
            }
            _ => hang(Vec::new(), cause.clone(), cause, SHARED_ADVICE),
        },
        Reading::Culprits(culprits) if is_starting(culprits[0]) => not_yet(describe(ranks)),
        Reading::Culprits(culprits) => {
            let (first, others) = (culprits[0], others(ranks, &culprits));
            let cause =
                if groups(culprits.clone()).len() == 1 { first.doing() } else { describe(culprits.clone()) };
            let said = describe(culprits.clone()) + &others;
            let cause = cause.trim_start_matches("in ").into();
            if is_patient && culprits.iter().all(|rank| is_at_work(rank)) {
                return Judgement {
                    culprits: culprits.iter().map(|rank| rank.process).collect(),
                    cause,
                    ..not_yet(said)
                };
            }
            hang(culprits, cause, said, advice(first.standing))
        }
        Reading::Diverged(apart) => {
            let cause = format!("the ranks run different programs: {}", describe(ranks));
            let culprits = if apart.len() * 2 <= ranks.len() { apart } else { Vec::new() };
            hang(culprits, cause.clone(), cause, DIVERGED_ADVICE)
        }
        // Until a step has been timed, a long one is no surprise.
        _ if is_untimed && is_early => not_yet(describe(ranks)),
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
    let overdue = stacks.stall_limit_ms.map_or(overdue, |limit| limit.min(overdue));
    let may_step = stacks.state != ProcessState::Stopped && !stacks.has_finished && stacks.failure.is_none();
    may_step && stacks.idle_ms.is_some_and(|idle| idle < overdue)
}

fn others(ranks: &[Rank], culprits: &[&Rank]) -> String {
    let waiting = select(ranks, &[Standing::WaitingOnJax]);
    let awaited = match &waiting[..] {
        [first, rest @ ..] if rest.iter().all(|rank| rank.pending() == first.pending()) => first.awaited(),
        _ => "for collectives".into(),
    };
    match (culprits[0].standing, waiting.len()) {
        (Standing::Unheard, _) => ", and so probably at fault, since no rank that was read is".into(),
        (_, 0) => String::new(),
        (_, 1) => format!("; 1 rank is waiting {awaited}"),
        (_, count) => format!("; {count} ranks are waiting {awaited}"),
    }
}

const SHARED_ADVICE: &str =
    "Look at what the ranks share there, such as a file system, a bucket or a data service.";
const DIVERGED_ADVICE: &str = "Every rank must run the same programs in the same order. Look for a condition that differs between ranks.";
const PROGRAM_ADVICE: &str = "Python's stacks end where the program begins. Look for a loop or a custom call that does \
    not end, for ranks that run different programs, and in the runtime's log for a failed device or link.";

fn advice(standing: Standing) -> &'static str {
    match standing {
        Standing::Gone => {
            "Read that process's log, and its host's for an out-of-memory kill or a preemption."
        }
        Standing::Stopped => {
            "Find what stopped the process. In its container or on its host, `kill -CONT PID` lets it go on."
        }
        Standing::Failed | Standing::FailedInJax => "That process's log has the traceback.",
        Standing::Silent => {
            "Native code keeps the GIL there. `py-spy dump --native --pid PID` shows its frames."
        }
        Standing::Compiling => {
            "Only some ranks compile, so their shapes or code differ. `JAX_LOG_COMPILES=1` or `TORCH_LOGS=recompiles` shows what."
        }
        Standing::Exiting => "It left the loop before the others. Check that every rank has as many batches.",
        Standing::Unheard => "Check that host: it may be down or cut off, or only its agent may have died.",
        Standing::OutsideJax | Standing::Unknown | Standing::WaitingOnJax | Standing::Unread => {
            "Find what that line waits for. The rank's `.stacks.json` in the session has all of its threads."
        }
    }
}

/// The processes come in order of rank.
pub fn assess_stacks(processes: &[Process]) -> Assessment {
    let judgement = judge(&standing::of_all(processes));
    let ranks: Vec<_> = judgement.culprits.iter().filter_map(|process| process.rank).collect();
    Assessment {
        diagnosis: Diagnosis::new(judgement.is_hang, &ranks, &judgement.cause),
        finding: judgement.line,
        common_steps: Vec::new(),
    }
}
