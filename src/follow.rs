//! Stays with a capture until it ends, showing its progress.

use sliceprof_core::capture::{Phase, View};
use sliceprof_core::{ApiError, ErrorCode};

use crate::client::Client;
use crate::interrupts::Interrupts;
use crate::terminal::Progress;

pub async fn until(client: &Client, id: &str, phase: Phase, progress: &Progress) -> Result<View, ApiError> {
    let mut was_seen = false;
    let watch = client.watch(id, |view| {
        was_seen |= view.is_some();
        match view {
            Some(view) => progress.show(view),
            None => progress.say("lost the coordinator; the capture goes on, and we are reconnecting"),
        }
        view.is_some_and(|view| view.phase >= phase)
    });
    let view = tokio::select! {
        view = watch => view,
        never = progress.keep_alive() => match never {},
    };
    match view {
        // No error of the request, which would mean that no profiler was touched.
        Err(error) if was_seen && error.kind == ErrorCode::NotFound => Err(ApiError::unavailable(format!(
            "the coordinator no longer knows capture {id}, so it has lost its state. Agents keep what they recorded: \
             once they are back, `sliceprof fetch {id} --logdir DIR` recovers it"
        ))),
        view => view,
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
