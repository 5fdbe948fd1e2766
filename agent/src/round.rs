//! An order as the tasks that follow it see it: fixed but for its stage, which they wait on.

use sliceprof_core::RefInstant;
use sliceprof_core::link::{Order, Recording, Stage};
use tokio::sync::{OnceCell, watch};
use tokio::time::sleep_until;

use crate::clock::Timeline;

/// One target in one round of one capture.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub capture: String,
    pub round: u32,
    pub target: String,
}

/// What one agent's targets share in one round.
pub struct Round {
    /// As it first came. Its stage moves on in `stage`.
    pub order: Order,
    pub stage: watch::Receiver<Stage>,
    pub timeline: OnceCell<Timeline>,
}

impl Round {
    pub fn new(order: Order, stage: watch::Receiver<Stage>) -> Self {
        Self { order, stage, timeline: OnceCell::new() }
    }

    /// Waits until `pick` finds something in the stage. If the order ends first, so does the waiting task.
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

    /// Waits for an instant of the order, which a later order may move, and returns the order as it then is.
    pub async fn reached(&self, when: impl Fn(&Recording) -> RefInstant) -> Recording {
        // Only a target that was prepared here has a window to wait for.
        let Some(timeline) = self.timeline.get() else { return std::future::pending().await };
        let mut recording = self.recording(|_| true).await;
        loop {
            tokio::select! {
                () = sleep_until(timeline.instant(when(&recording))) => return recording,
                moved = self.recording(|next| when(next) != when(&recording)) => recording = moved,
            }
        }
    }
}
