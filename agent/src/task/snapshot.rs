//! A task that records no window: it takes the process's stacks at once, and needs no profiler for that.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use sliceprof_core::artifact::{Artifacts, Format};
use sliceprof_core::link::{Origin, Readiness, Status};
use sliceprof_core::{Address, Outcome, TargetResult};
use tempfile::TempDir;

use super::{Collected, TargetTask};
use crate::backend::{NO_HOOK, stacks};
use crate::error::TargetError;
use crate::hooks::Hook;
use crate::spool::{Spool, SpoolLimits};

const MEMORY: &str = "/dev/shm";

impl TargetTask {
    pub(super) async fn snapshot(&self) -> Result<Collected, TargetError> {
        let (_, hook) = self.find_hook()?;
        let stacks = stacks::take(&hook, self.agent.hooks.stall_after()).await;
        let json = Bytes::from(stacks.to_json());
        // The finding needs only the summary, which must not wait for a disk that is busy or hangs.
        let status =
            Status::Spooled { bytes: json.len() as u64, evidence: Default::default(), problem: None };
        self.post_with(status, stacks.summary().to_json().into());

        let origin = self.origin(self.round.recording(|_| true).await.window, self.round.assignment.backend);
        match self.spool_stacks(&self.agent.spool, &json, &origin).await {
            Err(refusal) => self.spool_stacks(&self.spool_in_memory().ok_or(refusal)?, &json, &origin).await,
            spooled => spooled,
        }
    }

    async fn spool_stacks(
        &self,
        spool: &Spool,
        json: &Bytes,
        origin: &Origin,
    ) -> Result<Collected, TargetError> {
        let json = json.clone();
        let write = move |spool: &Spool| {
            let mut draft = spool.draft(json.len() as u64)?;
            draft.file.write_all(&json).map(|()| draft).map_err(|cause| spool.unwritable(&cause))
        };
        let draft = spool.on_disk(write).await?;
        let artifacts = Artifacts::of_target(&self.key.target, Format::Stacks);
        let result = TargetResult { outcome: Outcome::Captured, artifacts, ..TargetResult::default() };
        spool.keep(&self.key, draft, result, None, Some(origin.clone())).await.map(Collected::Spooled)
    }

    /// Stacks are small, and are needed most when the disk is full. This spool lasts as long as the task.
    fn spool_in_memory(&self) -> Option<Spool> {
        let folder = TempDir::with_prefix_in("sliceprof-stacks-", MEMORY).ok()?;
        let limits = SpoolLimits { min_free_bytes: 0, ..SpoolLimits::default() };
        Spool::open(self.overflow.get_or_init(|| folder).path(), limits).ok()
    }

    /// For `doctor`. A process that is silent or gone is ready too, since its stacks would say so.
    pub(super) async fn check_snapshot(&self) -> Result<Collected, TargetError> {
        let (address, _) = self.find_hook()?;
        let clock = self
            .round
            .clocks
            .get_or_init(|| self.agent.clock.measure(self.round.assignment.size))
            .await
            .offset;
        let (round_trip, backend, step_clock) = Default::default();
        self.post(Status::Ready(Readiness {
            address,
            clock,
            round_trip,
            may_freeze: false,
            backend,
            step_clock,
        }));
        self.withdrawn.cancelled().await;
        Ok(Collected::Settled(TargetResult::cancelled()))
    }

    fn find_hook(&self) -> Result<(Address, Arc<Hook>), TargetError> {
        let hook = |address: &Address| Some((address.clone(), self.agent.hooks.get(address)?));
        self.target.addresses.iter().find_map(hook).ok_or_else(|| TargetError::failed(NO_HOOK))
    }
}
