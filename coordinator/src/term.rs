//! A term: the time for which this process is the one that writes the state. A failed save ends it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::{ApiError, ErrorCode};
use tokio::time::sleep;

use crate::server::Server;
use crate::store::{Embedded, Store};

const RETRY_DELAY: Duration = Duration::from_secs(1);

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
    let mut first = Some(Embedded::open(state_dir).await?);
    repeat(&server, || {
        let (server, first) = (server.clone(), first.take());
        async move {
            let store = if let Some(store) = first { store } else { Embedded::open(state_dir).await? };
            lead(server, store).await
        }
    })
    .await
}

/// Starts `attempt` again whenever it ends because the store is unavailable, until the server shuts down.
pub async fn repeat<F>(server: &Server, mut attempt: impl FnMut() -> F) -> Result<(), ApiError>
where
    F: Future<Output = Result<(), ApiError>>,
{
    let mut last_error = String::new();
    while !server.shutdown.is_cancelled() {
        let ended = attempt().await;
        let was_serving = server.health.set_ready(false);
        server.metrics.leader.set(0);
        match ended {
            Err(error) if error.kind != ErrorCode::Unavailable => return Err(error),
            Err(error) if was_serving || error.message != last_error => {
                tracing::error!("{error}; trying again until it works");
                last_error = error.message;
            }
            _ => {}
        }
        server.shutdown.run_until_cancelled(sleep(RETRY_DELAY)).await;
    }
    Ok(())
}
