//! A profiler's public port. It is only borrowed: the job may want it, as python/sliceprof/hook/ports.py says.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use sliceprof_net::{Accepted, BoundedListener, User};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

const PORTS_TRIED: usize = 1000;
const MAX_CONNECTIONS: usize = 128;
/// Half of what the job waits for its port.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Port {
    pub number: u16,
    /// As streams, so that waiting for one kind of visit loses none of the other.
    visits: BoxStream<'static, Visit>,
    hang_up: CancellationToken,
    connections: TaskTracker,
}

pub enum Visit {
    Caller(Accepted, Tenancy),
    Eviction(Eviction),
}

/// Held for as long as a connection uses the port.
pub struct Tenancy {
    /// Cancelled when the job needs the port with no connection on it.
    pub hang_up: CancellationToken,
    _counted: TaskTrackerToken,
}

/// The job is waiting to bind the port, until this is dropped.
pub struct Eviction {
    _job: UnixStream,
    /// The job can bind while connections remain, as it can only with SO_REUSEADDR.
    bears_connections: bool,
}

impl Port {
    /// The first that is free from `first` on.
    pub fn open(first: u16, is_exposed: bool) -> Result<Self, String> {
        let mut tried = (first..=u16::MAX).take(PORTS_TRIED).map(|number| Self::bind(number, is_exposed));
        tried
            .find_map(Result::ok)
            .ok_or_else(|| format!("no port is free from {first} on; choose another --port"))
    }

    fn bind(number: u16, is_exposed: bool) -> io::Result<Self> {
        let bind = |ip: IpAddr| std::net::TcpListener::bind((ip, number));
        let listener = match is_exposed {
            true => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
            false => bind(Ipv4Addr::LOCALHOST.into()),
        }?;
        let number = listener.local_addr()?.port();
        let claim = claim(&number.to_string())?;
        listener.set_nonblocking(true)?;

        let (hang_up, connections) = (CancellationToken::new(), TaskTracker::new());
        let listener = BoundedListener::new(TcpListener::from_std(listener)?, MAX_CONNECTIONS);
        let callers =
            stream::unfold(listener, async |mut listener| Some((listener.next().await.0, listener))).map({
                let (hang_up, connections) = (hang_up.clone(), connections.clone());
                move |socket| {
                    Visit::Caller(socket, Tenancy { hang_up: hang_up.clone(), _counted: connections.token() })
                }
            });
        let evictions = stream::unfold(UnixListener::from_std(claim)?, async |claim| {
            Some((Visit::Eviction(next_eviction(&claim).await), claim))
        });
        Ok(Self { number, visits: stream::select(callers, evictions).boxed(), hang_up, connections })
    }

    pub async fn next(&mut self) -> Visit {
        match self.visits.next().await {
            Some(visit) => visit,
            None => std::future::pending().await,
        }
    }

    pub async fn leave(self, eviction: Eviction) {
        let (hang_up, connections) = (self.hang_up.clone(), self.connections.clone());
        drop(self);
        eviction.answer(&hang_up, &connections).await;
    }
}

/// Connections outlast their listener, and would keep the job's next process from the port.
impl Drop for Port {
    fn drop(&mut self) {
        let (hang_up, connections) = (self.hang_up.clone(), self.connections.clone());
        connections.close();
        if !connections.is_empty()
            && let (Ok(claim), Ok(runtime)) =
                (claim(&format!("{}-closing", self.number)), Handle::try_current())
        {
            runtime.spawn(async move {
                let Ok(claim) = UnixListener::from_std(claim) else { return };
                loop {
                    tokio::select! {
                        eviction = next_eviction(&claim) => eviction.answer(&hang_up, &connections).await,
                        () = connections.wait() => return,
                    }
                }
            });
        }
    }
}

impl Eviction {
    async fn answer(self, hang_up: &CancellationToken, connections: &TaskTracker) {
        if !self.bears_connections {
            hang_up.cancel();
            let _ = timeout(EVICTION_TIMEOUT, connections.wait()).await;
        }
    }
}

fn claim(name: &str) -> io::Result<unix::UnixListener> {
    let address = unix::SocketAddr::from_abstract_name(format!("sliceprof-port-{name}"))?;
    let claim = unix::UnixListener::bind_addr(&address)?;
    claim.set_nonblocking(true).map(|()| claim)
}

/// An abstract socket has no permissions, so anyone may call. Only our own user is heard.
async fn next_eviction(claim: &UnixListener) -> Eviction {
    loop {
        let Ok((mut job, _)) = claim.accept().await else {
            sleep(EVICTION_TIMEOUT).await;
            continue;
        };
        let mut word = [0; 16];
        if job.peer_cred().is_ok_and(|peer| User(peer.uid()).is_trusted())
            && let Ok(Ok(length @ 1..)) = timeout(EVICTION_TIMEOUT, job.read(&mut word)).await
        {
            return Eviction { _job: job, bears_connections: word[..length] == *b"move" };
        }
    }
}
