//! Starts the engine from what the store holds.

use std::sync::Arc;

use parking_lot::Mutex;
use sliceprof_core::ApiError;
use sliceprof_core::capture::{Capture, Phase};
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::{Engine, Workloads, jobs};
use crate::metrics::Metrics;
use crate::registry::Registry;
use crate::store::{self, Store, captures};
use crate::{Policy, oncall};

impl Engine {
    /// Restores every capture. Those in flight have their assignments out again before any agent can ask for them.
    pub async fn open(
        store: Arc<dyn Store>,
        policy: Policy,
        workloads: Option<Arc<dyn Workloads>>,
        metrics: Arc<Metrics>,
        shutdown: CancellationToken,
    ) -> Result<Arc<Self>, ApiError> {
        store::check_format(&*store).await?;
        metrics.in_flight.set(0);
        let engine = Arc::new(Self {
            jobs: jobs::Jobs::load(&*store).await?,
            notes: oncall::Notes::load(&*store).await?,
            paged: Default::default(),
            digests: Default::default(),
            policy,
            store,
            registry: Registry::default(),
            metrics,
            shutdown,
            workloads,
            captures: Mutex::default(),
            queue: Mutex::default(),
            admission: tokio::sync::Mutex::new(()),
            last_ended: Default::default(),
            spools: Default::default(),
            searches: Default::default(),
            news: tokio::sync::broadcast::Sender::new(64),
        });
        let mut in_flight = Vec::new();
        for (record, chunks) in captures::load_all(&*engine.store).await? {
            if record.phase == Phase::Done {
                engine.remember(record);
            } else {
                let targets = captures::load_targets(&*engine.store, &record.request.id).await?;
                in_flight.push((Capture::restore(record, targets, engine.policy.timing), chunks));
            }
        }
        for (capture, chunks) in in_flight {
            tracing::info!(capture = capture.record().request.id, phase = %capture.record().phase, "resuming");
            Driver::start(engine.clone(), capture, chunks).await;
        }
        Ok(engine)
    }

    /// Looks after the captures that have ended, and the jobs' ledgers.
    pub async fn run_forever(self: &Arc<Self>) {
        tokio::join!(
            self.forget_forever(),
            self.answer_spools_forever(),
            self.search_forever(),
            oncall::run_forever(self),
            self.keep_ledgers_forever()
        );
    }
}
