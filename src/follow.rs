//! Stays with a capture until it ends, showing its progress.

use sliceprof_core::Refusal;
use sliceprof_core::capture::{Phase, View};

use crate::client::Client;
use crate::interrupts::Interrupts;
use crate::terminal::Progress;

pub async fn until(client: &Client, id: &str, phase: Phase, progress: &Progress) -> Result<View, Refusal> {
    let watch = client.watch(id, |view| {
        match view {
            Some(view) => progress.show(view),
            None => progress.say("lost the coordinator; the capture goes on, and we are reconnecting"),
        }
        view.is_some_and(|view| view.phase >= phase)
    });
    tokio::select! {
        view = watch => view,
        never = progress.keep_alive() => match never {},
    }
}

/// The first Ctrl-C stops the window and keeps the data, the second cancels, and the third leaves with `None`.
pub async fn to_the_end(client: &Client, id: &str, interrupts: &Interrupts) -> Result<Option<View>, Refusal> {
    let progress = Progress::new();
    let steer = async {
        interrupts.reached(1).await;
        progress.say("stopping early and keeping the data; Ctrl-C again cancels");
        if let Some(Err(refusal)) = interrupts.unless(2, client.stop(id)).await {
            progress.say(&refusal.message);
        }
        interrupts.reached(2).await;
        progress.say("cancelling");
        interrupts.unless(3, client.cancel(id)).await;
        interrupts.reached(3).await;
    };
    tokio::select! {
        view = until(client, id, Phase::Done, &progress) => view.map(Some),
        () = steer => Ok(None),
    }
}
