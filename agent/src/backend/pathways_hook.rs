//! Traces a Pathways job's workers through the hook in its client. They write their own files, to Cloud Storage.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use sliceprof_core::Outcome;
use sliceprof_core::link::Assignment;
use sliceprof_core::spec::{HostChoice, Setting};
use tokio::time::{Instant, sleep, sleep_until};

use super::pathways::{folder_for, list_files};
use super::{Prepared, Profiler, REPLY_TIMEOUT, RecordRequest, Recorded, Result};
use crate::error::TargetError;
use crate::hooks::{Ask, AskError, Hook};

const POLL: Duration = Duration::from_millis(100);

/// The hook's answer to [`Ask::WorkerTrace`].
#[derive(Deserialize)]
struct Trace {
    is_running: bool,
    /// The job ended it, to take a trace of its own or to exit.
    was_cut: bool,
    error: Option<String>,
}

struct Client {
    hook: Arc<Hook>,
    hosts: Option<i64>,
}

pub async fn prepare(hook: Arc<Hook>, assignment: &Assignment) -> Result<Prepared> {
    let hosts = match assignment.tracer.advanced.get(HostChoice::PATHWAYS_SETTING) {
        None => None,
        Some(Setting::Int(count)) => Some(*count),
        Some(_) => {
            return Err(TargetError::failed(
                "Pathways takes a number of workers; give --hosts all, first or sample:N",
            ));
        }
    };
    let began = Instant::now();
    let trace: Trace = hook.ask(Ask::WorkerTrace { stop: false }, REPLY_TIMEOUT).await.map_err(unanswered)?;
    if trace.is_running {
        return Err(busy());
    }
    Ok(Prepared::unscheduled(Box::new(Client { hook, hosts }), began.elapsed()))
}

#[async_trait::async_trait]
impl Profiler for Client {
    async fn record(self: Box<Self>, request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)> {
        let (Self { hook, hosts }, folder) = (*self, folder_for(request.assignment, request.target));
        sleep_until(request.starts).await;
        let _stop_if_cancelled = scopeguard::guard((), |()| hook.tell(Ask::WorkerTrace { stop: true }));
        let start =
            Ask::TraceWorkers { folder: folder.clone(), seconds: request.duration.as_secs_f64(), hosts };
        hook.ask::<()>(start, REPLY_TIMEOUT).await.map_err(unanswered)?;
        let was_cut = loop {
            sleep(POLL).await;
            match hook.ask(Ask::WorkerTrace { stop: false }, REPLY_TIMEOUT).await {
                // The client may keep the GIL while it exports.
                Ok(Trace { is_running: true, .. }) | Err(AskError::Silent) => {}
                Ok(Trace { error: Some(error), .. }) if error.contains("already") => return Err(busy()),
                Ok(Trace { error: Some(error), .. }) => {
                    return Err(TargetError::failed(format!(
                        "pathwaysutils failed: {error}; see the job's log"
                    )));
                }
                Ok(Trace { was_cut, .. }) => break was_cut,
                // The hook ends its trace before the process does.
                Err(AskError::Ended) => break true,
                Err(cause) => return Err(unanswered(cause)),
            }
        };
        let (recorded, mut warnings) = list_files(&folder).await?;
        warnings.extend(
            was_cut.then(|| "the job ended the window early, for a trace of its own or its exit".into()),
        );
        Ok((recorded, warnings))
    }
}

fn busy() -> TargetError {
    TargetError::new(Outcome::Busy, "the Pathways client is taking another trace; capture again when it ends")
}

fn unanswered(cause: AskError) -> TargetError {
    TargetError::new(Outcome::Unreachable, format!("cannot trace through the Pathways client: {cause}"))
}
