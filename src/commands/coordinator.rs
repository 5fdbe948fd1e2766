//! `sliceprof coordinator`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use sliceprof_coordinator::{Config, Etcd, OnCall, Policy, PublicUrl, Roots, State, TlsFiles, Webhook};
use sliceprof_core::capture::Timing;
use sliceprof_core::spec::{JobRef, Limits};
use sliceprof_core::time::parse_duration;
use sliceprof_core::{Address, ApiError};
use sliceprof_net::is_plain_text_to_another_host;
use tokio_util::sync::CancellationToken;

use super::service_error;
use crate::exit::Exit;
use crate::flags::kubernetes::KubernetesFlags;
use crate::interrupts::Interrupts;

const AFTER_HELP: &str = "\
Example:
  sliceprof coordinator --listen 127.0.0.1:7450 --logdir gs://bucket/profiles --state-dir /var/lib/sliceprof

On any address but loopback it needs --tls-cert, and --access-file or --kubernetes; or else --insecure.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP, group(clap::ArgGroup::new("state").required(true).args(["state_dir", "etcd"])))]
pub struct Args {
    /// The address for clients and agents
    #[arg(long, value_parser = parse_listen, default_value = "127.0.0.1:7450", value_name = "ADDR")]
    listen: SocketAddr,
    /// Also serve this port of 127.0.0.1, without TLS, for the tunnel of `kubectl port-forward`
    #[arg(
        long,
        value_name = "PORT",
        conflicts_with = "etcd",
        help_heading = "Kubernetes",
        requires = "kubernetes"
    )]
    loopback_port: Option<u16>,
    /// Where sessions go unless a request says otherwise: a folder, gs://… or s3://…; may contain {namespace}
    #[arg(long, value_name = "DIR|URL")]
    logdir: String,
    /// Where the state is kept, for a single coordinator
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, value_parser = parse_listen, value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
    /// Post each incident's beginning and end here, as Slack takes them; the variable keeps it out of `ps`
    #[arg(
        long,
        env = "SLICEPROF_WEBHOOK",
        hide_env_values = true,
        value_name = "URL",
        help_heading = "On call"
    )]
    webhook: Option<String>,
    /// Where browsers reach the dashboard, for links [default: --listen, with the host's name for 0.0.0.0]
    #[arg(long, value_name = "URL", help_heading = "On call")]
    public_url: Option<PublicUrl>,
    #[command(flatten)]
    security: SecurityFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    replicas: EtcdFlags,
    #[command(flatten)]
    kubernetes: KubernetesFlags,
    /// Also serve POST /profiling, so that pathwaysutils' collect_profile captures all of this job
    #[arg(long, value_name = "JOB", help_heading = "Pathways")]
    pathways_endpoint_job: Option<JobRef>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Security")]
struct SecurityFlags {
    /// The access rules for clients and agents; reloaded when it changes
    #[arg(long, value_name = "FILE")]
    access_file: Option<PathBuf>,
    /// Accept tokens without TLS beyond loopback; where no credentials are checked, serve anyone, other local users too
    #[arg(long)]
    insecure: bool,
    /// Also allow logdirs under this root; NAMESPACE=ROOT allows it for one namespace
    #[arg(long, value_name = "DIR|URL")]
    logdir_root: Vec<String>,
    /// The server's certificate chain; reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The CA of the client certificates that the access file names
    #[arg(long, value_name = "FILE", requires_all = ["tls_cert", "access_file"])]
    tls_client_ca: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// The longest window
    #[arg(long, value_parser = parse_span, default_value = "1h", value_name = "TIME")]
    max_window: Duration,
    /// The most targets in one capture
    #[arg(long, default_value_t = Limits::default().max_targets, value_name = "N")]
    max_targets: usize,
    /// The most captures running at once, for each namespace or caller
    #[arg(long, default_value_t = Limits::default().max_in_flight, value_name = "N")]
    max_in_flight: usize,
    /// The minimum time between two requests for one job
    #[arg(long, value_parser = parse_span, default_value = "0s", value_name = "TIME")]
    min_gap: Duration,
    /// Mark a disconnected agent's targets `lost` this long after the window
    #[arg(long, value_parser = parse_span, default_value = "30s", value_name = "TIME")]
    agent_grace: Duration,
    /// Mark a trace `undelivered` if its upload has not succeeded within this
    #[arg(long, value_parser = parse_span, default_value = "1h", value_name = "TIME")]
    delivery_timeout: Duration,
    /// How long ended captures stay in `list`; their traces are never deleted
    #[arg(long, value_parser = parse_duration, default_value = "7d", value_name = "TIME")]
    retention: Duration,
    /// How many ended captures stay in `list`
    #[arg(long, default_value_t = 1000, value_name = "N")]
    history: usize,
    /// Take a job's stacks after this long without a step, or three step times if that is longer; 0 turns it off
    #[arg(long, value_parser = parse_duration, default_value = "30s", value_name = "TIME")]
    stall_after: Duration,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Replicas")]
struct EtcdFlags {
    /// Keep the state in etcd, and elect a leader among the coordinators that share it
    #[arg(long, value_delimiter = ',', value_name = "URL")]
    etcd: Vec<String>,
    /// Where the other replicas reach this one [default: --listen, with the host's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT", requires = "etcd")]
    advertise: Option<Address>,
    /// The prefix of sliceprof's keys in etcd
    #[arg(long, default_value = "/sliceprof", value_name = "KEY")]
    etcd_prefix: String,
    /// How long the leader's etcd lease lasts without renewal
    #[arg(long, value_parser = parse_span, default_value = "5s", value_name = "TIME")]
    etcd_lease: Duration,
    /// The CA that signed etcd's certificate
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user name for etcd
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text
        .strip_prefix(':')
        .filter(|port| !port.contains(':'))
        .map_or(text.into(), |port| format!("0.0.0.0:{port}"));
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("give HOST:PORT, as in 127.0.0.1:7450")
}

/// Where other hosts reach `listen`.
fn own_address(listen: SocketAddr) -> String {
    match listen.ip().is_unspecified() {
        true => format!("{}:{}", sliceprof_net::host_name(), listen.port()),
        false => listen.to_string(),
    }
}

/// Bounded, so that no sum of deadlines overflows.
fn parse_span(text: &str) -> Result<Duration, ApiError> {
    Some(parse_duration(text)?)
        .filter(|span| span.as_secs() <= 30 * 86_400)
        .ok_or_else(|| ApiError::invalid("the most is 30d"))
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let (interrupts, shutdown) = (Interrupts::catch()?, CancellationToken::new());
    let cluster = args.kubernetes.settings()?.map(sliceprof_kubernetes::connect);
    let serving = sliceprof_coordinator::serve(args.config()?, cluster, shutdown.clone());
    let signalled = async {
        interrupts.reached(1).await;
        shutdown.cancel();
        interrupts.reached(2).await;
    };
    tokio::select! {
        served = serving => served.map_err(service_error)?,
        () = signalled => {}
    }
    Ok(Exit::Success)
}

impl Args {
    fn config(self) -> Result<Config, ApiError> {
        let LimitFlags {
            max_window,
            max_targets,
            max_in_flight,
            min_gap,
            agent_grace,
            delivery_timeout,
            retention,
            history,
            stall_after,
        } = self.limits;
        let SecurityFlags { access_file, insecure, logdir_root, tls_cert, tls_key, tls_client_ca: client_ca } =
            self.security;
        self.replicas.check_password(insecure)?;
        let scheme = if tls_cert.is_some() { "https" } else { "http" };
        let on_call = OnCall {
            webhook: self.webhook.as_deref().map(Webhook::new).transpose()?,
            dashboard: self
                .public_url
                .or_else(|| format!("{scheme}://{}", own_address(self.listen)).parse().ok()),
            opened_by: None,
        };
        Ok(Config {
            listen: self.listen,
            loopback_port: self.loopback_port,
            metrics_listen: self.metrics_listen,
            state: self
                .state_dir
                .map_or_else(|| State::Etcd(self.replicas.settings(self.listen)), State::Dir),
            policy: Policy {
                roots: Roots::new(&self.logdir, &logdir_root)?,
                limits: Limits { max_window, max_targets, max_in_flight, min_gap },
                timing: Timing { agent_grace, delivery_timeout, max_window },
                retention,
                history,
                stall_after,
                on_call,
            },
            tls: tls_cert.zip(tls_key).map(|(certificate, key)| TlsFiles { certificate, key, client_ca }),
            access_file,
            insecure,
            pathways_endpoint_job: self.pathways_endpoint_job,
        })
    }
}

impl EtcdFlags {
    fn check_password(&self, insecure: bool) -> Result<(), ApiError> {
        // With a CA, an address that has no scheme uses TLS.
        let is_exposed = |url: &&String| {
            (self.etcd_ca.is_none() || url.contains("://")) && is_plain_text_to_another_host(url.trim())
        };
        match self.etcd.iter().filter(|url| !url.trim().is_empty()).find(is_exposed) {
            Some(url) if self.etcd_user.is_some() && !insecure => Err(ApiError::invalid(format!(
                "etcd's password would cross the network in plain text to {url}; use https://, or accept that with --insecure"
            ))),
            _ => Ok(()),
        }
    }

    fn settings(self, listen: SocketAddr) -> Etcd {
        Etcd {
            endpoints: self
                .etcd
                .iter()
                .map(|url| url.trim().to_owned())
                .filter(|url| !url.is_empty())
                .collect(),
            prefix: self.etcd_prefix.trim_end_matches('/').into(),
            advertise: self.advertise.map_or_else(|| own_address(listen), String::from),
            lease: self.etcd_lease,
            ca_file: self.etcd_ca,
            identity_files: self.etcd_cert.zip(self.etcd_key),
            user: self.etcd_user.zip(self.etcd_password_file),
        }
    }
}
