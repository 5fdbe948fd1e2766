//! What the agent offers to the job itself.

use std::sync::Arc;

use sliceprof_core::Refusal;

use crate::Agent;

#[derive(Clone, Debug, Default)]
pub struct Settings {}

/// Returns only if it cannot serve.
pub(crate) async fn serve(_agent: &Arc<Agent>) -> Refusal {
    std::future::pending().await
}
