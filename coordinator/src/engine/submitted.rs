//! Finds or begins the capture for a trace that a process recorded itself.

use std::sync::Arc;

use sliceprof_core::admission::AtLimit;
use sliceprof_core::capture::{Capture, JOIN_TIMEOUT, Phase, Request, Slot, Submission};
use sliceprof_core::{ApiError, Reason};
use tokio::time::timeout;

use super::{ANSWER_TIMEOUT, Engine, Input};

impl Engine {
    /// Answers once time zero is fixed and saved. `request` is for a new capture, should none collect these steps.
    pub async fn submit(
        self: &Arc<Self>,
        request: Request,
        submission: Submission,
    ) -> Result<Slot, ApiError> {
        let slot = match self.join_any(&request, &submission).await? {
            Some(slot) => slot,
            None => self.begin(request, submission.clone()).await?,
        };
        let id = &slot.entry.capture;
        let mut record = self.watch(id)?;
        let is_fixed = async { record.wait_for(|record| record.phase > Phase::Preparing).await.is_ok() };
        let try_again =
            || ApiError::unavailable(format!("capture {id} is waiting for the state store; try again"));
        timeout(JOIN_TIMEOUT + ANSWER_TIMEOUT, is_fixed).await.map_err(|_| try_again())?;
        self.join(id, &submission).await?.ok_or_else(try_again)
    }

    async fn begin(self: &Arc<Self>, request: Request, submission: Submission) -> Result<Slot, ApiError> {
        let targets = self.targets(&request.spec).await.map_err(|error| match error.reason {
            Reason::InvalidSpec => ApiError::invalid(error.message),
            _ => ApiError::unavailable(error.message),
        })?;
        let message = format!("job {} has no rank {} just now; try again", request.spec.job, submission.rank);
        self.admitting(async move |engine| {
            // Another process may have begun it while the targets were looked up.
            if let Some(slot) = engine.join_any(&request, &submission).await? {
                return Ok(slot);
            }
            let capture = Capture::for_submissions(request, targets, submission.window, engine.policy.timing);
            let slot = capture.slot_for(&submission).ok_or_else(|| ApiError::unavailable(message))?;
            engine.start(capture, AtLimit::Refuse).await?;
            Ok(engine.join(&slot.entry.capture, &submission).await?.unwrap_or(slot))
        })
        .await
    }

    async fn join_any(&self, request: &Request, submission: &Submission) -> Result<Option<Slot>, ApiError> {
        for record in self.records(|record| record.collects(request, submission.window)) {
            if let Some(slot) = self.join(&record.request.id, submission).await? {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }

    async fn join(&self, id: &str, submission: &Submission) -> Result<Option<Slot>, ApiError> {
        match self.ask(id, |reply| Input::Submit(submission.clone(), reply)).await? {
            Some(slot) => Ok(slot),
            None => Ok(self.ended_capture(id).await?.slot_for(submission)),
        }
    }
}
