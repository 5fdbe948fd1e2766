//! Summarizes a spooled trace for the finding, on CPU time that the job does not want.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use sliceprof_core::artifact::Format;
use sliceprof_core::link::TraceStats;
use sliceprof_core::time::human;
use sliceprof_trace::stacks::Stacks;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::agent::Agent;
use crate::spool::Spooled;

/// How long a stored trace waits for its summary. On a busy host a low-priority thread can starve for minutes.
const TIMEOUT_AFTER_DELIVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Reading {
    pub evidence: TraceStats,
    /// Encoded, or empty if there is none.
    pub summary: Bytes,
    pub warning: Option<String>,
}

/// An analysis that fails or starves leaves the trace without a summary, and fails nothing else.
pub async fn read(agent: &Agent, trace: &Spooled, delivered: &CancellationToken) -> Reading {
    let (mut reading, format) = (Reading::default(), trace.format());
    if let Some((info, _)) = &trace.scanned {
        (reading.evidence.events, reading.evidence.device_planes) = (info.events, info.device_planes);
    }
    if format == Format::Stacks {
        let path = trace.path.clone();
        let read = tokio::task::spawn_blocking(|| File::open(path).and_then(Stacks::read));
        let stacks = read.await.unwrap_or_else(|cause| Err(cause.into()));
        reading.summary = stacks.map(|stacks| stacks.summary().to_json().into()).unwrap_or_default();
    }
    if !sliceprof_trace::can_read(format) {
        return reading;
    }
    let _turn = agent.summaries.acquire().await;
    let (path, abandoned) = (trace.path.clone(), CancellationToken::new());
    let _on_return = abandoned.clone().drop_guard();
    let summarize = at_low_priority(move || {
        let file = Abandonable { file: File::open(path)?, abandoned };
        sliceprof_trace::summarize(format, file, None).map_err(io::Error::other)
    });
    tokio::select! {
        summary = summarize => match summary {
            Ok(summary) => {
                reading.evidence.whole_steps = summary.whole_steps();
                reading.evidence.step_period = summary.step_period();
                reading.summary = summary.to_bytes().into();
            }
            Err(cause) => tracing::warn!("could not summarize {}: {cause}", trace.path.display()),
        },
        () = delivered.cancelled().then(|()| sleep(TIMEOUT_AFTER_DELIVERY)) => {
            reading.warning = Some(format!(
                "the host was too busy to analyse the trace within {}, so the finding leaves it out; \
                 `sliceprof report` reads it",
                human(TIMEOUT_AFTER_DELIVERY)
            ));
        }
    }
    reading
}

/// A thread cannot be cancelled, but its next read can fail.
struct Abandonable {
    file: File,
    abandoned: CancellationToken,
}

impl Read for Abandonable {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.abandoned.is_cancelled() {
            Err(io::Error::other("abandoned"))
        } else {
            self.file.read(buffer)
        }
    }
}

impl Seek for Abandonable {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

/// Runs `work` on a thread that yields to the job, and to our own deliveries. A thread cannot get its priority
/// back, so it is not one from the pool.
async fn at_low_priority<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let run = move || {
        // Elsewhere this would slow the whole process.
        if cfg!(target_os = "linux") {
            let _ = rustix::process::nice(10);
        }
        work()
    };
    let thread = std::thread::Builder::new().name("summary".into()).spawn(run)?;
    // Through the pool, so that a runtime on paused time knows that work is under way.
    let join = || thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread failed")));
    tokio::task::spawn_blocking(join).await?
}
