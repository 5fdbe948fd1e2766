//! What a capture's traces say together. It comes from the agents' summaries, so no trace is read here.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use sliceprof_core::capture::{Capture, ExpectedTarget, Target};
use sliceprof_core::link::StatusReport;
use sliceprof_core::spec::Backend;
use sliceprof_core::steps::Assessment;
use sliceprof_report::{Digest, Host, Job, Process, assess_stacks};
use sliceprof_trace::Summary;
use sliceprof_trace::stacks::Stacks;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

const ASSESSMENT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SUMMARY_BYTES: usize = 64 << 10;

/// The present round's summaries. They are not saved: after a restart the agents send them again.
#[derive(Default)]
pub struct Summaries {
    round: u32,
    /// By agent and target.
    encoded: HashMap<(String, String), Bytes>,
}

impl Summaries {
    pub fn add(&mut self, capture: &Capture, agent: &str, report: &StatusReport, summary: &[u8]) {
        self.turn_to(capture.record().round);
        let has_room = self.encoded.len() < 2 * capture.targets().len();
        if report.round == self.round && has_room && (1..=MAX_SUMMARY_BYTES).contains(&summary.len()) {
            // A copy, which lets go of the buffer that the message came in.
            self.encoded.insert((agent.into(), report.target.clone()), Bytes::copy_from_slice(summary));
        }
    }

    fn turn_to(&mut self, round: u32) {
        if round != self.round {
            *self = Self { round, encoded: HashMap::new() };
        }
    }

    /// Where a summary is lacking or the analysis fails, the steps are those that the agents listed.
    pub async fn assess(&mut self, capture: &Capture) -> (Assessment, Option<Digest>) {
        self.turn_to(capture.record().round);
        let mut targets: Vec<_> = capture.targets().iter().collect();
        targets.sort_by_key(|target| target.expected.rank);
        if capture.record().request.spec.backend == Backend::Stacks {
            return self.assess_stacks(&targets).await;
        }
        let input = |target: &&Target| {
            let expected = target.expected.clone();
            let summary = self.encoded.get(&(expected.agent.clone(), expected.name.clone()));
            (expected, start_delay_ns(target), summary.filter(|_| target.has_trace()).cloned())
        };
        let inputs: Vec<_> = targets.iter().map(input).collect();
        let mut job = Job {
            window: capture.record().window.map(|window| window.duration),
            was_stopped_on_a_host: targets.iter().any(|target| was_stopped_on_host(target)),
            ..Job::default()
        };
        let analyse = move || {
            let mut hosts = Vec::new();
            for (expected, shift_ns, summary) in inputs {
                let (name, rank, slice) = (expected.name, Some(expected.rank), expected.slice);
                match summary.and_then(|bytes| Summary::from_bytes(&bytes)) {
                    Some(summary) => hosts.push(Host { name, rank, slice, shift_ns, summary }),
                    None => job.unread.push(name),
                }
            }
            (!hosts.is_empty()).then(|| (hosts.len(), Digest::of_traces(&hosts, &job)))
        };
        let (read, found) = in_the_background(analyse).await.unzip();
        let (assessment, digest) = found.unzip();
        let mut assessment = assessment.unwrap_or_default();
        if read.unwrap_or(0) != targets.iter().filter(|target| target.has_trace()).count() {
            assessment.common_steps = capture.listed_common_steps();
        }
        (assessment, digest)
    }

    async fn assess_stacks(&self, targets: &[&Target]) -> (Assessment, Option<Digest>) {
        let input = |target: &&Target| {
            let ExpectedTarget { agent, name, rank, .. } = &target.expected;
            // Stacks that could not be stored still say who hangs.
            let summary = self.encoded.get(&(agent.clone(), name.clone())).cloned();
            (name.clone(), *rank, summary, target.status.outcome().unwrap_or_default())
        };
        let inputs: Vec<_> = targets.iter().map(input).collect();
        let analyse = move || {
            let process = |(name, rank, summary, outcome): (_, _, Option<Bytes>, _)| {
                let stacks = summary.and_then(|bytes| Stacks::read(&bytes[..]).ok()).ok_or(outcome);
                Process { name, rank: Some(rank), stacks }
            };
            let processes: Vec<_> = inputs.into_iter().map(process).collect();
            processes
                .iter()
                .any(|process| process.stacks.is_ok())
                .then(|| (assess_stacks(&processes), Some(Digest::of_stacks(&processes))))
        };
        in_the_background(analyse).await.unwrap_or_default()
    }
}

async fn in_the_background<T: Send + 'static>(
    analyse: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    let analysed = timeout(ASSESSMENT_TIMEOUT, spawn_blocking(analyse)).await;
    // A large job's summaries take 100 MiB, and the next analysis may be on another thread.
    spawn_blocking(sliceprof_sys::release_free_memory);
    analysed.ok()?.ok()?
}

fn start_delay_ns(target: &Target) -> i64 {
    match target.status.result().filter(|result| result.shift_ns.is_some()) {
        Some(result) => result.start_delay_ns(),
        None => target.status.evidence().map_or(0, |evidence| evidence.start_delay_ns),
    }
}

fn was_stopped_on_host(target: &Target) -> bool {
    target.status.result().is_some_and(|result| result.stopped_on_host)
        || target.status.evidence().is_some_and(|evidence| evidence.stopped_on_host)
}
