//! Who is calling. A process is known by the address it calls from and the profiler port it says it listens on,
//! or under `run` by its process id. On this host the kernel also tells its user.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::request::Parts;
use axum::serve::IncomingStream;
use sliceprof_core::{Address, ApiError};
use sliceprof_net::{BoundedListener, Standing, User};
use sliceprof_proto::link::Process;
use tokio::net::lookup_host;
use tokio::time::timeout;

use super::api::{HttpError, JobApi, answer};
use crate::backend::Locality;

/// Being a header of our own, it also keeps web pages from making a browser call us.
const PORTS_HEADER: &str = "sliceprof-ports";
const PID_HEADER: &str = "sliceprof-pid";
const MAX_PORTS: usize = 1024;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Peer {
    ip: IpAddr,
    is_from_this_host: bool,
    user: Option<User>,
    /// Steps come many times a second over one connection, and a target's name may cost a DNS query.
    proven: Arc<OnceLock<Address>>,
    standing: Standing,
}

impl Connected<IncomingStream<'_, BoundedListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, BoundedListener>) -> Self {
        let peer = stream.remote_addr().ip().to_canonical();
        let is_own = stream.io().socket().local_addr().is_ok_and(|own| own.ip().to_canonical() == peer);
        Self {
            ip: peer,
            is_from_this_host: peer.is_loopback() || is_own,
            user: User::calling(stream.io().socket()),
            proven: Arc::default(),
            standing: stream.io().standing(),
        }
    }
}

impl Peer {
    async fn is_at(&self, target: &Address) -> bool {
        if self.proven.get() == Some(target) {
            return true;
        }
        let found = timeout(LOOKUP_TIMEOUT, lookup_host((target.host.as_str(), target.port))).await;
        // A socket can be bound only to an address of this host. It sends nothing.
        let is_this_host = |ip| UdpSocket::bind(SocketAddr::new(ip, 0)).is_ok();
        let mut addresses = found.ok().and_then(Result::ok).into_iter().flatten();
        let is_proven = addresses.any(|address| match self.is_from_this_host {
            true => is_this_host(address.ip()) && self.may_speak_for(address),
            false => address.ip().to_canonical() == self.ip,
        });
        if is_proven {
            self.proven.get_or_init(|| target.clone());
        }
        is_proven
    }

    /// An agent may serve the job of another user. Where no server listens, anyone could start one and be the job.
    fn may_speak_for(&self, server: SocketAddr) -> bool {
        self.user.is_some_and(|user| {
            user.is_trusted() || User::listening_at(server).is_none_or(|owner| owner == user)
        })
    }
}

/// A declared target, or on Kubernetes a process that the coordinator has still to find among this agent's pods.
pub struct Caller {
    pub process: Process,
    /// The address and rank of a declared target.
    declared: Option<(Address, u32)>,
}

impl FromRequestParts<Arc<JobApi>> for Caller {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<JobApi>) -> Result<Self, HttpError> {
        let config = &api.agent.config;
        let peer = parts.extensions.get::<ConnectInfo<Peer>>();
        let header = parts.headers.get(PORTS_HEADER).and_then(|value| value.to_str().ok());
        let Some((ConnectInfo(peer), header)) = peer.zip(header) else {
            return Err(ApiError::invalid("this port serves only sliceprof's Python package").into());
        };
        let mut ports: Vec<u32> =
            header.split(',').filter_map(|port| port.trim().parse().ok()).take(MAX_PORTS).collect();
        if api.agent.hooks.settings().is_some() {
            if !peer.user.is_some_and(User::is_trusted) {
                return Err(ApiError::forbidden("this agent serves only its job's user and root").into());
            }
            let pid = parts.headers.get(PID_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
            ports.extend(pid.and_then(|pid| api.agent.hooks.port_of(pid)).map(u32::from));
        }

        let process = Process { agent: config.name.clone(), ..Process::default() };
        api.agent.hooks.wait_until_announced(&ports).await;
        let targets = api.agent.targets.borrow().clone();
        for target in targets.iter().filter(|target| ports.contains(&target.address.port.into())) {
            if peer.is_at(&target.address).await {
                peer.standing.prove(&target.address.to_string());
                let process = Process { declared: target.address.to_string(), ..process };
                return Ok(Self { process, declared: Some((target.address.clone(), target.rank)) });
            }
        }
        if api.agent.behavior.locality == Locality::NodePods {
            peer.standing.prove(&peer.ip.to_string());
            return Ok(Self {
                process: Process { ip: peer.ip.to_string(), ports, ..process },
                declared: None,
            });
        }
        if api.agent.hooks.settings().is_some() {
            let message = "this process is no target of `sliceprof run` yet; call once its JAX backend is up";
            return Err(ApiError::forbidden(message).into());
        }
        let message = format!(
            "agent {} has no target at {} on the ports that this process listens on, {ports:?}; call as the \
             job's user, start the profiler server first, or set SLICEPROF_PORT to the port in the agent's --target",
            config.name, peer.ip
        );
        Err(ApiError::forbidden(message).into())
    }
}

impl Caller {
    /// The address of its profiler, and its rank. Only a pod needs the coordinator for that.
    pub async fn identify(&self, api: &JobApi) -> Result<(Address, u32), ApiError> {
        if let Some(declared) = self.declared.clone() {
            return Ok(declared);
        }
        let identity = answer(api.connect().await?.identify(self.process.clone())).await?;
        Ok((identity.address.parse()?, identity.rank))
    }
}
