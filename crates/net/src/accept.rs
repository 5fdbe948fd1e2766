//! A listener whose connections are bounded in number, memory and time, even before they say who they are.
//!
//! A connection is unproven until a request on it has been authenticated. When there is no room, the oldest unproven
//! connection is closed, or else the oldest of the client that has the most. So no client can lock out another.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

const MAX_UNPROVEN: usize = 4096;
/// What unproven connections may have sent between them, and so may have made us buffer.
const MAX_UNPROVEN_BYTES: usize = 32 << 20;
/// An HTTP/2 client that is alive answers our pings sooner.
const UNPROVEN_SILENCE: Duration = Duration::from_secs(30);
/// A newcomer has this long to prove itself before it can be closed for another.
const GRACE: Duration = Duration::from_millis(500);
/// A client with no more connections than this keeps them all.
const FAIR_SHARE: usize = 16;
const ACCEPT_RETRY: Duration = Duration::from_millis(200);
const ROOM_POLL: Duration = Duration::from_millis(2);

/// How many connections fit under the limit on open files, with some left for traces and stores.
pub fn connections_that_fit() -> usize {
    let files =
        getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok()).unwrap_or(usize::MAX);
    files - (files / 4).min(512)
}

pub struct BoundedListener {
    listener: TcpListener,
    capacity: usize,
    pool: Arc<Mutex<Pool>>,
    accepted: u64,
}

/// By serial number, so oldest first.
#[derive(Debug, Default)]
struct Pool {
    unproven: BTreeMap<u64, Unproven>,
    unproven_bytes: usize,
    proven: BTreeMap<u64, Arc<Shared>>,
}

#[derive(Debug)]
struct Unproven {
    shared: Arc<Shared>,
    since: Instant,
    bytes: usize,
}

#[derive(Debug, Default)]
struct Shared {
    client: OnceLock<String>,
    close: CancellationToken,
}

impl BoundedListener {
    pub fn new(listener: TcpListener, capacity: usize) -> Self {
        Self { listener, capacity, pool: Arc::default(), accepted: 0 }
    }

    pub async fn next(&mut self) -> (Accepted, SocketAddr) {
        let (socket, address) = loop {
            match self.listener.accept().await {
                Ok(accepted) => break accepted,
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}; raise the limit (ulimit -n)")
                }
            }
            sleep(ACCEPT_RETRY).await;
        };
        let _ = socket.set_nodelay(true);
        while !self.pool.lock().make_room(self.capacity) {
            sleep(ROOM_POLL).await;
        }
        // Lets a connection that was just closed give up its file.
        tokio::task::yield_now().await;

        self.accepted += 1;
        let shared = Arc::<Shared>::default();
        let closed = Box::pin(shared.close.clone().cancelled_owned());
        let unproven = Unproven { shared: shared.clone(), since: Instant::now(), bytes: 0 };
        self.pool.lock().unproven.insert(self.accepted, unproven);
        let standing = Standing { pool: self.pool.clone(), serial: self.accepted, shared };
        let silence = Box::pin(sleep(UNPROVEN_SILENCE));
        (Accepted { socket, standing, closed, silence, may_shut_down: true }, address)
    }
}

impl axum::serve::Listener for BoundedListener {
    type Io = Accepted;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Accepted, SocketAddr) {
        self.next().await
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl Pool {
    /// False while only newcomers stand in the way. With nothing fair to close, the system's limit decides.
    fn make_room(&mut self, capacity: usize) -> bool {
        let is_full = self.unproven.len() + self.proven.len() >= capacity;
        if !is_full && self.unproven.len() < MAX_UNPROVEN {
            return true;
        }
        let overdue = self.unproven.first_key_value().filter(|(_, oldest)| oldest.since.elapsed() >= GRACE);
        let victim =
            overdue.map(|(serial, _)| *serial).or_else(|| self.oldest_of_greediest().filter(|_| is_full));
        victim.inspect(|serial| self.close(*serial)).is_some() || self.unproven.is_empty()
    }

    fn oldest_of_greediest(&self) -> Option<u64> {
        let mut clients = HashMap::new();
        for (serial, shared) in &self.proven {
            clients.entry(shared.client.get()).or_insert((0, *serial)).0 += 1;
        }
        clients.into_values().max().filter(|(count, _)| *count > FAIR_SHARE).map(|(_, oldest)| oldest)
    }

    fn count_bytes(&mut self, serial: u64, bytes: usize) {
        let Some(unproven) = self.unproven.get_mut(&serial) else { return };
        unproven.bytes += bytes;
        self.unproven_bytes += bytes;
        if self.unproven_bytes > MAX_UNPROVEN_BYTES
            && let Some((&largest, _)) = self.unproven.iter().max_by_key(|(_, unproven)| unproven.bytes)
        {
            self.close(largest);
        }
    }

    fn take_unproven(&mut self, serial: u64) -> Option<Arc<Shared>> {
        let unproven = self.unproven.remove(&serial)?;
        self.unproven_bytes -= unproven.bytes;
        Some(unproven.shared)
    }

    fn close(&mut self, serial: u64) {
        if let Some(shared) = self.take_unproven(serial).or_else(|| self.proven.remove(&serial)) {
            shared.close.cancel();
        }
    }
}

/// A connection's place among the others.
#[derive(Clone, Debug)]
pub struct Standing {
    pool: Arc<Mutex<Pool>>,
    serial: u64,
    shared: Arc<Shared>,
}

impl Standing {
    /// The connection has shown that it is `client`'s.
    pub fn prove(&self, client: &str) {
        if self.shared.client.set(client.into()).is_ok() {
            let mut pool = self.pool.lock();
            let shared = pool.take_unproven(self.serial);
            pool.proven.extend(shared.map(|shared| (self.serial, shared)));
        }
    }
}

/// A connection whose reads and writes fail once it has to make room.
pub struct Accepted {
    socket: TcpStream,
    standing: Standing,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
    silence: Pin<Box<Sleep>>,
    may_shut_down: bool,
}

impl Accepted {
    pub fn standing(&self) -> Standing {
        self.standing.clone()
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// From now on a shutdown sends no FIN, so that the peer is the first to close.
    pub fn never_shut_down(&mut self) {
        self.may_shut_down = false;
    }

    /// Waits for the peer's first bytes. False if it has hung up by then, or has to make room.
    pub async fn peer_is_waiting(&self) -> bool {
        let ready = self.standing.shared.close.run_until_cancelled(self.socket.ready(Interest::READABLE));
        matches!(ready.await, Some(Ok(ready)) if !ready.is_read_closed())
    }

    fn is_proven(&self) -> bool {
        self.standing.shared.client.get().is_some()
    }

    fn check_open(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let is_silent = !self.is_proven() && self.silence.as_mut().poll(cx).is_ready();
        if is_silent || self.closed.as_mut().poll(cx).is_ready() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(())
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        self.standing.pool.lock().close(self.standing.serial);
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check_open(cx)?;
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(cx, buffer);
        if buffer.filled().len() > before && !self.is_proven() {
            self.silence.as_mut().reset(Instant::now() + UNPROVEN_SILENCE);
            self.standing.pool.lock().count_bytes(self.standing.serial, buffer.filled().len() - before);
        }
        read
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.check_open(cx)?;
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.may_shut_down { Pin::new(&mut self.socket).poll_shutdown(cx) } else { Poll::Ready(Ok(())) }
    }
}

#[cfg(test)]
mod tests;
