//! What passes between a job's agents outside gRPC. Both ends are of one release: see [`Invitation::version`].

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sliceprof_net::Pipe;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::keys::Identity;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The keys in the job's store.
pub const INVITATION_KEY: &str = "sliceprof/coordinator";
pub fn member_key(rank: u32) -> String {
    format!("sliceprof/agent/{rank}")
}

/// A caller's first byte says what a connection is for, and is sent back if it is served.
pub const GRPC: u8 = b'g';
pub const BULLETINS: u8 = b'b';
pub const BULLETINS_AND_COPIES: u8 = b'c';

pub const HEARTBEAT: Duration = Duration::from_secs(5);
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LINE: u64 = 64 << 10;

/// What rank 0 puts in the job's store. None of it is secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub version: String,
    pub job: String,
    /// What rank 0's host calls itself.
    pub host: String,
    /// The names by which others may reach it.
    pub addresses: Vec<String>,
    pub port: u16,
    pub key: String,
}

/// From rank 0's agent to the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Bulletin {
    Heartbeat,
    /// For the logs of these ranks.
    Say {
        ranks: Audience,
        lines: Vec<String>,
    },
    /// So many bytes of the job's record follow. Once the job `is_over`, rank 0's agent may go without a word.
    Copy {
        bytes: u64,
        is_over: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    Everyone,
    Ranks(Vec<u32>),
}

/// The way to rank 0's agent from another host.
pub struct Route {
    pub invitation: Invitation,
    connector: TlsConnector,
    /// The address that has proved to be right.
    address: OnceLock<SocketAddr>,
}

impl Route {
    pub fn new(invitation: Invitation, identity: &Identity) -> io::Result<Self> {
        Ok(Self { connector: identity.connector(&invitation.key)?, invitation, address: OnceLock::new() })
    }

    pub async fn open(&self, purpose: u8) -> io::Result<Box<dyn Pipe>> {
        if let Some(address) = self.address.get() {
            return self.open_at(address, purpose).await;
        }
        let mut first_failure = None;
        for host in &self.invitation.addresses {
            match self.open_at((host.as_str(), self.invitation.port), purpose).await {
                Ok(pipe) => return Ok(pipe),
                Err(cause) if self.address.get().is_some() => return Err(cause),
                Err(cause) => drop(first_failure.get_or_insert(cause)),
            }
        }
        Err(first_failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
    }

    async fn open_at(&self, address: impl ToSocketAddrs, purpose: u8) -> io::Result<Box<dyn Pipe>> {
        let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        let address = socket.peer_addr()?;
        let secured = async {
            let mut pipe = self.connector.connect(ServerName::from(address.ip()), socket).await?;
            self.address.get_or_init(|| address);
            ask_for(&mut pipe, purpose).await.map(|()| Box::new(pipe) as Box<dyn Pipe>)
        };
        timeout(HANDSHAKE_TIMEOUT, secured).await?
    }
}

pub async fn ask_for(pipe: &mut impl Pipe, purpose: u8) -> io::Result<()> {
    send(pipe, &[purpose]).await?;
    pipe.read_u8().await.map(drop)
}

pub async fn send(pipe: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    pipe.write_all(bytes).await?;
    pipe.flush().await
}

pub async fn send_line(pipe: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    send(pipe, (serde_json::to_string(message)? + "\n").as_bytes()).await
}

pub async fn read_line<T: DeserializeOwned>(pipe: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    pipe.take(MAX_LINE).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}
