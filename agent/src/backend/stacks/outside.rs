//! Reads a process's Python stacks from its memory, with py-spy. The process is not paused or signalled.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use sliceprof_trace::stacks::{Activity, Frame, Thread};
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Memory that changes during a read makes it fail, about one time in three for a busy process.
const TRIES: usize = 10;
const MAX_WORKERS: usize = 32;
const HOOK_FOLDERS: [&str; 2] = ["/_sliceprof_hook/", "/sliceprof/hook/"];

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("this agent may not read its memory; that needs SYS_PTRACE, or kernel.yama.ptrace_scope under 2")]
    Refused,
    #[error("reading it from outside took too long")]
    TimedOut,
    #[error("py-spy cannot read it: {0}")]
    Failed(String),
}

pub async fn read(pid: u32) -> Result<Vec<Thread>, ReadError> {
    let deadline = Instant::now() + TIMEOUT;
    let reading = timeout(TIMEOUT, tokio::task::spawn_blocking(move || read_until(pid, deadline)));
    let traces = reading.await.map_err(|_| ReadError::TimedOut)?.map_err(failed)??;
    let is_ours =
        |trace: &StackTrace| trace.thread_name.as_ref().is_some_and(|name| name.starts_with("sliceprof"));
    // The interpreter lists its newest thread first. Only the hook knows which one steps, and mostly it is the main one.
    let traces = traces.into_iter().rev().filter(|trace| !is_ours(trace));
    Ok(traces.enumerate().map(|(index, trace)| thread(trace, index == 0)).collect())
}

/// The threads of the process's workers that are not just waiting for work, or for room to hand it in.
pub async fn read_workers(pid: u32) -> Vec<Thread> {
    let is_waiting = |thread: &Thread| {
        let plumbing =
            ["/multiprocessing/", "/threading.py", "/queue.py", "/selectors.py", "/concurrent/futures/"];
        thread.frames.first().is_none_or(|frame| plumbing.iter().any(|part| frame.file.contains(part)))
    };
    let read_one = async |worker: u32| {
        let threads = read(worker).await.unwrap_or_default().into_iter().filter(|thread| !is_waiting(thread));
        Vec::from_iter(threads.map(|thread| Thread {
            process: Some(worker),
            name: Some(thread.name.clone().unwrap_or_default()),
            is_stepping: false,
            holds_gil: false,
            activity: Activity::OutsideJax,
            ..thread
        }))
    };
    // A container's first process adopts the agent.
    let workers = super::procfs::descendants(pid).into_iter().filter(|worker| *worker != std::process::id());
    futures::future::join_all(workers.take(MAX_WORKERS).map(read_one)).await.concat()
}

fn read_until(pid: u32, deadline: Instant) -> Result<Vec<StackTrace>, ReadError> {
    // py-spy reports some refusals as if the process had gone.
    if File::open(format!("/proc/{pid}/mem"))
        .is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
    {
        return Err(ReadError::Refused);
    }
    let config = Config { blocking: LockingStrategy::NonBlocking, ..Config::default() };
    let (pid, mut spy, mut tries) = (pid.try_into().map_err(failed)?, None, 1);
    loop {
        let traces = match &mut spy {
            Some(spy) => PythonSpy::get_stack_traces(spy),
            None => PythonSpy::new(pid, &config).and_then(|new| spy.insert(new).get_stack_traces()),
        };
        match traces {
            Err(_) if tries < TRIES && Instant::now() < deadline => tries += 1,
            traces => return traces.map_err(failed),
        }
    }
}

fn failed(cause: impl std::fmt::Display) -> ReadError {
    ReadError::Failed(format!("{cause:#}"))
}

fn thread(trace: StackTrace, is_stepping: bool) -> Thread {
    let frames = trace.frames.into_iter().map(|frame| Frame {
        function: frame.name,
        file: frame.filename,
        line: frame.line.try_into().unwrap_or(0),
    });
    let frames: Vec<_> =
        frames.filter(|frame| !HOOK_FOLDERS.iter().any(|hook| frame.file.contains(hook))).collect();
    // Lowering keeps the GIL for long.
    let is_compiling =
        frames.iter().any(|frame| frame.is_jax() && frame.file.ends_with("/interpreters/mlir.py"));
    Thread {
        name: trace.thread_name,
        id: trace.os_thread_id,
        process: None,
        is_stepping,
        holds_gil: trace.owns_gil,
        activity: if is_compiling { Activity::Compiling } else { Activity::Unknown },
        frames,
        omitted_frames: 0,
    }
}
