//! Stays with a capture until it ends, showing its progress.

use sliceprof_client::{Client, Progress as _};
use sliceprof_core::ApiError;
use sliceprof_core::capture::{Phase, View};

use crate::interrupts::Interrupts;
use crate::terminal::Progress;

pub async fn until(client: &Client, id: &str, phase: Phase, progress: &Progress) -> Result<View, ApiError> {
    tokio::select! {
        view = client.until(id, phase, progress) => view,
        never = progress.keep_alive() => match never {},
    }
}

/// The first Ctrl-C stops the window and keeps the data, the second cancels, and the third leaves with `None`.
pub async fn to_the_end(
    client: &Client,
    id: &str,
    interrupts: &Interrupts,
) -> Result<Option<View>, ApiError> {
    let progress = Progress::new();
    let on_interrupt = async {
        interrupts.reached(1).await;
        progress.say("stopping early and keeping the data; Ctrl-C again cancels");
        if let Some(Err(error)) = interrupts.unless(2, client.stop(id)).await {
            progress.say(&error.message);
        }
        interrupts.reached(2).await;
        progress.say("cancelling");
        interrupts.unless(3, client.cancel(id)).await;
        interrupts.reached(3).await;
    };
    tokio::select! {
        view = until(client, id, Phase::Done, &progress) => view.map(Some),
        () = on_interrupt => Ok(None),
    }
}
