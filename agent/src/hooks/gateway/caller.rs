//! One connection to a profiler's public port: who it is, and gRPC's framing.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request, Response};
use sliceprof_net::{Accepted, User};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::call::{Gateway, Reply};
use super::port::Tenancy;
use crate::backend::xla::{CUT_BY_HEADER, GATEWAY_HEADER, GRPC_PREFIX};

const MAX_CALLS: u32 = 8;
const MAX_REQUEST: usize = 1 << 20;
/// For a caller to read the rest, and close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const REFUSAL: &str = "this profiler serves only its job's user and root; capture as that user, or start the job \
                       with `sliceprof run --expose-profiler`";

/// Once the process has `ended`, the replies under way are still sent whole.
pub async fn serve(
    gateway: Arc<Gateway>,
    mut socket: Accepted,
    is_exposed: bool,
    ended: CancellationToken,
    tenancy: Tenancy,
) {
    let is_admitted = is_exposed || User::calling(socket.socket()).is_some_and(User::is_trusted);
    let gateway = is_admitted.then_some(gateway);
    // The side that closes first keeps its port in TIME_WAIT, where the job cannot bind it. A reset leaves nothing.
    socket.never_shut_down();
    let served = async {
        converse(gateway, &mut socket, &ended).await?;
        timeout(CLOSE_TIMEOUT, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok()
    };
    tenancy.hang_up.run_until_cancelled(served).await;
    let _ = rustix::net::sockopt::set_socket_linger(socket.socket(), Some(Duration::ZERO));
    drop(socket);
}

/// `Some` if the caller may still have replies to read.
async fn converse(
    gateway: Option<Arc<Gateway>>,
    socket: &mut Accepted,
    ended: &CancellationToken,
) -> Option<()> {
    let (standing, client) = (socket.standing(), socket.socket().peer_addr().ok()?.ip().to_string());
    let handshake = h2::server::Builder::new().max_concurrent_streams(MAX_CALLS).handshake(socket);
    let mut connection = ended.run_until_cancelled(handshake).await?.ok()?;
    while let Some(accepted) = ended.run_until_cancelled(connection.accept()).await {
        let Some(accepted) = accepted else { return Some(()) };
        let (request, respond) = accepted.ok()?;
        if gateway.is_some() {
            standing.prove(&client);
        }
        tokio::spawn(answer(gateway.clone(), request, respond));
    }
    connection.graceful_shutdown();
    poll_fn(|cx| connection.poll_closed(cx)).await.ok()
}

async fn answer(
    gateway: Option<Arc<Gateway>>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Option<()> {
    let called = async {
        let gateway = gateway.ok_or_else(|| Status::permission_denied(REFUSAL))?;
        let (head, body) = request.into_parts();
        let (method, message) = (head.uri.path().rsplit('/').next().unwrap_or_default(), read(body).await?);
        let left = async { drop(poll_fn(|cx| respond.poll_reset(cx)).await) };
        gateway.call(method, &message, left).await
    };
    let called = called.await;

    let mut head = Response::new(());
    head.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    head.headers_mut().insert(GATEWAY_HEADER, HeaderValue::from_static("1"));
    let Reply { cut_by, mut body } = match called {
        Ok(reply) => reply,
        Err(status) => {
            status.add_header(head.headers_mut()).ok()?;
            return respond.send_response(head, true).ok().map(drop);
        }
    };
    if let Some(cause) = cut_by {
        head.headers_mut().insert(CUT_BY_HEADER, HeaderValue::from_static(cause));
    }
    let mut stream = respond.send_response(head, false).ok()?;
    let status = loop {
        match body.next().await {
            Some(Ok(chunk)) => send(&mut stream, chunk).await?,
            Some(Err(status)) => break status,
            None => break Status::ok(""),
        }
    };
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).ok()?;
    stream.send_trailers(trailers).ok()
}

/// A request's one message, without its prefix.
async fn read(mut body: RecvStream) -> Result<Vec<u8>, Status> {
    let mut framed = Vec::new();
    while let Some(chunk) = body.data().await {
        let chunk = chunk.map_err(|cause| Status::cancelled(cause.to_string()))?;
        let _ = body.flow_control().release_capacity(chunk.len());
        framed.extend(chunk);
        if framed.len() > MAX_REQUEST {
            return Err(Status::invalid_argument("the request is over 1 MiB"));
        }
    }
    match framed.first() {
        Some(0) if framed.len() >= GRPC_PREFIX => Ok(framed.split_off(GRPC_PREFIX)),
        _ => Err(Status::invalid_argument("the request is empty or compressed")),
    }
}

/// At the caller's pace, so that a trace is never held in memory.
async fn send(stream: &mut SendStream<Bytes>, mut chunk: Bytes) -> Option<()> {
    while !chunk.is_empty() {
        stream.reserve_capacity(chunk.len());
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        stream.send_data(chunk.split_to(stream.capacity().min(chunk.len())), false).ok()?;
    }
    Some(())
}
