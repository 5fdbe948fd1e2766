//! The coordinator as `tests/lab/rig` runs it: on one thread, with a store, a logdir and a wall clock of the test's.

use std::sync::Arc;

use sliceprof_core::ApiError;
use sliceprof_core::time::WallClock;
use sliceprof_logdir::{Logdir, Logdirs};
use tokio::io::DuplexStream;
use tokio::sync::mpsc;

use crate::Policy;
use crate::clock::{Clock, RIG_CLOCK};
pub use crate::store::{Change, Store};

/// Serves one term, which ends if a save fails. The runtime must have just the one thread.
pub async fn serve(
    mut policy: Policy,
    store: Arc<dyn Store>,
    logdir: Logdir,
    wall: WallClock,
    connections: mpsc::Receiver<DuplexStream>,
) -> Result<(), ApiError> {
    RIG_CLOCK.set(Some(Clock::new(wall)));
    policy.roots.opened = Logdirs::always(logdir);
    crate::server::serve_in_process(policy, store, connections).await
}
