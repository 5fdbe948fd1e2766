//! One process's stacks: from its hook, or else from outside, with what the kernel says of it.

mod outside;
mod procfs;

use std::time::Duration;

use sliceprof_core::time::human;
use sliceprof_trace::stacks::{Failure, ProcessState, Source, Stacks};
use tokio::time::sleep;

use crate::hooks::{Ask, AskError, End, Hook};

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
pub(crate) async fn take(hook: &Hook) -> Stacks {
    let state = || match procfs::state(hook.pid) {
        ProcessState::Unknown if hook.end().is_some() => ProcessState::Gone,
        state => state,
    };
    let answer = match state() {
        ProcessState::Gone => Err(AskError::Ended),
        _ if hook.end().is_some() => Err(AskError::Ended),
        ProcessState::Stopped => Err(AskError::Silent),
        _ => hook.ask::<Stacks>(Ask::Stacks, HOOK_TIMEOUT).await,
    };
    let mut stacks = match answer {
        Ok(stacks) => Stacks { source: Source::Hook, ..stacks },
        Err(_) if state() == ProcessState::Gone => Stacks::default(),
        Err(error) => read_from_outside(hook, &error).await,
    };
    if state() != ProcessState::Gone {
        let helpers = stacks.threads.iter().filter(|thread| !thread.is_stepping && thread.name.is_some());
        let usage = procfs::Usage::begin(hook.pid, helpers.filter_map(|thread| thread.id).collect());
        sleep(CPU_INTERVAL).await;
        (stacks.cpu, stacks.compute_cpu) = usage.and_then(procfs::Usage::end).unzip();
    }

    let (progress, state) = (hook.progress(), state());
    let failure = match hook.exit() {
        Some(End::Failed(what)) => Some(failure(what, stacks.failure.take())),
        _ => None,
    };
    let stacks = Stacks {
        format: Stacks::FORMAT,
        state,
        pid: Some(hook.pid),
        step: progress.step,
        step_time_ms: progress.step_time.map(milliseconds),
        idle_ms: Some(milliseconds(progress.idle)),
        usual_idle_ms: Some(milliseconds(progress.usual_idle)),
        has_finished: hook.exit() == Some(End::Orderly),
        failure,
        gone_ms: (state == ProcessState::Gone).then(|| milliseconds(hook.silent_for())),
        ..stacks
    };
    stacks.bounded()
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
fn failure(what: String, traceback: Option<Failure>) -> Failure {
    let is_from_jax = what.ends_with("JaxRuntimeError") || what.ends_with("XlaRuntimeError");
    let traceback = traceback.filter(|_| what.starts_with("raised"));
    Failure { what, ..traceback.unwrap_or(Failure { is_from_jax, ..Failure::default() }) }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
