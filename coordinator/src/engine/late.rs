//! Gets every stored trace into a manifest.
//!
//! An agent that was given up on may have stored its trace, or may still. So the coordinator looks in the session
//! before it writes the manifest, and again at growing intervals for as long as it keeps the capture.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use sliceprof_core::ApiError;
use sliceprof_core::capture::{Capture, LateTrace, Target};
use tokio::time::timeout;

use super::Engine;

const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const SEARCH_TIMEOUT: Duration = Duration::from_secs(1800);
const READS_AT_ONCE: usize = 4;

impl Engine {
    pub(super) async fn search_forever(&self) {
        loop {
            let id = self.searches.next().await;
            if let Ok(Err(cause)) = timeout(SEARCH_TIMEOUT, self.amend(&id)).await {
                tracing::debug!(capture = id, "cannot look for late traces yet: {cause}");
            }
        }
    }

    async fn amend(&self, id: &str) -> Result<(), ApiError> {
        let mut capture = self.ended_capture(id).await?;
        let lacks_manifest = capture.record().lacks_manifest();
        if !lacks_manifest && !capture.targets().iter().any(Target::may_be_stored) {
            self.searches.end(id);
            return Ok(());
        }
        let found = self.late_traces(&capture).await?;
        if found.is_empty() && !lacks_manifest {
            return Ok(());
        }
        tracing::info!(capture = id, late_traces = found.len(), "writing a manifest after the end");
        capture.amend(found);
        let logdir = self.policy.roots.open(&capture.record().request.logdir)?;
        logdir.revise_manifest(&capture.view().manifest).await?;
        self.save_ended(&capture).await
    }

    /// The files in the session of targets that were given up on.
    pub(super) async fn late_traces(&self, capture: &Capture) -> Result<Vec<LateTrace>, ApiError> {
        let request = &capture.record().request;
        let given_up = capture.targets().iter().filter(|target| target.may_be_stored());
        let mut names: Vec<_> = given_up.map(|target| target.expected.name.clone()).collect();
        if names.is_empty() || capture.record().attempts == 0 {
            return Ok(Vec::new());
        }
        let logdir = &self.policy.roots.open(&request.logdir)?;
        let listed = timeout(LIST_TIMEOUT, logdir.files(&request.session)).await;
        let listed = listed.map_err(|_| ApiError::unavailable("the logdir does not answer"))??;
        let (files, format) = (HashSet::<_>::from_iter(listed), request.spec.backend.format());
        names.retain(|name| files.contains(&format.file_name(name)));
        let measure = |target: String| async move {
            let stored = logdir.measure(&request.session, &format.file_name(&target)).await?;
            Ok(LateTrace { target, bytes: stored.bytes, sha256: stored.sha256 })
        };
        stream::iter(names).map(measure).buffer_unordered(READS_AT_ONCE).try_collect().await
    }
}
