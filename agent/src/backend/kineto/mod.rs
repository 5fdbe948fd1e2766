//! PyTorch's profiler. It belongs to the thread that steps, so the hook drives it, between steps.
//!
//! The agent repeats its order while it waits. A hook that stops hearing it ends the window by itself.
//! python/sliceprof/hook/adapters/torch/kineto.py is the other end.

mod file;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use sliceprof_core::Outcome;
use sliceprof_core::spec::{Backend, Tracer};
use sliceprof_core::time::human;
use sliceprof_logdir::private_temp_dir;
use tokio::time::{Instant, sleep, sleep_until};

use self::file::{Note, spool_trace};
use super::{Prepared, Profiler, REPLY_TIMEOUT, RecordRequest, Recorded, Result, task_failed};
use crate::error::TargetError;
use crate::hooks::{Ask, AskError, Hook, KinetoOrder};

const POLL: Duration = Duration::from_millis(100);
/// How much later than planned a step may end: so many steps, or else this long.
const PATIENCE: (u32, Duration) = (4, Duration::from_secs(5));
const NOT_PYTORCH: &str = "the kineto backend records PyTorch through sliceprof's hook, and this process has no such \
    hook; start it with `sliceprof run -- COMMAND`, or leave the backend out";
const NEEDS_CUPTI: &str = "PyTorch's profiler loads CUDA's even to record the host alone, so on a GPU it is not used \
    unasked, or with a device tracer level of 0; take a capture with the default levels";

/// Where the hook's window stands.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Free,
    /// The job is taking a trace of its own.
    Taken,
    /// It waits for the window's first step.
    Waiting,
    Recording,
    Exporting,
}

struct Kineto(Arc<Hook>);

pub async fn prepare(hook: Option<Arc<Hook>>, tracer: &Tracer) -> Result<Prepared> {
    let hook = hook.filter(|hook| hook.has_kineto).ok_or_else(|| TargetError::failed(NOT_PYTORCH))?;
    // The capture of a slowdown has this level too, so it is refused here.
    if tracer.device_level() == 0 && hook.platform == "gpu" {
        return Err(TargetError::failed(NEEDS_CUPTI));
    }
    let asked = Instant::now();
    let busy = |cause| TargetError::new(Outcome::Busy, format!("{cause}; capture again when it has ended"));
    match hook.ask(Ask::Kineto { order: None }, REPLY_TIMEOUT).await {
        Ok(State::Free) => Ok(Prepared::unscheduled(Box::new(Kineto(hook)), asked.elapsed())),
        Ok(State::Taken) => Err(busy("the job is taking a trace of its own")),
        Ok(_) => Err(busy("an earlier window waits for a step to end")),
        Err(cause) => Err(TargetError::new(
            Outcome::Unreachable,
            format!("{cause}; if the job hangs, take its stacks with --backend stacks"),
        )),
    }
}

#[async_trait::async_trait]
impl Profiler for Kineto {
    async fn record(self: Box<Self>, mut request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)> {
        let no_folder =
            |cause| TargetError::failed(format!("cannot use the job's TMPDIR for its trace: {cause}"));
        let folder = private_temp_dir(".sliceprof-kineto-").map_err(no_folder)?;
        let note = self.follow(folder.path(), &mut request).await?;
        if let Some(cause) = &note.error {
            return Err(TargetError::failed(format!("PyTorch's profiler gave no trace: {cause}")));
        }
        if let Some(cause) = &note.cut_by {
            request.cut_by.get_or_init(|| cause.clone());
        }
        let (spool, offset_ns) = (request.spool.clone(), request.offset_ns);
        let spooled = move || spool_trace(&folder.path().join("trace.json"), &note, offset_ns, &spool);
        let (recorded, mut warnings) = tokio::task::spawn_blocking(spooled).await.map_err(task_failed)??;
        warnings.extend(unused_options(&request.assignment.tracer));
        Ok((recorded, warnings))
    }

    fn stands_in(&self) -> Option<Backend> {
        Some(Backend::Kineto)
    }

    fn pace(&self) -> Option<(i64, Duration)> {
        let reading = self.0.reading();
        reading.step.zip(reading.pace)
    }
}

impl Kineto {
    /// Has the hook record into `folder`, and gives its note.
    async fn follow(&self, folder: &Path, request: &mut RecordRequest<'_>) -> Result<Note> {
        let (hook, tracer) = (&self.0, &request.assignment.tracer);
        let patience = self.pace().map_or(PATIENCE.1, |(_, step)| PATIENCE.1.max(step * PATIENCE.0));
        let mut ends = request.starts.max(Instant::now()) + request.duration;
        match request.steps {
            // Steps that are traced take longer.
            Some(_) => ends += request.duration + patience,
            None => sleep_until(request.starts).await,
        }
        let order = KinetoOrder {
            folder: folder.into(),
            first: request.steps.map(|steps| steps.first),
            last: request.steps.map(|steps| steps.last),
            has_devices: tracer.device_level() > 0,
            has_shapes: tracer.host_level() > 2,
            has_python: tracer.python_level() > 0,
            is_over: false,
            is_overdue: false,
        };
        let _at_the_end = scopeguard::guard(order.clone(), |order| {
            hook.tell(Ask::Kineto { order: Some(KinetoOrder { is_over: true, is_overdue: true, ..order }) });
        });
        let mut is_stopped = false;
        loop {
            let late = Instant::now().checked_duration_since(ends);
            let order =
                KinetoOrder { is_over: late.is_some(), is_overdue: late > Some(patience), ..order.clone() };
            let state = hook.ask(Ask::Kineto { order: Some(order) }, REPLY_TIMEOUT).await;
            if let Ok(note) = tokio::fs::read(folder.join("note.json")).await {
                return serde_json::from_slice(&note).map_err(|cause| TargetError::failed(cause.to_string()));
            }
            match state {
                Ok(State::Taken) => {
                    let message = "the job began a trace of its own; capture again when it has ended";
                    return Err(TargetError::new(Outcome::Busy, message));
                }
                Ok(State::Free) => return Err(no_step(Outcome::Empty, "no step began in the window")),
                Ok(State::Waiting | State::Recording) if late > Some(patience + REPLY_TIMEOUT) => {
                    let cause = format!("a step was still under way {} after the window", human(patience));
                    return Err(no_step(Outcome::TimedOut, &cause));
                }
                Err(AskError::Ended) => {
                    let message = "the process went away before it gave its trace; it was killed, or crashed";
                    return Err(TargetError::new(Outcome::Lost, message));
                }
                Err(cause @ AskError::Failed(_)) => return Err(TargetError::failed(cause.to_string())),
                // An export keeps the GIL.
                Ok(_) | Err(AskError::Silent) => {}
            }
            tokio::select! {
                () = sleep(POLL) => {}
                () = &mut request.stopped, if !is_stopped => (ends, is_stopped) = (Instant::now(), true),
            }
        }
    }
}

fn no_step(outcome: Outcome, cause: &str) -> TargetError {
    let advice = "capture while the job is stepping, or if it hangs, take its stacks with --backend stacks";
    TargetError::new(
        outcome,
        format!("{cause}, and PyTorch's profiler begins and ends between steps; {advice}"),
    )
}

fn unused_options(tracer: &Tracer) -> Option<String> {
    (!tracer.advanced.is_empty() || tracer.host_level() == 0).then(|| {
        "PyTorch's profiler takes no advanced settings, and always records the host, so those options are not used".into()
    })
}
