//! Just enough gRPC over HTTP/2 to read a reply as it arrives. tonic would buffer all of it, up to 2 GiB.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, RecvStream};
use http::HeaderMap;
use sliceprof_core::Address;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

const MAX_FRAME: u32 = 256 << 10;
const MIN_READING_WINDOW: u32 = 1 << 20;
const MAX_SMALL_REPLY: usize = 1 << 20;
/// Where a server is told to write until it is known to need a shared folder. One that replies with its trace ignores
/// this. Any other fails, which shows what it is; with no folder named it would write into the job's own.
pub const NOWHERE: &str = "/dev/null";

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error("{0}")]
    Disconnected(String),
    #[error("it did not answer in time")]
    TimedOut,
    #[error("it does not implement the call")]
    Unimplemented,
    #[error("it cannot parse the request")]
    Unparsed,
    #[error("another session holds the profiler")]
    Busy,
    #[error("it recorded no events")]
    NoEvents,
    #[error("{0}")]
    TooLarge(String),
    #[error("it tried to write its trace to {NOWHERE}")]
    WritesFiles,
    #[error("{0}")]
    Failed(String),
}

/// XLA gives every error of its own the code INTERNAL, so only the text tells them apart.
impl From<Status> for RpcError {
    fn from(status: Status) -> Self {
        match (status.code(), status.message()) {
            (code, text) if code == Code::AlreadyExists || text.contains("Another profil") => Self::Busy,
            (_, text) if text.contains("No trace event") => Self::NoEvents,
            (_, text) if text.contains(NOWHERE) => Self::WritesFiles,
            (Code::ResourceExhausted, text) => Self::TooLarge(text.into()),
            (_, text) if text.to_ascii_lowercase().contains("serializ") => Self::TooLarge(text.into()),
            (code @ (Code::Unavailable | Code::Cancelled), text) => {
                Self::Disconnected(format!("{code:?}: {text}"))
            }
            (Code::Unimplemented, _) => Self::Unimplemented,
            // gRPC itself gives no text when it cannot parse a request.
            (Code::Internal, "") => Self::Unparsed,
            (_, text) => Self::Failed(text.into()),
        }
    }
}

impl From<h2::Error> for RpcError {
    fn from(error: h2::Error) -> Self {
        Self::Disconnected(error.to_string())
    }
}

/// One connection. Dropping it closes the socket, which cancels its calls and so frees the profiler.
pub struct Client {
    pub address: Address,
    /// Whether the server is on this host.
    pub is_local: bool,
    calls: SendRequest<Bytes>,
    reading: CancellationToken,
    _driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Client {
    pub async fn connect(address: &Address, receive_window: u32) -> io::Result<Self> {
        let socket = open(address).await?;
        let (here, there) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
        let reading_window = receive_window.max(MIN_READING_WINDOW);
        let (calls, mut connection) = h2::client::Builder::new()
            .initial_window_size(receive_window)
            .initial_connection_window_size(reading_window)
            .max_frame_size(MAX_FRAME)
            .handshake(socket)
            .await
            .map_err(io::Error::other)?;
        let reading = CancellationToken::new();
        let has_reader = reading.clone();
        let drive = async move {
            if let Some(ended) = has_reader.run_until_cancelled(&mut connection).await {
                return ended;
            } else if reading_window > receive_window {
                connection.set_initial_window_size(reading_window)?;
            }
            connection.await
        };
        let (is_local, _driver) =
            (there.is_loopback() || here == there, AbortOnDropHandle::new(tokio::spawn(drive)));
        Ok(Self { address: address.clone(), is_local, calls, reading, _driver })
    }

    /// Lets the reply come at full speed. Until then the server sends only what `receive_window` allows.
    pub fn begin_reading(&self) {
        self.reading.cancel();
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

    /// Sends a request and waits for its reply to begin.
    pub async fn start(&self, method: &str, encoded: &[u8]) -> Result<Body, RpcError> {
        let head =
            http::Request::post(format!("http://{}/tensorflow.ProfilerService/{method}", self.address))
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .body(())
                .map_err(|cause| RpcError::Disconnected(cause.to_string()))?;
        let message = [&[0][..], &(encoded.len() as u32).to_be_bytes(), encoded].concat();
        let (response, mut outbound) = self.calls.clone().ready().await?.send_request(head, false)?;
        outbound.send_data(message.into(), true)?;
        let (head, stream) = response.await?.into_parts();
        if !head.status.is_success() {
            return Err(RpcError::Disconnected(format!("HTTP status {}", head.status)));
        }
        check_status(&head.headers)?;
        let mut body = Body { stream, first: None };
        body.first = body.next().await?;
        Ok(body)
    }

    /// A call whose reply is small. It comes with its gRPC prefix.
    pub async fn call(&self, method: &str, encoded: &[u8], limit: Duration) -> Result<Vec<u8>, RpcError> {
        let call = async {
            let (mut body, mut whole) = (self.start(method, encoded).await?, Vec::new());
            while let Some(chunk) = body.next().await? {
                whole.extend_from_slice(&chunk);
                if whole.len() > MAX_SMALL_REPLY {
                    return Err(RpcError::Disconnected("the reply is far too large".into()));
                }
            }
            Ok(whole)
        };
        timeout(limit, call).await.unwrap_or(Err(RpcError::TimedOut))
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
    let error = Status::from_header_map(headers).filter(|status| status.code() != Code::Ok);
    error.map_or(Ok(()), |status| Err(status.into()))
}
