//! Connects to a coordinator: one of several addresses, over TLS or not, or one inside this process.

use std::error::Error;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_proto::{status_from, transport_failure};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Uri};
use tonic::{Request, Status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A handshake gets twice as long after each round of attempts that timed out, so many times.
const MAX_DOUBLINGS: usize = 3;
/// The least finds a frozen coordinator soon enough for a failover within 15 s. The most is under the coordinator's own.
const PING_INTERVALS: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(9));
const PING_INTERVAL_PER_AGENT: Duration = Duration::from_millis(1);
const PIPE_BYTES: usize = 256 << 10;

/// Files are read again for every connection, and the token for every call, so that they can be rotated.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub token_file: Option<PathBuf>,
    /// Whom to trust in place of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// The same as PEM text, if there is no file.
    pub ca: Option<String>,
    /// The name in the certificate, where the address is not it.
    pub server_name: Option<String>,
    /// Our certificate and its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    /// The token may cross a network in plain text.
    pub insecure: bool,
}

pub type Connection = InterceptedService<Channel, Bearer>;

#[derive(Clone, Debug)]
pub struct Dialer {
    route: Route,
    credentials: Credentials,
    ping_interval: Duration,
}

#[derive(Clone, Debug)]
enum Route {
    Network { endpoints: Arc<[Endpoint]>, attempts: Arc<Attempts> },
    InProcess(mpsc::Sender<DuplexStream>),
    Located(Arc<dyn Locator>),
    Tunnel(Arc<dyn Tunnel>),
}

#[derive(Debug, Default)]
struct Attempts {
    /// The endpoint to try first.
    next: AtomicUsize,
    /// Since the last connection. Either side may only be slow, and would never make a fixed limit.
    timed_out: AtomicUsize,
}

/// Finds a coordinator whose address is not known beforehand. It is asked for every connection.
#[tonic::async_trait]
pub trait Locator: std::fmt::Debug + Send + Sync {
    async fn locate(&self) -> Result<Dialer, ApiError>;
}

pub trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}

/// Opens connections to a coordinator by means of its own, which also secure them.
#[tonic::async_trait]
pub trait Tunnel: std::fmt::Debug + Send + Sync {
    async fn open(&self) -> Result<Box<dyn Pipe>, ApiError>;
}

impl Dialer {
    /// `urls` is a comma list. An address with no scheme uses TLS if a CA or a certificate is given.
    pub fn new(urls: &str, credentials: Credentials) -> Result<Self, ApiError> {
        let wants_tls = credentials.ca_file.is_some() || credentials.identity_files.is_some();
        let items = urls.split(',').map(str::trim).filter(|url| !url.is_empty());
        let endpoints: Arc<[_]> = items.map(|url| endpoint(url, wants_tls)).collect::<Result<_, _>>()?;
        if endpoints.is_empty() {
            return Err(ApiError::invalid("no coordinator is given; write one as in http://127.0.0.1:7450"));
        }
        credentials.token_file.as_deref().map(bearer).transpose()?;
        let mut urls = endpoints.iter().map(|endpoint| endpoint.uri().to_string());
        if credentials.token_file.is_some()
            && !credentials.insecure
            && let Some(url) = urls.find(|url| is_plain_text_to_another_host(url))
        {
            return Err(ApiError::invalid(format!(
                "the token would cross the network in plain text to {}; use https://, or accept that with --insecure",
                url.trim_end_matches('/')
            )));
        }
        if wants_tls {
            credentials.tls()?;
        }
        Ok(Self { credentials, ..Self::by(Route::Network { endpoints, attempts: Arc::default() }) })
    }

    fn by(route: Route) -> Self {
        Self { route, credentials: Credentials::default(), ping_interval: PING_INTERVALS.0 }
    }

    /// A dialer for a coordinator in this process, which serves the connections that the receiver yields.
    pub fn in_process() -> (Self, mpsc::Receiver<DuplexStream>) {
        let (sender, receiver) = mpsc::channel(8);
        (Self::by(Route::InProcess(sender)), receiver)
    }

    pub fn located_by(locator: impl Locator + 'static) -> Self {
        Self::by(Route::Located(Arc::new(locator)))
    }

    pub fn through(tunnel: Arc<dyn Tunnel>) -> Self {
        Self::by(Route::Tunnel(tunnel))
    }

    /// For one of so many agents. The more there are, the less often each pings, and the longer it waits.
    pub fn among(&self, agents: u32) -> Self {
        let ping_interval = (PING_INTERVAL_PER_AGENT * agents).clamp(PING_INTERVALS.0, PING_INTERVALS.1);
        Self { ping_interval, ..self.clone() }
    }

    /// A connection is pinged only once it has been silent for so long.
    pub fn ping_interval(&self) -> Duration {
        self.ping_interval
    }

    fn with_pings(&self, endpoint: Endpoint) -> Endpoint {
        endpoint.http2_keep_alive_interval(self.ping_interval).keep_alive_timeout(self.ping_interval * 3 / 2)
    }

    /// Opens a new connection to the address that answered last, or else to the first that answers.
    pub async fn connect(&self) -> Result<Connection, ApiError> {
        let channel = match &self.route {
            Route::Network { endpoints, attempts } => self.connect_to_any(endpoints, attempts).await?,
            Route::InProcess(server) => connect_in_process(server.clone()).await?,
            Route::Tunnel(tunnel) => self.connect_over(tunnel.open().await?).await?,
            Route::Located(locator) => {
                let located = Self { ping_interval: self.ping_interval, ..locator.locate().await? };
                return Box::pin(located.connect()).await;
            }
        };
        Ok(InterceptedService::new(channel, Bearer(self.credentials.token_file.clone())))
    }

    /// Makes the next connection try another address first: this one answered, but did not serve.
    pub fn move_on(&self) {
        if let Route::Network { attempts, .. } = &self.route {
            attempts.next.fetch_add(1, Ordering::Relaxed);
        }
    }

    async fn connect_to_any(&self, endpoints: &[Endpoint], attempts: &Attempts) -> Result<Channel, ApiError> {
        let first = attempts.next.load(Ordering::Relaxed) % endpoints.len();
        let doublings = (attempts.timed_out.load(Ordering::Relaxed) / endpoints.len()).min(MAX_DOUBLINGS);
        let mut failures = Vec::new();
        for (place, endpoint) in endpoints.iter().enumerate().cycle().skip(first).take(endpoints.len()) {
            let url = endpoint.uri().to_string();
            let url = url.trim_end_matches('/');
            let connected =
                timeout(CONNECT_TIMEOUT * (1 << doublings), self.connect_to(endpoint.clone(), url)).await;
            match connected.unwrap_or_else(|elapsed| {
                attempts.timed_out.fetch_add(1, Ordering::Relaxed);
                Err(transport_failure(url, &elapsed))
            }) {
                Ok(channel) => {
                    attempts.next.store(place, Ordering::Relaxed);
                    attempts.timed_out.store(0, Ordering::Relaxed);
                    return Ok(channel);
                }
                Err(failure) if failure.kind == ErrorCode::Unavailable => failures.push(failure.message),
                Err(error) => return Err(error),
            }
        }
        Err(ApiError::unavailable(failures.join("; ")))
    }

    async fn connect_to(&self, mut endpoint: Endpoint, url: &str) -> Result<Channel, ApiError> {
        let failed = |cause: &(dyn Error + 'static)| transport_failure(url, cause);
        if endpoint.uri().scheme_str() == Some("https") {
            endpoint = endpoint.tls_config(self.credentials.tls()?).map_err(|cause| failed(&cause))?;
        }
        self.with_pings(endpoint).connect().await.map_err(|cause| failed(&cause))
    }

    /// The channel lasts as long as `pipe`. Its callers connect again, and so hear why a tunnel does not open.
    async fn connect_over(&self, pipe: Box<dyn Pipe>) -> Result<Channel, ApiError> {
        let mut pipe = Some(TokioIo::new(pipe));
        let connector = tower::service_fn(move |_| {
            std::future::ready(pipe.take().ok_or(std::io::Error::from(std::io::ErrorKind::ConnectionReset)))
        });
        let endpoint = self.with_pings(Endpoint::from_static("http://tunnel").buffer_size(32));
        let connected = endpoint.connect_with_connector(connector).await;
        connected.map_err(|cause| transport_failure("the job's coordinator", &cause))
    }
}

fn endpoint(url: &str, wants_tls: bool) -> Result<Endpoint, ApiError> {
    let scheme = if wants_tls { "https" } else { "http" };
    let full = match url.split_once("://") {
        _ if url.contains('@') => {
            return Err(ApiError::invalid("a coordinator's URL takes no credentials; use --token-file"));
        }
        None => format!("{scheme}://{url}"),
        Some(("grpc", rest)) => format!("{scheme}://{rest}"),
        Some(("http", _)) if wants_tls => {
            return Err(ApiError::invalid(format!(
                "{url} is plain text, but TLS files are given; use https://"
            )));
        }
        Some(_) => url.to_owned(),
    };
    let is_sound = |endpoint: &Endpoint| {
        let uri = endpoint.uri();
        let has_bad_port =
            uri.port().is_none() && uri.authority().is_some_and(|all| Some(all.as_str()) != uri.host());
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
            && !has_bad_port
    };
    let endpoint = Endpoint::from_shared(full).ok().filter(is_sound).ok_or_else(|| {
        ApiError::invalid(format!(
            "{url:?} is not a coordinator's address; write it as in http://127.0.0.1:7450"
        ))
    })?;
    Ok(endpoint.connect_timeout(CONNECT_TIMEOUT).buffer_size(32))
}

/// Goes by the URL alone: what another name resolves to can change between the check and the connection.
pub fn is_plain_text_to_another_host(url: &str) -> bool {
    let Ok(url) = url.parse::<Uri>() else { return true };
    let host = url.host().unwrap_or_default();
    let is_loopback = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        // To connect to 0.0.0.0 is to connect to this host.
        Ok(ip) => ip.to_canonical().is_loopback() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    };
    url.scheme_str() != Some("https") && !is_loopback
}

async fn connect_in_process(server: mpsc::Sender<DuplexStream>) -> Result<Channel, ApiError> {
    let connector = tower::service_fn(move |_| {
        let server = server.clone();
        async move {
            let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
            server.send(theirs).await.map(|()| TokioIo::new(ours))
        }
    });
    let connected = Endpoint::from_static("http://in-process").connect_with_connector(connector).await;
    connected.map_err(|cause| transport_failure("the built-in coordinator", &cause))
}

impl Credentials {
    fn tls(&self) -> Result<ClientTlsConfig, ApiError> {
        let ca = self.ca_file.as_ref().map(|file| read("CA", file)).transpose()?;
        let mut tls = match ca.as_ref().or(self.ca.as_ref()) {
            Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(name) = &self.server_name {
            tls = tls.domain_name(name);
        }
        if let Some((certificate, key)) = &self.identity_files {
            tls = tls.identity(Identity::from_pem(read("certificate", certificate)?, read("key", key)?));
        }
        Ok(tls)
    }
}

fn read(what: &str, file: &Path) -> Result<String, ApiError> {
    let text = std::fs::read_to_string(file).map_err(|cause| {
        ApiError::invalid(format!("cannot read the {what} file {}: {cause}", file.display()))
    })?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}

fn bearer(file: &Path) -> Result<AsciiMetadataValue, ApiError> {
    let token = Some(read("token", file)?).filter(|token| !token.is_empty());
    let mut header: AsciiMetadataValue =
        token.and_then(|token| format!("Bearer {token}").parse().ok()).ok_or_else(|| {
            ApiError::invalid(format!("{} is no token file; it must hold one line of ASCII", file.display()))
        })?;
    header.set_sensitive(true);
    Ok(header)
}

#[derive(Clone, Debug)]
pub struct Bearer(Option<PathBuf>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(file) = &self.0 {
            request.metadata_mut().insert("authorization", bearer(file).map_err(status_from)?);
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_this_host() {
        for url in
            ["http://127.8.0.1:1", "LOCALHOST:1", "http://[::1]:1/", "[::ffff:127.0.0.1]:1", "https://a:1"]
        {
            assert!(!is_plain_text_to_another_host(url), "{url}");
        }
        for url in
            ["http://10.0.0.1:1", "a:1", "http://localhost.example:1", "127.0.0.1.example:1", "[fd00::1]:1"]
        {
            assert!(is_plain_text_to_another_host(url), "{url}");
        }
    }
}
