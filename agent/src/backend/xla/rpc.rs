//! Just enough gRPC over HTTP/2 to read a reply as it arrives. tonic would buffer all of it, up to 2 GiB.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use h2::client::SendRequest;
use h2::{Ping, RecvStream};
use http::HeaderMap;
use sliceprof_core::Address;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

const MAX_FRAME: u32 = 256 << 10;
const MAX_SMALL_REPLY: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error("{0}")]
    Transport(String),
    #[error("{code:?}: {message}")]
    Status { code: Code, message: String },
}

impl RpcError {
    pub fn is_busy(&self) -> bool {
        matches!(self, Self::Status { code, message } if *code == Code::AlreadyExists || message.contains("Another profil"))
    }

    /// Older servers report a session with no events as an error.
    pub fn is_empty_trace(&self) -> bool {
        matches!(self, Self::Status { message, .. } if message.contains("No trace event"))
    }
}

impl From<h2::Error> for RpcError {
    fn from(error: h2::Error) -> Self {
        Self::Transport(error.to_string())
    }
}

/// One connection. Dropping it closes the socket, which cancels its calls and so frees the profiler.
pub struct Client {
    address: Address,
    is_local: bool,
    calls: SendRequest<Bytes>,
    _driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Client {
    pub async fn connect(address: &Address, receive_window: u32) -> io::Result<Self> {
        let socket = open(address).await?;
        let (here, there) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
        let (calls, connection) = h2::client::Builder::new()
            .initial_window_size(receive_window)
            .initial_connection_window_size(receive_window)
            .max_frame_size(MAX_FRAME.min(receive_window / 2))
            .handshake(socket)
            .await
            .map_err(io::Error::other)?;
        let driver = AbortOnDropHandle::new(tokio::spawn(connection));
        Ok(Self {
            address: address.clone(),
            is_local: there.is_loopback() || here == there,
            calls,
            _driver: driver,
        })
    }

    /// Whether the server's network thread is alive. The profiler itself is not touched.
    pub async fn ping(address: &Address) -> bool {
        let answered = async {
            let (_calls, mut connection) = h2::client::handshake(open(address).await.ok()?).await.ok()?;
            let mut pings = connection.ping_pong()?;
            tokio::select! {
                pong = pings.ping(Ping::opaque()) => pong.ok(),
                _ = connection => None,
            }
        };
        answered.await.is_some()
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Sends a request and waits for its reply to begin.
    pub async fn start(&self, method: &str, encoded: &[u8]) -> Result<Body, RpcError> {
        let head =
            http::Request::post(format!("http://{}/tensorflow.ProfilerService/{method}", self.address))
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .body(())
                .map_err(|cause| RpcError::Transport(cause.to_string()))?;
        let mut message = BytesMut::new();
        message.put_u8(0);
        message.put_u32(encoded.len() as u32);
        message.put_slice(encoded);

        let (response, mut outbound) = self.calls.clone().ready().await?.send_request(head, false)?;
        outbound.send_data(message.freeze(), true)?;
        let (head, stream) = response.await?.into_parts();
        if !head.status.is_success() {
            return Err(RpcError::Transport(format!("HTTP status {}", head.status)));
        }
        check_status(&head.headers)?;
        let mut body = Body { stream, first: None };
        body.first = body.next().await?;
        Ok(body)
    }

    /// A call whose reply is small. It comes with its gRPC prefix.
    pub async fn call(&self, method: &str, encoded: &[u8]) -> Result<Vec<u8>, RpcError> {
        let mut body = self.start(method, encoded).await?;
        let mut whole = Vec::new();
        while let Some(chunk) = body.next().await? {
            whole.extend_from_slice(&chunk);
            if whole.len() > MAX_SMALL_REPLY {
                return Err(RpcError::Transport("the reply is far too large".into()));
            }
        }
        Ok(whole)
    }
}

pub struct Body {
    stream: RecvStream,
    first: Option<Bytes>,
}

impl Body {
    pub async fn next(&mut self) -> Result<Option<Bytes>, RpcError> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(chunk) = self.stream.data().await.transpose()? else {
            return self.stream.trailers().await?.as_ref().map_or(Ok(()), check_status).map(|()| None);
        };
        self.stream.flow_control().release_capacity(chunk.len())?;
        Ok(Some(chunk))
    }
}

async fn open(address: &Address) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

fn check_status(headers: &HeaderMap) -> Result<(), RpcError> {
    match Status::from_header_map(headers).filter(|status| status.code() != Code::Ok) {
        Some(status) => Err(RpcError::Status { code: status.code(), message: status.message().into() }),
        None => Ok(()),
    }
}
