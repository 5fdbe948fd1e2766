//! Chooses the backend for an assignment.

use std::sync::Arc;

use sliceprof_core::Address;
use sliceprof_core::link::{Assignment, Stage};
use sliceprof_core::spec::Backend;
use tokio_util::task::TaskTracker;

use super::{NO_HOOK, Prepared, Result, Settings, kineto, nsys, pathways, pathways_hook, xla};
use crate::error::TargetError;
use crate::hooks::Hook;

pub(crate) struct Backends {
    xla: xla::Xla,
    settings: Settings,
    /// Tasks that stop a profiler after its recording was dropped. The agent waits for them before it exits.
    cleanup: TaskTracker,
}

impl Backends {
    pub fn new(settings: Settings) -> Self {
        let cleanup = TaskTracker::new();
        Self { xla: xla::Xla::new(&settings, cleanup.clone()), settings, cleanup }
    }

    /// Checks that the profiler at `address` answers and is free, in bounded time.
    pub async fn prepare(
        &self,
        assignment: &Assignment,
        address: &Address,
        hook: Option<Arc<Hook>>,
    ) -> Result<Prepared> {
        match assignment.backend {
            Backend::Kineto => kineto::prepare(hook, &assignment.tracer).await,
            Backend::Xla if hook.as_ref().is_some_and(|hook| !hook.has_server) => {
                kineto::prepare(hook, &assignment.tracer).await
            }
            Backend::Xla => {
                let window = match assignment.stage {
                    Stage::Prepare { window, .. } if !assignment.dry_run => Some(window),
                    _ => None,
                };
                self.xla.prepare(address, &assignment.tracer, window).await
            }
            Backend::Pathways => match hook.filter(|hook| hook.is_pathways()) {
                Some(client) => pathways_hook::prepare(client, assignment).await,
                None => {
                    pathways::prepare(&self.settings.pathways_token, self.settings.locality, address).await
                }
            },
            Backend::Stacks => Err(TargetError::failed(NO_HOOK)),
            Backend::Nsys => nsys::prepare(&self.settings.nsys, address, &self.cleanup).await,
        }
    }

    /// Records that the host tracer cannot freeze the process at `address`, until the result is dropped.
    pub fn declare_immune(&self, address: Address) -> Arc<()> {
        self.xla.immune.declare(address)
    }

    pub async fn cleaned_up(&self) {
        self.cleanup.close();
        self.cleanup.wait().await;
    }
}
