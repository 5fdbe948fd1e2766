//! A task that records no window: it takes the process's stacks at once, and needs no profiler for that.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::artifact::{Artifacts, Format};
use sliceprof_core::link::{Readiness, Status};
use sliceprof_core::{Address, Outcome, TargetResult};

use super::{Collected, TargetTask};
use crate::backend::{NO_HOOK, stacks};
use crate::error::TargetError;
use crate::hooks::Hook;

impl TargetTask {
    pub(super) async fn snapshot(&self) -> Result<Collected, TargetError> {
        let (_, hook) = self.find_hook()?;
        let json = stacks::take(&hook).await.to_json();
        let spool = &self.agent.spool;
        let mut draft = spool.draft(json.len() as u64)?;
        draft.file.write_all(&json).map_err(|cause| spool.unwritable(&cause))?;
        let artifacts = Artifacts::of_target(&self.key.target, Format::Stacks);
        let result = TargetResult { outcome: Outcome::Captured, artifacts, ..TargetResult::default() };
        let origin = self.origin(self.round.recording(|_| true).await.window);
        spool.keep(&self.key, draft, result, None, Some(origin)).map(Collected::Spooled)
    }

    /// For `doctor`. A process that is silent or gone is ready too, since its stacks would say so.
    pub(super) async fn check_snapshot(&self) -> Result<Collected, TargetError> {
        let (address, _) = self.find_hook()?;
        self.agent.spool.check_room(0)?;
        let clock = self
            .round
            .clocks
            .get_or_init(|| self.agent.clock.measure(self.round.assignment.size))
            .await
            .offset;
        self.post(Status::Ready(Readiness { address, clock, round_trip: Duration::ZERO, may_freeze: false }));
        self.withdrawn.cancelled().await;
        Ok(Collected::Settled(TargetResult::cancelled()))
    }

    fn find_hook(&self) -> Result<(Address, Arc<Hook>), TargetError> {
        let hook = |address: &Address| Some((address.clone(), self.agent.hooks.get(address)?));
        self.target.addresses.iter().find_map(hook).ok_or_else(|| TargetError::failed(NO_HOOK))
    }
}
