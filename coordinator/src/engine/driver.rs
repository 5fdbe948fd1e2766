//! The thin shell around one capture's state machine: it feeds in events and carries out the actions.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::future::OptionFuture;
use sliceprof_core::capture::{Action, Capture, Event, Phase, Record, Request};
use sliceprof_core::steps::Assessment;
use sliceprof_core::{ApiError, Manifest};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::summaries::Summaries;
use super::{Engine, Entry, Input};
use crate::clock::{self, Steady};
use crate::now;
use crate::store::captures::{self, Chunks};

const INBOX: usize = 1024;
const SAVE_RETRY: Duration = Duration::from_secs(10);
const MANIFEST_RETRY: Duration = Duration::from_secs(1);
const MIN_MANIFEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Whatever this does not find, a search after the end will.
const LATE_TRACES_TIMEOUT: Duration = Duration::from_secs(10);
const STACKS_TIMEOUT: Duration = Duration::from_secs(12);
/// The driver wakes this often to learn whether its process was paused.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A wake this late, or actions this slow, mean that the agents went unheard meanwhile.
const INTERRUPTION: Duration = Duration::from_secs(2);

pub struct Driver {
    engine: Arc<Engine>,
    id: String,
    capture: Capture,
    chunks: Chunks,
    record: watch::Sender<Record>,
    inbox: mpsc::Sender<Input>,
    /// The agents that hold an assignment from us.
    assigned: HashSet<String>,
    summaries: Summaries,
    resolving: Option<AbortOnDropHandle<()>>,
    has_claims: bool,
    clock: Option<Arc<Steady>>,
    phase_began: Instant,
}

impl Driver {
    /// Returns once the capture's assignments are out.
    pub async fn start(engine: Arc<Engine>, capture: Capture, chunks: Chunks) {
        let id = capture.record().request.id.clone();
        let (inbox, inputs) = mpsc::channel(INBOX);
        let (record, watched) = watch::channel(capture.record().clone());
        engine.captures.lock().insert(id.clone(), Entry { record: watched, inbox: inbox.downgrade() });
        engine.metrics.in_flight.inc();
        if capture.needs_profilers() {
            let _ = engine
                .claim(&capture.record().request, capture.targets().iter().map(|target| &target.expected));
        }
        let mut driver = Self {
            engine,
            id,
            capture,
            chunks,
            record,
            inbox,
            assigned: HashSet::new(),
            summaries: Summaries::default(),
            resolving: None,
            has_claims: true,
            clock: None,
            phase_began: Instant::now(),
        };
        let actions = driver.capture.resume(now());
        driver.act(actions).await;
        tokio::spawn(driver.run(inputs));
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        while self.capture.record().phase != Phase::Done {
            let until_due =
                self.capture.next_deadline().map_or(HEARTBEAT, |at| at.since(now()).min(HEARTBEAT));
            let due = Instant::now() + until_due;
            let input = if until_due.is_zero() {
                None
            } else {
                timeout(until_due, inputs.recv()).await.ok().flatten()
            };
            if due.elapsed() > INTERRUPTION {
                self.handle(Event::Interrupted).await;
            }
            self.receive(input.unwrap_or(Input::Event(Event::Tick))).await;
        }
        let manifest = self.capture.view().manifest;
        if !self.capture.record().request.dry_run {
            self.engine.metrics.capture_ended(&manifest);
            tracing::info!(capture = self.id, state = %manifest.state, cause = manifest.message, "ended");
        }
        self.engine.metrics.in_flight.dec();
    }

    async fn handle(&mut self, event: Event) {
        let actions = self.capture.step(now(), event);
        self.act(actions).await;
    }

    async fn receive(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle(event).await,
            Input::Presence(agent) => {
                let is_up = self.engine.registry.is_connected(&agent);
                self.handle(if is_up { Event::AgentUp(agent) } else { Event::AgentDown(agent) }).await;
            }
            Input::Report { agent, report, summary } => {
                self.summaries.add(&self.capture, &agent, &report, &summary);
                self.handle(Event::Reported { agent, report }).await;
            }
            Input::View(reply) => drop(reply.send(self.capture.view())),
            Input::Submit(submission, reply) => {
                self.handle(Event::Submitted(submission.clone())).await;
                let _ = reply.send(self.capture.slot_for(&submission));
            }
        }
    }

    async fn act(&mut self, actions: Vec<Action>) {
        let agents_keep_time = self.capture.record().phase != Phase::Pending;
        self.clock = agents_keep_time.then(clock::hold_steady);
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            let began = Instant::now();
            let answer = self.carry_out(action).await;
            let interrupted = (began.elapsed() > INTERRUPTION).then_some(Event::Interrupted);
            for event in interrupted.into_iter().chain(answer) {
                let next = self.capture.step(now(), event);
                actions.retain(|queued| !next.contains(queued));
                actions.extend(next);
            }
        }

        let record = self.capture.record();
        if record.phase != Phase::Pending {
            self.resolving = None;
        }
        if self.has_claims && !self.capture.needs_profilers() {
            self.has_claims = false;
            self.engine.queue.lock().release(&self.id);
        }
        let before = self.record.borrow().phase;
        if before != record.phase {
            self.engine
                .metrics
                .phase_ended(before, std::mem::replace(&mut self.phase_began, Instant::now()).elapsed());
        }
        if record.phase == Phase::Done {
            self.engine.remember(record.clone());
        }
        if *self.record.borrow() != *record {
            self.record.send_replace(record.clone());
        }
    }

    /// Gives the answer, for an action that is waited for.
    async fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Save => return Some(Event::Saved(self.save().await)),
            Action::Assess => {
                if let Ok(Ok(found)) =
                    timeout(LATE_TRACES_TIMEOUT, self.engine.late_traces(&self.capture)).await
                {
                    // It only asks again for the assessment that follows.
                    self.capture.step(now(), Event::Found(found));
                }
                let (assessment, digest) = self.summaries.assess(&self.capture).await;
                self.engine.digests.set(&self.id, digest.and_then(|digest| serde_json::to_vec(&digest).ok()));
                return Some(Event::Assessed(self.explain_empty().await.unwrap_or(assessment)));
            }
            Action::Resolve => self.resolve(),
            Action::Announce => self.announce(),
            Action::Publish => self.publish(),
        }
        None
    }

    /// A window in which no host recorded anything says nothing, so the job's stacks give the finding.
    async fn explain_empty(&self) -> Option<Assessment> {
        let Request { id, spec, .. } = &self.capture.record().request;
        if !self.capture.recorded_nothing()
            || !self.engine.read_ledger(&spec.job, |it| it.has_live_ranks(now()))?
        {
            return None;
        }
        let stacks = self.engine.take_stacks(
            &spec.job,
            Some(format!("stacks after {id}")),
            format!("every trace of capture {id} was empty"),
        );
        let Record { request, finding, diagnosis, .. } = timeout(STACKS_TIMEOUT, stacks).await.ok()?.ok()?;
        let finding = format!("{} The stacks are capture {}.", finding?, request.id);
        Some(Assessment { finding, diagnosis: diagnosis?, common_steps: Vec::new() })
    }

    fn resolve(&mut self) {
        let (engine, request, inbox) =
            (self.engine.clone(), self.capture.record().request.clone(), self.inbox.clone());
        let resolve = async move {
            let waiting = |note| drop(inbox.try_send(Input::Event(Event::Waiting(note))));
            let event =
                engine.resolve(&request, waiting).await.map_or_else(Event::Unresolvable, Event::Resolved);
            // The capture was cancelled just as its targets were claimed.
            if inbox.send(Input::Event(event)).await.is_err() {
                engine.queue.lock().release(&request.id);
            }
        };
        self.resolving = Some(AbortOnDropHandle::new(tokio::spawn(resolve)));
    }

    fn announce(&mut self) {
        let assignments = self.capture.assignments();
        for agent in self.assigned.extract_if(|agent| !assignments.contains_key(agent.as_str())) {
            self.engine.registry.assign(&agent, &self.id, None);
        }
        for (agent, assignment) in assignments {
            self.engine.registry.assign(agent, &self.id, Some(assignment));
            self.assigned.insert(agent.into());
        }
    }

    /// Nothing may happen that is not saved first, so this waits for the store, or for a failure to end the term.
    async fn save(&mut self) -> Duration {
        loop {
            let began = Instant::now();
            match captures::save(
                &*self.engine.store,
                self.capture.record(),
                self.capture.targets(),
                &self.chunks,
            )
            .await
            {
                Ok(chunks) => {
                    self.chunks = chunks;
                    return began.elapsed();
                }
                Err(error) => tracing::error!(capture = self.id, "cannot save: {error}"),
            }
            sleep(SAVE_RETRY).await;
        }
    }

    fn publish(&self) {
        let (engine, inbox, manifest) =
            (self.engine.clone(), self.inbox.clone(), self.capture.view().manifest);
        let request = self.capture.record().request.clone();
        tokio::spawn(async move {
            // Only a job that has a ledger has a page to show it on.
            let has_page = engine.read_ledger(&request.spec.job, |_| ()).is_some();
            let digest = has_page.then(|| engine.digests.store(&engine.policy.roots, &request));
            let (written, _) =
                tokio::join!(write_manifest(&engine, &request.logdir, &manifest), OptionFuture::from(digest));
            let _ = inbox.send(Input::Event(Event::Published(written))).await;
        });
    }
}

/// Waits for a logdir that is down for as long as a trace would.
async fn write_manifest(engine: &Engine, logdir: &str, manifest: &Manifest) -> Result<(), ApiError> {
    let mut problem = ApiError::unavailable("the logdir does not answer");
    let write = || async { Ok(engine.policy.roots.open(logdir)?.write_manifest(manifest).await?) };
    let write = write.retry(ConstantBuilder::new().with_delay(MANIFEST_RETRY).without_max_times()).notify(
        |cause: &ApiError, _| {
            tracing::warn!(capture = manifest.id, "{cause}; trying again");
            problem = cause.clone();
        },
    );
    let written = timeout(engine.policy.timing.delivery_timeout.max(MIN_MANIFEST_TIMEOUT), write).await;
    written.unwrap_or(Err(problem))
}
