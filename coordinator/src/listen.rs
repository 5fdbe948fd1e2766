//! Accepts connections, with TLS whose files are read again when they change.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, StreamExt};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use sliceprof_core::ApiError;
use sliceprof_net::{Accepted, BoundedListener, Standing, User, connections_that_fit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsAcceptor;

use crate::reloading::Reloading;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PROBE_CONNECTIONS: usize = 64;
/// A whole slice of agents may return in the same second.
const BACKLOG: u32 = 8192;

#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Signs the certificates that callers and agents may present.
    pub client_ca: Option<PathBuf>,
}

impl TlsFiles {
    pub(crate) fn watch(self) -> Result<Reloading<ServerConfig>, ApiError> {
        let files: Vec<_> =
            [&self.certificate, &self.key].into_iter().chain(&self.client_ca).cloned().collect();
        Reloading::new(files, move || self.load())
    }

    fn load(&self) -> Result<ServerConfig, ApiError> {
        let unusable = |file: &Path, cause: &dyn std::fmt::Display| {
            ApiError::precondition(format!("cannot use {} for TLS: {cause}", file.display()))
        };
        let certificates = |file: &Path| {
            CertificateDer::pem_file_iter(file)
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                .map_err(|cause| unusable(file, &cause))
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ca) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(ca)?);
                // The access rules decide who needs a certificate, and can say so in words; a handshake cannot.
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .allow_unauthenticated()
                    .build()
                    .map_err(|cause| unusable(ca, &cause))?
            }
        };
        // The parser's own error can quote a line of the key.
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(|_| unusable(&self.key, &"it is no readable PEM private key"))?;
        let chain = certificates(&self.certificate)?;
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let mut config = config.map_err(|cause| unusable(&self.certificate, &cause))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}

pub fn bind(address: SocketAddr) -> Result<std::net::TcpListener, ApiError> {
    let bound = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)?.into_std()
    };
    bound().map_err(|cause| {
        ApiError::precondition(format!("cannot listen on {address}: {cause}; choose another address"))
    })
}

/// For the metrics port, whose clients never say who they are.
pub fn for_probes(listener: TcpListener) -> BoundedListener {
    BoundedListener::new(listener, MAX_PROBE_CONNECTIONS)
}

pub fn incoming(
    listener: TcpListener,
    tls: Option<Arc<Reloading<ServerConfig>>>,
) -> impl Stream<Item = Socket> {
    let listener = BoundedListener::new(listener, connections_that_fit());
    let sockets =
        futures::stream::unfold(listener, async |mut listener| Some((listener.next().await.0, listener)));
    let secure = move |socket: Accepted| {
        let (standing, user) = (Some(socket.standing()), User::calling(socket.socket()));
        let config = tls.as_ref().map(|tls| tls.get());
        async move {
            let Some(config) = config else {
                return Some(Socket::new(socket, Peer { standing, user, ..Peer::default() }));
            };
            let handshake = async {
                // In a crowd, those who have given up waiting must not use up the time of those who have not.
                socket.peer_is_waiting().await.then_some(())?;
                let stream = TlsAcceptor::from(config).accept(socket).await;
                stream.inspect_err(|cause| tracing::info!("a TLS handshake failed: {cause}")).ok()
            };
            let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()??;
            let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let leaf = leaf.and_then(|leaf| webpki::EndEntityCert::try_from(leaf).ok());
            let certificate_names =
                leaf.iter().flat_map(|leaf| leaf.valid_dns_names()).map(String::from).collect();
            Some(Socket::new(stream, Peer { certificate_names, standing, user }))
        }
    };
    // The listener bounds the handshakes.
    sockets.map(secure).buffer_unordered(usize::MAX).filter_map(async |socket| socket)
}

/// What the connection itself proves. Every request carries it as an extension.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// The DNS names in a verified client certificate.
    pub certificate_names: Vec<String>,
    /// Unset within this process.
    pub standing: Option<Standing>,
    /// Set for a caller on this host.
    pub user: Option<User>,
}

trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// A connection of any kind: plain, TLS, or within this process.
pub struct Socket {
    io: Pin<Box<dyn Io>>,
    peer: Peer,
}

impl Socket {
    pub fn new(io: impl AsyncRead + AsyncWrite + Send + 'static, peer: Peer) -> Self {
        Self { io: Box::pin(io), peer }
    }
}

impl tonic::transport::server::Connected for Socket {
    type ConnectInfo = Peer;
    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(cx, bytes)
    }
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(cx)
    }
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(cx)
    }
}
