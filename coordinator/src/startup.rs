//! Checks the configuration, binds the sockets, and starts the first term.

use std::net::Ipv4Addr;
use std::sync::Arc;

use sliceprof_core::ApiError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::access::Access;
use crate::access::file::AccessFile;
use crate::access::local::OwnUser;
use crate::cluster::Cluster;
use crate::health::Health;
use crate::metrics::Metrics;
use crate::server::{Server, asynchronous};
use crate::{Config, State, listen, term};

/// Serves until `shutdown`. An error means that the set-up is wrong; whatever is merely down is waited for.
///
/// `cluster` is awaited once the health probes answer.
pub async fn serve(
    config: Config,
    cluster: Option<impl Future<Output = Result<Cluster, ApiError>>>,
    shutdown: CancellationToken,
) -> Result<(), ApiError> {
    let (metrics, health) = (Metrics::new(), Arc::new(Health::default()));
    let _metrics_server = match config.metrics_listen {
        Some(address) => {
            let serving = axum::serve(
                listen::for_probes(asynchronous(listen::bind(address)?)?),
                metrics.clone().routes().merge(health.clone().routes()),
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
    let loopback =
        config.loopback_port.map(|port| listen::bind((Ipv4Addr::LOCALHOST, port).into())).transpose()?;
    tracing::info!(address = %socket.local_addr().unwrap_or(config.listen), tls = tls.is_some(), "listening");

    let sessions = Default::default();
    let server = Arc::new(Server {
        config,
        socket,
        loopback,
        tls,
        access,
        sessions,
        cluster,
        metrics,
        health,
        shutdown,
    });
    match &server.config.state {
        State::Dir(dir) => term::lead_alone(server.clone(), dir).await,
        #[cfg(feature = "etcd")]
        State::Etcd(settings) => crate::replica::run(server.clone(), settings).await,
        #[cfg(not(feature = "etcd"))]
        State::Etcd(_) => Err(ApiError::precondition(
            "this sliceprof was built without etcd; use a release, or build with protoc and `--features etcd`",
        )),
    }
}

fn access(config: &Config, cluster: Option<&Cluster>) -> Result<Access, ApiError> {
    if config.is_private() {
        return Ok(Access(vec![Arc::new(OwnUser)]));
    }
    let mut access = Access::default();
    if let Some(file) = &config.access_file {
        access.0.push(Arc::new(AccessFile::open(file.clone())?));
    }
    let is_exposed = !config.listen.ip().is_loopback();
    let needs_credentials = !access.0.is_empty() || is_exposed;
    access.0.extend(cluster.filter(|_| needs_credentials).map(|cluster| cluster.authority.clone()));
    let listen = config.listen;
    let risk = match (access.0.is_empty(), &config.tls) {
        _ if !is_exposed => return Ok(access),
        (true, _) => {
            format!("anyone who reaches {listen} could profile jobs and read traces; give --access-file")
        }
        (false, None) => {
            format!(
                "tokens and traces would cross the network in plain text to {listen}; give --tls-cert and --tls-key"
            )
        }
        (false, Some(_)) => return Ok(access),
    };
    if !config.insecure {
        return Err(ApiError::invalid(format!("{risk}, or accept that with --insecure")));
    }
    tracing::warn!("{risk}");
    Ok(access)
}
