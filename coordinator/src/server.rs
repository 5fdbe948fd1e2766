//! Puts the parts together and serves them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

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
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use crate::access::{Access, RulesFile};
use crate::cluster::{Cluster, Leader};
use crate::engine::Engine;
use crate::listen::{self, Peer, Socket};
use crate::metrics::Metrics;
use crate::reloading::Reloading;
use crate::schedules::Schedules;
use crate::service::Service;
use crate::store::{Embedded, Guarded, Store};
use crate::{Config, Policy, State, injob, misconfigured, pathways_door, term};

/// Captures get this long to end after a signal. Any that do not are resumed by the next coordinator.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// For those who watch a capture to hear of its end.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(200);
const PING_EVERY: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
const RECEIVE_WINDOW: u32 = 2 << 20;
const MAX_FRAME: u32 = 256 << 10;

/// What outlasts any one term as leader.
pub(crate) struct Server {
    config: Config,
    socket: std::net::TcpListener,
    tls: Option<Arc<Reloading<ServerConfig>>>,
    access: Access,
    cluster: Option<Cluster>,
    pub metrics: Arc<Metrics>,
    pub shutdown: CancellationToken,
}

/// Serves until `shutdown`. An error means that the set-up is wrong; whatever is merely down is waited for.
///
/// `cluster` is awaited once the health probes answer.
pub async fn serve(
    config: Config,
    cluster: Option<impl Future<Output = Result<Cluster, ApiError>>>,
    shutdown: CancellationToken,
) -> Result<(), ApiError> {
    let metrics = Metrics::new();
    let _metrics_server = match config.metrics_listen {
        Some(address) => {
            let serving = axum::serve(
                listen::for_probes(asynchronous(listen::bind(address)?)?),
                metrics.clone().routes(),
            );
            Some(AbortOnDropHandle::new(tokio::spawn(serving.into_future())))
        }
        None => None,
    };
    let cluster = match cluster {
        Some(connecting) => match shutdown.run_until_cancelled(connecting).await {
            Some(cluster) => Some(cluster?),
            None => return Ok(()),
        },
        None => None,
    };
    let access = access(&config, cluster.as_ref())?;
    let tls = config.tls.clone().map(|files| files.watch().map(Arc::new)).transpose()?;
    let socket = listen::bind(config.listen)?;
    tracing::info!(address = %socket.local_addr().unwrap_or(config.listen), tls = tls.is_some(), "listening");

    let server = Arc::new(Server { config, socket, tls, access, cluster, metrics, shutdown });
    match &server.config.state {
        State::Dir(dir) => term::lead_alone(server.clone(), dir).await,
        #[cfg(feature = "etcd")]
        State::Etcd(settings) => crate::replica::run(server.clone(), settings).await,
        #[cfg(not(feature = "etcd"))]
        State::Etcd(_) => Err(misconfigured(
            "this sliceprof was built without etcd; use a release, or build with protoc and `--features etcd`",
        )),
    }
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
    let store = Guarded::new(store);
    let serve = async {
        let engine =
            Engine::open(store.clone(), policy, None, Metrics::new(), CancellationToken::new()).await?;
        let service = Service::new(engine.clone(), Schedules::open(engine.clone()).await?, Access::default());
        let sockets = ReceiverStream::new(connections).map(|pipe| Socket::new(pipe, Peer::default()));
        tokio::select! {
            served = serve_routes(service.routes_in_process(), sockets.boxed(), false) => served,
            () = engine.tidy_forever() => Ok(()),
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

fn access(config: &Config, cluster: Option<&Cluster>) -> Result<Access, ApiError> {
    let mut access = Access::default();
    if let Some(file) = &config.access_file {
        access.0.push(Arc::new(RulesFile::open(file.clone())?));
    }
    let is_exposed = !config.listen.ip().is_loopback();
    let needs_credentials = !access.0.is_empty() || (is_exposed && !config.insecure);
    access.0.extend(cluster.filter(|_| needs_credentials).map(|cluster| cluster.authority.clone()));
    let listen = config.listen;
    if needs_credentials && access.0.is_empty() {
        return Err(ApiError::invalid(format!(
            "anyone who reaches {listen} could profile jobs and read traces; give --access-file, or accept that with --insecure"
        )));
    } else if is_exposed && config.tls.is_none() {
        tracing::warn!("tokens and traces cross the network in plain text; give --tls-cert and --tls-key");
    }
    Ok(access)
}

impl Server {
    /// The listening socket, for the runtime that calls this.
    pub fn listener(&self) -> Result<TcpListener, ApiError> {
        asynchronous(
            self.socket.try_clone().map_err(|cause| misconfigured(format!("cannot listen: {cause}")))?,
        )
    }

    /// Serves as the one coordinator that may write to `store`.
    pub async fn lead(&self, store: Arc<dyn Store>) -> Result<(), ApiError> {
        let store = Guarded::new(store);
        let ended = until_a_save_fails(&store, self.serve_term(store.clone())).await;
        self.metrics.cannot_save.fetch_or(store.has_failed(), Ordering::Relaxed);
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
        if let Some(settings) = &self.config.pathways_door {
            routes = pathways_door::add_routes(routes, service.clone(), settings.clone());
        }
        let sockets = listen::incoming(self.listener()?, self.tls.clone()).boxed();
        let control = async {
            match &self.cluster {
                Some(cluster) => {
                    cluster
                        .controllers
                        .clone()
                        .run(Leader { engine: engine.clone(), schedules: service.schedules.clone() })
                        .await
                }
                None => std::future::pending().await,
            }
        };
        let drain = async {
            self.shutdown.cancelled().await;
            self.metrics.ready.store(false, Ordering::Relaxed);
            health.set_not_serving::<CoordinatorServer<Service>>().await;
            health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
            tracing::info!(in_flight = self.metrics.in_flight.get(), "shutting down");
            let _ = timeout(DRAIN_TIMEOUT, engine.drained()).await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };

        self.metrics.leader.set(1);
        self.metrics.cannot_save.store(false, Ordering::Relaxed);
        self.metrics.ready.store(true, Ordering::Relaxed);
        tracing::info!("ready");
        tokio::select! {
            served = serve_routes(routes, sockets, self.config.pathways_door.is_some()) => served,
            () = control => Ok(()),
            () = service.schedules.run_forever() => Ok(()),
            () = engine.tidy_forever() => Ok(()),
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
    let failed = |cause| misconfigured(format!("cannot describe the API: {cause}"));
    Ok(routes
        .add_service(described().build_v1().map_err(failed)?)
        .add_service(described().build_v1alpha().map_err(failed)?))
}

async fn serve_routes(
    routes: Routes,
    sockets: impl Stream<Item = Socket>,
    accept_http1: bool,
) -> Result<(), ApiError> {
    tonic::transport::Server::builder()
        .accept_http1(accept_http1)
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .initial_stream_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW)
        .max_frame_size(MAX_FRAME)
        .serve_with_incoming(routes.prepare(), sockets.map(Ok::<_, Infallible>))
        .await
        .map_err(|cause| misconfigured(format!("the server failed: {cause}")))
}

fn asynchronous(listener: std::net::TcpListener) -> Result<TcpListener, ApiError> {
    TcpListener::from_std(listener).map_err(|cause| misconfigured(format!("cannot listen: {cause}")))
}
