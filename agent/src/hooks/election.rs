//! Decides which hooked processes are the job, and declares them. Others may use JAX on the side.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sliceprof_core::ledger::{EndKind, Stage};
use sliceprof_core::link::Declared;
use sliceprof_core::process_name;
use sliceprof_core::spec::JobRef;
use tokio::time::timeout;

use super::{Hook, JobEvent, RunSettings};
use crate::agent::Agent;

/// A process that looks like a helper is the job after all if it steps for this long with no better one about.
const PROBATION: Duration = Duration::from_secs(3);

pub async fn run_forever(agent: &Agent, settings: &RunSettings) {
    loop {
        let hooks = agent.hooks.all.lock().clone();
        let mut chosen = choose(&hooks);
        chosen.iter().for_each(|hook| hook.needs_port.cancel());
        chosen.retain(|hook| hook.address().is_some());
        chosen
            .iter()
            .for_each(|hook| hook.watched.set_stage(Stage::Rank { rank: hook.rank, size: hook.size }));
        for hook in &hooks {
            let is_chosen = chosen.iter().any(|other| Arc::ptr_eq(hook, other));
            if !hook.is_target.swap(is_chosen, Ordering::Relaxed) && is_chosen && !hook.has_store {
                agent.hooks.events.send(JobEvent::Alone { size: hook.size });
            }
        }
        tell_of_rivals(agent, &hooks, &chosen);
        agent.hooks.all.lock().retain(|hook| hook.is_target() || !hook.has_ended());

        chosen.sort_by_key(|hook| hook.rank);
        let job = agent.hooks.name.to_declare(&settings.job);
        let targets: Vec<_> =
            chosen.iter().filter_map(|hook| declare(hook, job.clone()?, settings)).collect();
        agent.targets.send_if_modified(|known| std::mem::replace(known, targets.clone()) != targets);
        let _ = timeout(PROBATION / 4, agent.hooks.changed.notified()).await;
    }
}

fn is_training(hook: &Hook) -> bool {
    !hook.is_helper
        && hook.exit().is_none()
        && hook.connected.elapsed() > PROBATION
        && hook.reading().steps > 1
}

/// One agent watches one job. A second that trains beside it must not seem to be watched.
fn tell_of_rivals(agent: &Agent, hooks: &[Arc<Hook>], chosen: &[Arc<Hook>]) {
    let is_rival = |hook: &&Arc<Hook>| {
        let has_rank = |other: &Arc<Hook>| other.size != hook.size || other.rank == hook.rank;
        !hook.is_target() && is_training(hook) && chosen.iter().any(has_rank)
    };
    if let (Some(rival), Some(job)) =
        (hooks.iter().find(is_rival), chosen.iter().find(|hook| !hook.has_ended()))
    {
        let line = format!(
            "process {} takes steps too, and is not watched while process {} is; give each its own `sliceprof run`",
            rival.pid, job.pid
        );
        agent.hooks.say_once("rival", &line);
    }
}

/// At most one process for each rank, all of one job size.
fn choose(hooks: &[Arc<Hook>]) -> Vec<Arc<Hook>> {
    let is_proven = |hook: &Hook| {
        !hook.is_helper || hook.connected.elapsed() > PROBATION && hook.reading().step.is_some()
    };
    // As with `prep.py & train.py`: a process that trains on when the first has finished is the job now.
    let has_finished =
        |hook: &Arc<Hook>| hook.has_ended() && hook.exit().is_some_and(|end| end.kind == EndKind::Finished);
    let is_vacant = hooks.iter().filter(|hook| hook.is_target()).all(has_finished);
    let is_passed_over =
        |hook: &Hook| hook.was_passed_over.load(Ordering::Relaxed) && !(is_vacant && is_training(hook));
    let may_stand =
        |hook: &&Arc<Hook>| hook.is_target() || !hook.has_ended() && is_proven(hook) && !is_passed_over(hook);
    let mut candidates: Vec<_> = hooks.iter().filter(may_stand).cloned().collect();
    // The sort is stable, so among equals the one that came first keeps its rank.
    candidates.sort_by_key(|hook| (hook.has_ended(), Reverse(hook.size), hook.is_helper));
    let Some(best) = candidates.first().cloned() else { return candidates };
    if !best.has_ended() && !best.is_helper {
        for other in hooks.iter().filter(|hook| hook.size == 1 && !Arc::ptr_eq(hook, &best)) {
            other.was_passed_over.store(true, Ordering::Relaxed);
        }
    }
    // A target that has ended gives up its port too: the address is all that a capture knows it by.
    let (mut ranks, mut addresses) = (HashSet::new(), HashSet::new());
    candidates
        .retain(|hook| hook.size == best.size && ranks.insert(hook.rank) && addresses.insert(hook.address()));
    candidates
}

fn declare(hook: &Hook, job: JobRef, settings: &RunSettings) -> Option<Declared> {
    let declared = Declared {
        job,
        rank: hook.rank,
        size: hook.size,
        slice: hook.slice,
        address: hook.address()?,
        name: Some(process_name(&settings.host, hook.rank)),
        has_ended: hook.has_ended(),
    };
    declared.checked().ok()
}
