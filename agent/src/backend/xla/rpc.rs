//! Just enough gRPC over HTTP/2 to read a reply as it arrives. tonic would buffer all of it, up to 2 GiB.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use h2::RecvStream;
use h2::client::SendRequest;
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
/// A flag and a length come before each message.
pub const GRPC_PREFIX: usize = 5;
/// Every reply from the agent of `sliceprof run` has this. No capture can freeze or abort the job behind it.
pub const GATEWAY_HEADER: &str = "sliceprof-gateway";
/// From that agent too: why the window ended early.
pub const CUT_BY_HEADER: &str = "sliceprof-cut-by";

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error("{0}")]
    Disconnected(String),
    #[error("it did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Refused(String),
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
            (Code::Cancelled, "") => Self::Disconnected("it cancelled the call".into()),
            (Code::Unavailable | Code::Cancelled, text) => Self::Disconnected(text.into()),
            (Code::PermissionDenied, text) => Self::Refused(text.into()),
            (Code::Unimplemented, _) => Self::Unimplemented,
            // gRPC itself gives no text when it cannot parse a request.
            (Code::Internal, "") => Self::Unparsed,
            (_, text) => Self::Failed(text.into()),
        }
    }
}

fn broken(cause: impl ToString) -> Status {
    Status::unavailable(cause.to_string())
}

/// One connection. Dropping it closes the socket, which cancels its calls and so frees the profiler.
pub struct Client {
    pub address: Address,
    /// Whether the server is on this host.
    pub is_local: bool,
    is_gateway: AtomicBool,
    calls: SendRequest<Bytes>,
    reading: CancellationToken,
    closed: CancellationToken,
    driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Client {
    pub async fn connect(address: &Address, receive_window: u32) -> io::Result<Self> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        Self::handshake(socket, address.clone(), receive_window).await
    }

    /// On a connection that somebody else made.
    pub async fn over(socket: TcpStream) -> io::Result<Self> {
        let peer = socket.peer_addr()?;
        let address = Address { host: peer.ip().to_string(), port: peer.port() };
        Self::handshake(socket, address, MIN_READING_WINDOW).await
    }

    async fn handshake(socket: TcpStream, address: Address, receive_window: u32) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let (here, there) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
        let reading_window = receive_window.max(MIN_READING_WINDOW);
        let (calls, mut connection) = h2::client::Builder::new()
            .initial_window_size(receive_window)
            .initial_connection_window_size(reading_window)
            .max_frame_size(MAX_FRAME)
            .handshake(socket)
            .await
            .map_err(io::Error::other)?;
        let (reading, closed) = (CancellationToken::new(), CancellationToken::new());
        let (has_reader, at_the_end) = (reading.clone(), closed.clone().drop_guard());
        let drive = async move {
            let _at_the_end = at_the_end;
            if let Some(ended) = has_reader.run_until_cancelled(&mut connection).await {
                return ended;
            } else if reading_window > receive_window {
                connection.set_initial_window_size(reading_window)?;
            }
            connection.await
        };
        let (is_local, driver) =
            (there.is_loopback() || here == there, AbortOnDropHandle::new(tokio::spawn(drive)));
        Ok(Self { address, is_local, is_gateway: AtomicBool::new(false), calls, reading, closed, driver })
    }

    /// Whether the server is the agent of `sliceprof run`. That is known after the first call.
    pub fn is_gateway(&self) -> bool {
        self.is_gateway.load(Ordering::Relaxed)
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// Fails every call that is under way.
    pub fn hang_up(&self) {
        self.driver.abort();
    }

    /// Lets the reply come at full speed. Until then the server sends only what `receive_window` allows.
    pub fn begin_reading(&self) {
        self.reading.cancel();
    }

    /// Whether the server's process is alive. No server has this method, so the profiler is not touched; and
    /// unlike a ping, a call goes through a proxy.
    pub async fn is_alive(&self, limit: Duration) -> bool {
        let answers = async |client: &Self| {
            !client.start("Ping", &[]).await.is_err_and(|status| status.code() == Code::Unavailable)
        };
        // After an outage, TCP may leave this connection quiet for long.
        let answers_afresh = async {
            let Ok(client) = Self::connect(&self.address, MIN_READING_WINDOW).await else { return false };
            answers(&client).await
        };
        timeout(limit, answers(self)).await == Ok(true)
            || timeout(limit, answers_afresh.boxed()).await == Ok(true)
    }

    /// Sends a request and waits for its reply to begin.
    pub async fn start(&self, method: &str, encoded: &[u8]) -> Result<Body, Status> {
        let head =
            http::Request::post(format!("http://{}/tensorflow.ProfilerService/{method}", self.address))
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .body(())
                .map_err(broken)?;
        let message = [&[0][..], &(encoded.len() as u32).to_be_bytes(), encoded].concat();
        let exchange = async {
            let (response, mut outbound) = self.calls.clone().ready().await?.send_request(head, false)?;
            outbound.send_data(message.into(), true)?;
            response.await
        };
        let (head, stream) = exchange.await.map_err(broken)?.into_parts();
        if !head.status.is_success() {
            return Err(broken(format!("HTTP status {}", head.status)));
        }
        self.is_gateway.store(head.headers.contains_key(GATEWAY_HEADER), Ordering::Relaxed);
        check_status(&head.headers)?;
        let cut_by = head.headers.get(CUT_BY_HEADER).and_then(|cause| cause.to_str().ok()).map(String::from);
        let mut body = Body { cut_by, stream, first: None };
        body.first = body.next().await?;
        Ok(body)
    }

    /// A call whose reply is small. It comes with its gRPC prefix.
    pub async fn call(&self, method: &str, encoded: &[u8], limit: Duration) -> Result<Vec<u8>, RpcError> {
        let call = async { Ok(self.start(method, encoded).await?.whole().await?) };
        timeout(limit, call).await.unwrap_or(Err(RpcError::TimedOut))
    }
}

pub struct Body {
    pub cut_by: Option<String>,
    stream: RecvStream,
    first: Option<Bytes>,
}

impl Body {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        let Some(chunk) = self.stream.data().await.transpose().map_err(broken)? else {
            let trailers = self.stream.trailers().await.map_err(broken)?;
            return trailers.as_ref().map_or(Ok(()), check_status).map(|()| None);
        };
        self.stream.flow_control().release_capacity(chunk.len()).map_err(broken)?;
        Ok(Some(chunk))
    }

    /// All of a small reply.
    pub async fn whole(mut self) -> Result<Vec<u8>, Status> {
        let mut whole = Vec::new();
        while let Some(chunk) = self.next().await? {
            whole.extend_from_slice(&chunk);
            if whole.len() > MAX_SMALL_REPLY {
                return Err(broken("the reply is far too large"));
            }
        }
        Ok(whole)
    }

    /// The length that the message announces. The rest of it is not read.
    pub async fn length(mut self) -> Result<u64, Status> {
        let mut head = Vec::new();
        while head.len() < GRPC_PREFIX {
            head.extend(self.next().await?.ok_or_else(|| broken("the reply is empty"))?);
        }
        Ok(u32::from_be_bytes([head[1], head[2], head[3], head[4]]).into())
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}
