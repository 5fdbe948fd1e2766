//! Serves one term: the API, the agents' links and the background work.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::select_all;
use futures::{FutureExt, Stream, StreamExt};
use rustls::ServerConfig;
use sliceprof_core::ApiError;
use sliceprof_proto::v1::coordinator_server::CoordinatorServer;
use tokio::io::DuplexStream;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::access::Access;
use crate::cluster::{Cluster, Leader};
use crate::dashboard::{self, Gate, Sessions};
use crate::engine::Engine;
use crate::health::Health;
use crate::listen::{self, Peer, Socket};
use crate::metrics::Metrics;
use crate::reloading::Reloading;
use crate::schedules::Schedules;
use crate::service::Service;
use crate::store::{Embedded, Guarded, Store};
use crate::{Config, Policy, injob, pathways};

/// Captures get this long to end after a signal. Any that do not are resumed by the next coordinator.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// For those who watch a capture to hear of its end.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(200);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
const RECEIVE_WINDOW: u32 = 2 << 20;
const MAX_FRAME: u32 = 256 << 10;

/// What outlasts any one term as leader.
pub(crate) struct Server {
    pub config: Config,
    pub socket: std::net::TcpListener,
    /// For [`Config::loopback_port`].
    pub loopback: Option<std::net::TcpListener>,
    pub tls: Option<Arc<Reloading<ServerConfig>>>,
    pub access: Access,
    pub sessions: Sessions,
    pub cluster: Option<Cluster>,
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub shutdown: CancellationToken,
}

/// The coordinator of direct mode: it serves connections from within this process, and keeps nothing.
pub async fn serve_built_in(
    policy: Policy,
    connections: mpsc::Receiver<DuplexStream>,
) -> Result<(), ApiError> {
    serve_in_process(policy, Arc::new(Embedded::in_memory()?), connections).await
}

pub(crate) async fn serve_in_process(
    policy: Policy,
    store: Arc<dyn Store>,
    connections: mpsc::Receiver<DuplexStream>,
) -> Result<(), ApiError> {
    let store = Guarded::new(store, Default::default());
    let serve = async {
        let engine =
            Engine::open(store.clone(), policy, None, Metrics::new(), CancellationToken::new()).await?;
        let service = Service::new(engine.clone(), Schedules::open(engine.clone()).await?, Access::default());
        let sockets = ReceiverStream::new(connections).map(|pipe| Socket::new(pipe, Peer::default()));
        tokio::select! {
            served = serve_routes(service.routes_in_process(), sockets.boxed(), false) => served,
            () = engine.run_forever() => Ok(()),
        }
    };
    until_a_save_fails(&store, serve).await
}

async fn until_a_save_fails(
    store: &Guarded,
    serve: impl Future<Output = Result<(), ApiError>>,
) -> Result<(), ApiError> {
    // The caller whose request failed gets to hear why.
    let failed = store.failed().then(|cause| tokio::time::sleep(SHUTDOWN_GRACE).map(|()| Err(cause)));
    tokio::select! {
        served = serve => served,
        failed = failed => failed,
    }
}

impl Server {
    /// The listening socket, for the runtime that calls this.
    pub fn listener(&self) -> Result<TcpListener, ApiError> {
        share(&self.socket)
    }

    /// Serves as the one coordinator that may write to `store`.
    pub async fn lead(&self, store: Arc<dyn Store>) -> Result<(), ApiError> {
        let store = Guarded::new(store, self.metrics.state_bytes.clone());
        let ended = until_a_save_fails(&store, self.serve_term(store.clone())).await;
        if store.has_failed() {
            self.health.set_cannot_save();
        }
        ended
    }

    async fn serve_term(&self, store: Arc<dyn Store>) -> Result<(), ApiError> {
        let workloads = self.cluster.as_ref().map(|cluster| cluster.workloads.clone());
        let engine = Engine::open(
            store,
            self.config.policy.clone(),
            workloads.clone(),
            self.metrics.clone(),
            self.shutdown.clone(),
        )
        .await?;
        let service =
            Service::new(engine.clone(), Schedules::open(engine.clone()).await?, self.access.clone());

        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<CoordinatorServer<Service>>().await;
        let mut routes = with_reflection(service.routes().add_service(health_service))?;
        routes = injob::add_routes(routes, service.clone());
        if let Some(job) = &self.config.pathways_endpoint_job {
            routes = pathways::add_routes(routes, service.clone(), job.clone());
        }
        let gate = Gate {
            public_url: self.config.policy.on_call.dashboard.clone(),
            needs_credentials: !self.config.is_private() && !self.access.0.is_empty(),
        };
        routes = dashboard::add_routes(routes, service.clone(), self.sessions.clone(), gate);
        let loopback = self.loopback.as_ref().map(share).transpose()?.map(|plain| (plain, None));
        let listeners = [(self.listener()?, self.tls.clone())].into_iter().chain(loopback);
        let sockets = select_all(listeners.map(|(listener, tls)| listen::incoming(listener, tls).boxed()));
        let leader = Leader { engine: engine.clone(), schedules: service.schedules.clone() };
        let control = async {
            match &self.cluster {
                Some(cluster) => cluster.controllers.run(leader).await,
                None => std::future::pending().await,
            }
        };
        let drain = async {
            self.shutdown.cancelled().await;
            self.health.set_ready(false);
            health.set_not_serving::<CoordinatorServer<Service>>().await;
            health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
            tracing::info!(in_flight = self.metrics.in_flight.get(), "shutting down");
            let _ = timeout(DRAIN_TIMEOUT, engine.drained()).await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };

        self.metrics.leader.set(1);
        self.health.set_ready(true);
        tracing::info!("ready");
        tokio::select! {
            served = serve_routes(routes, sockets, true) => served,
            () = control => Ok(()),
            () = service.schedules.run_forever() => Ok(()),
            () = engine.run_forever() => Ok(()),
            () = drain => Ok(()),
        }
    }
}

/// Both versions of the protocol: clients differ in which they speak.
fn with_reflection(routes: Routes) -> Result<Routes, ApiError> {
    let described = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sliceprof_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |cause| ApiError::precondition(format!("cannot describe the API: {cause}"));
    Ok(routes
        .add_service(described().build_v1().map_err(failed)?)
        .add_service(described().build_v1alpha().map_err(failed)?))
}

pub(crate) async fn serve_routes(
    routes: Routes,
    sockets: impl Stream<Item = Socket>,
    accept_http1: bool,
) -> Result<(), ApiError> {
    tonic::transport::Server::builder()
        .accept_http1(accept_http1)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .initial_stream_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW)
        .max_frame_size(MAX_FRAME)
        .serve_with_incoming(routes.prepare(), sockets.map(Ok::<_, Infallible>))
        .await
        .map_err(|cause| ApiError::precondition(format!("the server failed: {cause}")))
}

fn share(socket: &std::net::TcpListener) -> Result<TcpListener, ApiError> {
    asynchronous(
        socket.try_clone().map_err(|cause| ApiError::precondition(format!("cannot listen: {cause}")))?,
    )
}

pub fn asynchronous(listener: std::net::TcpListener) -> Result<TcpListener, ApiError> {
    TcpListener::from_std(listener).map_err(|cause| ApiError::precondition(format!("cannot listen: {cause}")))
}
