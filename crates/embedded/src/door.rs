//! How the user's commands reach a job: a socket in the private folder of each `run`, which leads to the coordinator.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::POLL;
use crate::wire::read_line;

pub const SOCKET: &str = "commands.sock";
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// An agent's first line to a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub job: String,
    pub state: State,
    /// What it has long been waiting for, before the rendezvous.
    pub waits: Option<String>,
}

/// In the order in which a command prefers a job's agents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum State {
    Running,
    Starting,
    Ended,
}

/// By its descriptor a folder's path is short enough for a socket, however deep it lies.
fn short_path(folder: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())
}

pub async fn serve<F>(folder: &Path, lead_on: impl Fn(UnixStream) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let Ok(listener) = File::open(folder).and_then(|folder| UnixListener::bind(short_path(&folder))) else {
        return;
    };
    let _ = fs::set_permissions(folder.join(SOCKET), Permissions::from_mode(0o600));
    let mut commands = JoinSet::new();
    loop {
        while commands.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((command, _)) => drop(commands.spawn(lead_on(command))),
            Err(_) => sleep(POLL).await,
        }
    }
}

pub async fn knock(folder: &Path) -> io::Result<(Greeting, BufReader<UnixStream>)> {
    let folder = File::open(folder)?;
    let mut agent = BufReader::new(UnixStream::connect(short_path(&folder)).await?);
    Ok((timeout(GREETING_TIMEOUT, read_line(&mut agent)).await??, agent))
}
