//! One process's stacks: from its hook, or else from outside, with what the kernel says of it.

mod outside;
mod procfs;

use std::time::Duration;

use sliceprof_core::ledger::{End, EndKind};
use sliceprof_core::time::human;
use sliceprof_trace::stacks::{Activity, Failure, ProcessState, Source, Stacks};
use tokio::time::sleep;

use crate::hooks::{Ask, AskError, Hook};

/// A hook that can take the GIL answers in milliseconds. With the read from outside, all is over in under 4 s.
const HOOK_TIMEOUT: Duration = Duration::from_millis(1500);
const CPU_INTERVAL: Duration = Duration::from_millis(400);

/// Call while the hook still answers: by the time that it must be read from outside, it cannot agree to that.
pub(crate) fn allow_reading(hook: &Hook) {
    // A process can name only one reader. If it has named everybody, as MPI does, that must stand.
    if !procfs::is_readable(hook.pid) {
        hook.tell(Ask::AllowReader { pid: std::process::id() });
    }
}

/// Never fails: that a process is silent or gone is itself the evidence.
pub(crate) async fn take(hook: &Hook, stall_after: Duration) -> Stacks {
    let state = || match procfs::state(hook.pid) {
        ProcessState::Unknown if hook.has_ended() => ProcessState::Gone,
        state => state,
    };
    let answer = match state() {
        ProcessState::Gone => Err(AskError::Ended),
        _ if hook.has_ended() => Err(AskError::Ended),
        ProcessState::Stopped => Err(AskError::Silent),
        _ => ask(hook).await,
    };
    let mut stacks = match answer {
        Ok(stacks) => Stacks { source: Source::Hook, ..stacks },
        Err(_) if state() == ProcessState::Gone => Stacks::default(),
        Err(error) => read_from_outside(hook, &error).await,
    };
    if state() != ProcessState::Gone {
        let activity = stacks.stepping_thread().map(|it| it.activity).unwrap_or_default();
        let waits_on_thread = activity == Activity::WaitingOnThread;
        let ids = |is_stepping| {
            let threads =
                stacks.threads.iter().filter(|it| it.is_stepping == is_stepping && it.name.is_some());
            Vec::from_iter(threads.filter_map(|thread| thread.id))
        };
        let helpers = ids(false);
        let working = match activity {
            Activity::WaitingOnThread => [ids(true), helpers.clone()].concat(),
            // A compiler has threads of its own.
            Activity::Compiling => {
                procfs::threads(hook.pid).into_iter().filter(|id| !helpers.contains(id)).collect()
            }
            _ => ids(true),
        };
        let usage = procfs::Usage::begin(hook.pid, helpers, working);
        let workers =
            async { if waits_on_thread { outside::read_workers(hook.pid).await } else { Vec::new() } };
        let (workers, ()) = tokio::join!(workers, sleep(CPU_INTERVAL));
        stacks.threads.extend(workers);
        if let Some(used) = usage.and_then(procfs::Usage::end) {
            (stacks.cpu, stacks.compute_cpu, stacks.work) =
                (Some(used.cpu), Some(used.compute_cpu), Some(used.work));
        }
    }

    let (reading, state, exit) = (hook.reading(), state(), hook.exit());
    let has_finished = exit.as_ref().is_some_and(End::is_orderly);
    let failure =
        exit.filter(|end| end.is_own_word && !has_finished).map(|end| failure(end, stacks.failure.take()));
    let stacks = Stacks {
        format: Stacks::FORMAT,
        state,
        pid: Some(hook.pid),
        step: reading.step,
        step_time_ms: reading.pace.map(milliseconds),
        idle_ms: Some(milliseconds(reading.idle)),
        usual_idle_ms: reading.pace.map(|pace| milliseconds(pace.saturating_mul(reading.unseen_steps))),
        stall_limit_ms: reading.stall_limit(stall_after).map(milliseconds),
        has_finished,
        framework: hook.has_kineto.then(|| "PyTorch".into()),
        failure,
        gone_ms: (state == ProcessState::Gone).then(|| milliseconds(hook.silent_for())),
        ..stacks
    };
    stacks.bounded()
}

/// A hook that kept reporting for most of the stall is only slow, as on a busy host. It is asked again, and is not
/// called silent, which would blame the GIL.
async fn ask(hook: &Hook) -> Result<Stacks, AskError> {
    let once = || hook.ask(Ask::Stacks, HOOK_TIMEOUT);
    match once().await {
        Err(AskError::Silent) if hook.silent_for() * 2 < hook.reading().idle => match once().await {
            Err(AskError::Silent) => {
                Ok(Stacks { problem: Some("its hook was too slow to answer".into()), ..Stacks::default() })
            }
            answer => answer,
        },
        answer => answer,
    }
}

async fn read_from_outside(hook: &Hook, error: &AskError) -> Stacks {
    let why = match error {
        AskError::Silent => {
            format!(
                "its hook has been silent for {}",
                human(Duration::from_secs(hook.silent_for().as_secs()))
            )
        }
        // By now the id may be another process's.
        AskError::Ended => {
            let problem = Some("the process lives, but its hook's connection was closed".into());
            return Stacks { source: Source::Hook, problem, ..Stacks::default() };
        }
        AskError::Failed(_) => error.to_string(),
    };
    match outside::read(hook.pid).await {
        Ok(threads) => {
            let problem = Some(format!("{why}, so it was read from outside"));
            Stacks { source: Source::Outside, problem, threads, ..Stacks::default() }
        }
        Err(cause) => {
            // A hook that fails is not silent.
            let source = if matches!(error, AskError::Silent) { Source::None } else { Source::Hook };
            Stacks { source, problem: Some(format!("{why}, and {cause}")), ..Stacks::default() }
        }
    }
}

/// `traceback` is the hook's, and is lost with the process.
fn failure(End { kind, what, .. }: End, traceback: Option<Failure>) -> Failure {
    let is_from_jax = matches!(kind, EndKind::Aborted | EndKind::TimedOut);
    match traceback.filter(|_| what.starts_with("raised")) {
        // Its frames give the place.
        Some(raised) => Failure { what: what.split(" in ").next().unwrap_or_default().into(), ..raised },
        None => Failure { what, is_from_jax, frames: Vec::new() },
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
