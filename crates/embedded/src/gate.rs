//! The port on which rank 0's agent serves the others. A caller without a trusted key gets no further than the handshake.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sliceprof_coordinator::JobCoordinator;
use sliceprof_net::{Accepted, BoundedListener, Pipe, connections_that_fit};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::wire::{BULLETINS_AND_COPIES, Bulletin, GRPC, HANDSHAKE_TIMEOUT, HEARTBEAT, send, send_line};

/// A whole slice of agents calls in the same second.
const BACKLOG: u32 = 8192;
/// Each holds a buffer while it is sent.
const COPIES_AT_ONCE: usize = 32;
const COPY_TIMEOUT: Duration = Duration::from_secs(20);

/// The record as the other agents should have it.
#[derive(Clone, Default)]
pub struct Edition {
    pub record: Bytes,
    pub is_over: bool,
}

/// What every other agent is sent.
pub struct Outbox {
    pub bulletins: broadcast::Sender<Bulletin>,
    pub edition: watch::Sender<Edition>,
    copies: Semaphore,
}

impl Default for Outbox {
    fn default() -> Self {
        let (bulletins, edition) = (broadcast::Sender::new(64), watch::Sender::default());
        Self { bulletins, edition, copies: Semaphore::new(COPIES_AT_ONCE) }
    }
}

/// The job listens on every address itself, unless its rendezvous is on loopback.
pub fn listen(loopback: Option<IpAddr>) -> io::Result<TcpListener> {
    let listen = |ip: IpAddr| {
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(SocketAddr::new(ip, 0))?;
        socket.listen(BACKLOG)
    };
    match loopback {
        Some(ip) => listen(ip),
        None => listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into())),
    }
}

pub async fn serve(
    listener: TcpListener,
    tls: TlsAcceptor,
    coordinator: Arc<JobCoordinator>,
    outbox: Arc<Outbox>,
) {
    let (mut listener, mut callers) =
        (BoundedListener::new(listener, connections_that_fit()), JoinSet::new());
    loop {
        let (socket, _) = listener.next().await;
        while callers.try_join_next().is_some() {}
        let (tls, coordinator, outbox) = (tls.clone(), coordinator.clone(), outbox.clone());
        callers.spawn(async move {
            // Boxed, so that a task that lives as long as the job does not keep a handshake's memory.
            match timeout(HANDSHAKE_TIMEOUT, Box::pin(admit(socket, tls))).await?? {
                (pipe, GRPC) => coordinator.serve(pipe),
                (pipe, purpose) => inform(pipe, &outbox, purpose == BULLETINS_AND_COPIES).await?,
            }
            io::Result::Ok(())
        });
    }
}

async fn admit(socket: Accepted, tls: TlsAcceptor) -> io::Result<(Box<dyn Pipe>, u8)> {
    let standing = socket.standing();
    let mut pipe = tls.accept(socket).await?;
    standing.prove(
        &pipe.get_ref().1.peer_certificates().into_iter().flatten().map(hex::encode).collect::<String>(),
    );
    let purpose = pipe.read_u8().await?;
    send(&mut pipe, &[purpose]).await?;
    Ok((Box::new(pipe), purpose))
}

async fn inform(mut pipe: Box<dyn Pipe>, outbox: &Outbox, wants_copies: bool) -> io::Result<()> {
    let (mut bulletins, mut editions) = (outbox.bulletins.subscribe(), outbox.edition.subscribe());
    editions.mark_changed();
    loop {
        tokio::select! {
            // What is to be said comes before the word that the job is over.
            biased;
            Ok(bulletin) = bulletins.recv() => send_line(&mut pipe, &bulletin).await?,
            Ok(()) = editions.changed() => {
                let _turn = outbox.copies.acquire().await;
                let Edition { record, is_over } = editions.borrow_and_update().clone();
                let record = if wants_copies { record } else { Bytes::new() };
                let sent = async {
                    send_line(&mut pipe, &Bulletin::Copy { bytes: record.len() as u64, is_over }).await?;
                    send(&mut pipe, &record).await
                };
                timeout(COPY_TIMEOUT, sent).await??;
            }
            () = sleep(HEARTBEAT) => send_line(&mut pipe, &Bulletin::Heartbeat).await?,
        }
    }
}
