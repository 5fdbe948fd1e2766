//! The thin shell around one capture's state machine: it feeds in events and carries out the actions.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sliceprof_core::Manifest;
use sliceprof_core::capture::{Action, Capture, Event, Phase, Record, View};
use sliceprof_core::link::Report;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::summaries::Summaries;
use super::{Engine, Entry};
use crate::now;
use crate::store::captures::{self, Shelf};

const INBOX: usize = 1024;
const SAVE_RETRY: Duration = Duration::from_millis(500);
const MANIFEST_RETRY: Duration = Duration::from_secs(1);
const LEAST_MANIFEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Deadlines are on the wall clock, which may be stepped while we sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub enum Input {
    Event(Event),
    Report {
        agent: String,
        report: Report,
        summary: Bytes,
    },
    /// The agent came or went. The registry knows which, whatever order these arrive in.
    Presence(String),
    View(oneshot::Sender<View>),
}

pub struct Driver {
    engine: Arc<Engine>,
    id: String,
    capture: Capture,
    shelf: Shelf,
    record: watch::Sender<Record>,
    inbox: mpsc::Sender<Input>,
    /// The agents that hold an order from us.
    ordered: HashSet<String>,
    summaries: Summaries,
    resolving: Option<AbortOnDropHandle<()>>,
    has_claims: bool,
    phase_began: Instant,
}

impl Driver {
    /// Returns once the capture's orders are out.
    pub async fn start(engine: Arc<Engine>, capture: Capture, shelf: Shelf) {
        let id = capture.record().request.id.clone();
        let (inbox, inputs) = mpsc::channel(INBOX);
        let (record, watched) = watch::channel(capture.record().clone());
        engine.captures.lock().insert(id.clone(), Entry { record: watched, inbox: inbox.downgrade() });
        engine.metrics.in_flight.inc();
        if capture.needs_profilers() {
            let _ = engine.claims.take(&id, capture.targets().iter().map(|target| &target.expected));
        }
        let mut driver = Self {
            engine,
            id,
            capture,
            shelf,
            record,
            inbox,
            ordered: HashSet::new(),
            summaries: Summaries::default(),
            resolving: None,
            has_claims: true,
            phase_began: Instant::now(),
        };
        let actions = driver.capture.resume(now());
        driver.act(actions).await;
        tokio::spawn(driver.run(inputs));
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        while self.capture.record().phase != Phase::Done {
            let until_due =
                self.capture.next_deadline().map_or(LONGEST_SLEEP, |at| at.since(now()).min(LONGEST_SLEEP));
            let input = if until_due.is_zero() {
                None
            } else {
                timeout(until_due, inputs.recv()).await.ok().flatten()
            };
            if let Some(event) = input.map_or(Some(Event::Tick), |input| self.receive(input)) {
                let actions = self.capture.step(now(), event);
                self.act(actions).await;
            }
        }
        let manifest = self.capture.view().manifest;
        if !self.capture.record().request.dry_run {
            self.engine.metrics.capture_ended(&manifest);
            tracing::info!(capture = self.id, state = %manifest.state, cause = manifest.message, "ended");
        }
        self.engine.metrics.in_flight.dec();
    }

    fn receive(&mut self, input: Input) -> Option<Event> {
        match input {
            Input::Event(event) => Some(event),
            Input::Presence(agent) if self.engine.registry.is_connected(&agent) => {
                Some(Event::AgentUp(agent))
            }
            Input::Presence(agent) => Some(Event::AgentDown(agent)),
            Input::Report { agent, report, summary } => {
                self.summaries.add(&self.capture, &agent, &report, &summary);
                Some(Event::Reported { agent, report })
            }
            Input::View(reply) => reply.send(self.capture.view()).ok().and(None),
        }
    }

    async fn act(&mut self, actions: Vec<Action>) {
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            let answer = match action {
                Action::Save => Event::Saved(self.save().await),
                Action::Assess => Event::Assessed(self.summaries.assess(&self.capture).await),
                Action::Resolve => {
                    self.resolve();
                    continue;
                }
                Action::Announce => {
                    self.announce();
                    continue;
                }
                Action::Publish => {
                    self.publish();
                    continue;
                }
            };
            let next = self.capture.step(now(), answer);
            actions.retain(|queued| !next.contains(queued));
            actions.extend(next);
        }

        let record = self.capture.record();
        if record.phase != Phase::Pending {
            self.resolving = None;
        }
        if self.has_claims && !self.capture.needs_profilers() {
            self.has_claims = false;
            self.engine.claims.release(&self.id);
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

    fn resolve(&mut self) {
        let (engine, request, inbox) =
            (self.engine.clone(), self.capture.record().request.clone(), self.inbox.clone());
        let resolve = async move {
            let waiting = |note| drop(inbox.try_send(Input::Event(Event::Waiting(note))));
            let event =
                engine.resolve(&request, waiting).await.map_or_else(Event::Unresolvable, Event::Resolved);
            // The capture was cancelled just as its targets were claimed.
            if inbox.send(Input::Event(event)).await.is_err() {
                engine.claims.release(&request.id);
            }
        };
        self.resolving = Some(AbortOnDropHandle::new(tokio::spawn(resolve)));
    }

    fn announce(&mut self) {
        let orders = self.capture.orders();
        for agent in self.ordered.extract_if(|agent| !orders.contains_key(agent.as_str())) {
            self.engine.registry.assign(&agent, &self.id, None);
        }
        for (agent, order) in orders {
            self.engine.registry.assign(agent, &self.id, Some(order));
            self.ordered.insert(agent.into());
        }
    }

    /// Nothing may happen that is not saved first, so this waits for the store. Agents carry on meanwhile.
    async fn save(&mut self) -> Duration {
        loop {
            let began = Instant::now();
            match captures::save(
                &*self.engine.store,
                self.capture.record(),
                self.capture.targets(),
                self.shelf,
            )
            .await
            {
                Ok(shelf) => {
                    self.shelf = shelf;
                    return began.elapsed();
                }
                Err(refusal) => tracing::error!(capture = self.id, "cannot save: {refusal}; trying again"),
            }
            sleep(SAVE_RETRY).await;
        }
    }

    fn publish(&self) {
        let (engine, inbox, manifest) =
            (self.engine.clone(), self.inbox.clone(), self.capture.view().manifest);
        let logdir = self.capture.record().request.logdir.clone();
        tokio::spawn(async move {
            let written = write_manifest(&engine, &logdir, &manifest).await;
            let _ = inbox.send(Input::Event(Event::Published(written))).await;
        });
    }
}

/// Waits for a logdir that is down for as long as a trace would.
async fn write_manifest(engine: &Engine, logdir: &str, manifest: &Manifest) -> Result<(), String> {
    let mut problem = "the logdir does not answer".to_owned();
    let keep_trying = async {
        loop {
            let write = async {
                engine.policy.roots.open(logdir)?.write_manifest(manifest).await.map_err(|e| e.to_string())
            };
            let Err(cause) = write.await else { return };
            tracing::warn!(capture = manifest.id, "{cause}; trying again");
            problem = cause;
            sleep(MANIFEST_RETRY).await;
        }
    };
    timeout(engine.policy.timing.delivery_timeout.max(LEAST_MANIFEST_TIMEOUT), keep_trying)
        .await
        .map_err(|_| problem)
}
