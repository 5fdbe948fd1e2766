//! An assignment as the tasks that follow it see it: fixed but for its stage, which they wait on.

use sliceprof_core::RefInstant;
use sliceprof_core::link::{Assignment, Recording, Stage};
use tokio::sync::{OnceCell, watch};
use tokio::time::sleep_until;

use crate::clock::ClockMap;

/// What one agent's targets share in one round.
pub struct Round {
    /// As it first came. Its stage moves on in `stage`.
    pub assignment: Assignment,
    pub stage: watch::Receiver<Stage>,
    pub clocks: OnceCell<ClockMap>,
}

impl Round {
    pub fn new(assignment: Assignment, stage: watch::Receiver<Stage>) -> Self {
        Self { assignment, stage, clocks: OnceCell::new() }
    }

    /// Waits until `pick` finds something in the stage. If the assignment ends first, so does the waiting task.
    async fn stage<T>(&self, pick: impl Fn(&Stage) -> Option<T>) -> T {
        let mut stages = self.stage.clone();
        let picked = stages.wait_for(|stage| pick(stage).is_some()).await.ok().and_then(|stage| pick(&stage));
        match picked {
            Some(picked) => picked,
            None => std::future::pending().await,
        }
    }

    pub async fn recording(&self, wanted: impl Fn(&Recording) -> bool) -> Recording {
        self.stage(|stage| if let Stage::Record(now) = stage { Some(*now).filter(&wanted) } else { None })
            .await
    }

    pub async fn cancelled(&self) {
        self.stage(|stage| (*stage == Stage::Cancel).then_some(())).await;
    }

    /// Waits for an instant of the assignment, which a later assignment may move, and returns the assignment as it then is.
    pub async fn reached(&self, when: impl Fn(&Recording) -> RefInstant) -> Recording {
        // Only a target that was prepared here has a window to wait for.
        let Some(clocks) = self.clocks.get() else { return std::future::pending().await };
        let mut recording = self.recording(|_| true).await;
        loop {
            tokio::select! {
                () = sleep_until(clocks.instant(when(&recording))) => return recording,
                moved = self.recording(|next| when(next) != when(&recording)) => recording = moved,
            }
        }
    }
}
