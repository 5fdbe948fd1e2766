//! Captures that have ended: reading them, amending them, and forgetting them.

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::ApiError;
use sliceprof_core::capture::{Capture, Phase, Target, View};
use sliceprof_core::retention::{self, Ended};
use tokio::time::sleep;

use super::{Engine, Entry};
use crate::now;
use crate::store::captures;

impl Engine {
    pub async fn ended_targets(&self, id: &str) -> Result<Arc<[Target]>, ApiError> {
        self.load_ended(&mut *self.last_ended.0.lock().await, id).await
    }

    pub(super) async fn ended_view(&self, id: &str) -> Result<View, ApiError> {
        let mut last = self.last_ended.0.lock().await;
        let record = self.record(id)?;
        Ok(record.view(&self.load_ended(&mut last, id).await?))
    }

    async fn load_ended(
        &self,
        last: &mut (String, Arc<[Target]>),
        id: &str,
    ) -> Result<Arc<[Target]>, ApiError> {
        if last.0 != id {
            *last = (id.into(), captures::load_targets(&*self.store, id).await?.into());
        }
        Ok(last.1.clone())
    }

    pub(super) async fn ended_capture(&self, id: &str) -> Result<Capture, ApiError> {
        Ok(Capture::restore(self.record(id)?, self.ended_targets(id).await?.to_vec(), self.policy.timing))
    }

    pub(super) async fn save_ended(&self, capture: &Capture) -> Result<(), ApiError> {
        let (mut last, id) = (self.last_ended.0.lock().await, &capture.record().request.id);
        let chunks = captures::load_chunks(&*self.store, id).await?.unwrap_or_default();
        captures::save(&*self.store, capture.record(), capture.targets(), &chunks).await?;
        *last = (id.clone(), capture.targets().into());
        self.remember(capture.record().clone());
        Ok(())
    }

    /// Removes an ended capture from the state. Its traces stay in the logdir.
    pub async fn forget(&self, id: &str) -> Result<(), ApiError> {
        let _not_amending = self.last_ended.0.lock().await;
        if self.record(id).is_ok_and(|record| record.phase == Phase::Done) {
            captures::remove(&*self.store, id).await?;
            self.captures.lock().remove(id);
            self.searches.end(id);
        }
        Ok(())
    }

    /// Forgets captures past their retention, and agents long gone.
    pub(super) async fn forget_forever(&self) {
        loop {
            sleep((self.policy.retention / 10).clamp(Duration::from_millis(200), Duration::from_secs(10)))
                .await;
            self.registry.forget_departed();
            self.spools.keep_agents(|agent| self.registry.knows(agent));
            // Until the agents are back it is not known what their spools hold.
            let due = if self.registry.is_warming_up() { Vec::new() } else { self.expired() };
            for id in due {
                if let Err(error) = self.forget(&id).await {
                    tracing::warn!(capture = id, "cannot forget it yet: {error}");
                    break;
                }
            }
        }
    }

    fn expired(&self) -> Vec<String> {
        let finished = |(id, entry): (&String, &Entry)| {
            let record = entry.record.borrow();
            Some((id.clone(), record.verdict.as_ref()?.finished, record.is_cancelled()))
        };
        let ended: Vec<_> = self.captures.lock().iter().filter_map(finished).collect();
        let ended = ended.into_iter().map(|(id, finished, is_cancelled): (String, _, bool)| Ended {
            may_be_spooled: self.searches.is_open(&id) && !is_cancelled,
            is_spooled: self.spools.hold(&id),
            id,
            finished,
        });
        retention::expired(ended.collect(), now(), self.policy.retention, self.policy.history)
    }
}
