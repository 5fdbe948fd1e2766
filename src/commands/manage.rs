//! `sliceprof show`, `wait`, `stop` and `cancel`: the commands on one capture.

use sliceprof_client::Client;
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::{ApiError, State};

use crate::exit::Exit;
use crate::flags::connection::ConnectionFlags;
use crate::follow;
use crate::interrupts::Interrupts;
use crate::terminal::{self, Audience, Progress};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The capture's id, as `capture` and `list` print it
    id: String,
    /// Print the manifest, with the session's path, as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub async fn show(args: Args) -> anyhow::Result<Exit> {
    let client = args.connection.capture(&args.id).await?;
    args.print(&client, &client.get(&args.id).await?);
    Ok(Exit::Success)
}

pub async fn wait(args: Args) -> anyhow::Result<Exit> {
    Ok(args.wait(&args.connection.capture(&args.id).await?).await?.map_or(Exit::Interrupted, Exit::from))
}

pub async fn stop(args: Args) -> anyhow::Result<Exit> {
    let client = args.connection.capture(&args.id).await?;
    client.stop(&args.id).await?;
    Ok(args.wait(&client).await?.map_or(Exit::Interrupted, Exit::from))
}

pub async fn cancel(args: Args) -> anyhow::Result<Exit> {
    let client = args.connection.capture(&args.id).await?;
    client.cancel(&args.id).await?;
    match args.wait(&client).await? {
        None => Ok(Exit::Interrupted),
        Some(State::Cancelled) => Ok(Exit::Success),
        Some(state) => {
            let message = format!("capture {} had already ended as {state}; its traces are kept", args.id);
            Err(ApiError::precondition(message).into())
        }
    }
}

impl Args {
    /// Ctrl-C ends the wait and leaves the capture alone: it may be somebody else's.
    async fn wait(&self, client: &Client) -> anyhow::Result<Option<State>> {
        let (interrupts, progress) = (Interrupts::catch()?, Progress::new());
        let ended = interrupts
            .unless(1, follow::until(client, &self.id, Phase::Done, &progress))
            .await
            .transpose()?;
        drop(progress);
        Ok(ended.inspect(|view| self.print(client, view)).map(|view| view.manifest.state))
    }

    fn print(&self, client: &Client, view: &View) {
        terminal::print_capture(view, Audience { json: self.json, remote: client.flags.as_deref() });
    }
}
