//! A term: the time for which this process is the one that writes the state. A failed save ends it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sliceprof_core::{ApiError, ErrorCode};
use tokio::time::sleep;

use crate::server::Server;
use crate::store::{Embedded, Store};

const RETRY: Duration = Duration::from_secs(1);

/// A term has a runtime of its own, so that its end takes every task and connection with it.
pub async fn lead(server: Arc<Server>, store: impl Store + 'static) -> Result<(), ApiError> {
    struct Term(Option<tokio::runtime::Runtime>);
    impl Drop for Term {
        fn drop(&mut self) {
            if let Some(runtime) = self.0.take() {
                runtime.shutdown_background();
            }
        }
    }
    let runtime = tokio::runtime::Runtime::new()
        .map_err(|cause| ApiError::unavailable(format!("cannot start threads: {cause}")))?;
    let leading = runtime.spawn(async move { server.lead(Arc::new(store)).await });
    let _term = Term(Some(runtime));
    leading.await.map_err(|cause| ApiError::unavailable(cause.to_string()))?
}

/// One term after another on a state file. redb takes no write after a failed one until it is opened again.
pub async fn lead_alone(server: Arc<Server>, state_dir: &Path) -> Result<(), ApiError> {
    let mut opened = Ok(Embedded::open(state_dir).await?);
    let mut last_complaint = String::new();
    loop {
        let cause = match opened {
            Ok(store) => match lead(server.clone(), store).await {
                Err(cause) if cause.kind == ErrorCode::Unavailable => cause,
                ended => return ended,
            },
            Err(cause) => cause,
        };
        if server.metrics.leader.set(0) == 1 || cause.message != last_complaint {
            tracing::error!("{cause}; trying again until it works");
            last_complaint = cause.message;
        }
        server.metrics.ready.store(false, Ordering::Relaxed);
        if server.shutdown.run_until_cancelled(sleep(RETRY)).await.is_none() {
            return Ok(());
        }
        opened = Embedded::open(state_dir).await;
    }
}
