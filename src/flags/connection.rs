//! How to reach a coordinator, and how to prove who we are.

use std::path::PathBuf;

use sliceprof_client::Client;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use sliceprof_kubernetes::in_pod;
use sliceprof_net::{Credentials, Dialer};

use crate::local;
use crate::terminal::quoted;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Coordinator")]
pub struct ConnectionFlags {
    /// The coordinator, or a comma list of its replicas [default: that of your job on this host]
    #[arg(long, env = "SLICEPROF_COORDINATOR", value_name = "URL")]
    pub coordinator: Option<String>,
    /// A file that holds a bearer token
    #[arg(long, env = "SLICEPROF_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The CA that signed the coordinator's certificate [default: the system's]
    #[arg(long, env = "SLICEPROF_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A client certificate, for mutual TLS
    #[arg(long, env = "SLICEPROF_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, env = "SLICEPROF_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Send a token to another host without TLS
    #[arg(long, env = "SLICEPROF_INSECURE", value_parser = clap::builder::FalseyValueParser::new())]
    pub insecure: bool,
}

impl ConnectionFlags {
    pub fn dialer(&self) -> Result<Dialer, ApiError> {
        let missing = || {
            ApiError::invalid("no coordinator is given; add --coordinator URL, or set SLICEPROF_COORDINATOR")
        };
        let (url, credentials) = (self.coordinator.as_ref().ok_or_else(missing)?, self.credentials());
        in_pod::with_cluster_ca(url, &credentials).map_or_else(|| Dialer::new(url, credentials), Ok)
    }

    pub fn credentials(&self) -> Credentials {
        Credentials {
            token_file: self.token_file.clone(),
            ca_file: self.tls_ca.clone(),
            identity_files: self.tls_cert.clone().zip(self.tls_key.clone()),
            insecure: self.insecure,
            ..Credentials::default()
        }
    }

    /// The coordinator that is named, or else that of this user's job.
    pub async fn job(&self, job: Option<JobRef>) -> Result<(Client, JobRef), ApiError> {
        match (&self.coordinator, job) {
            (None, job) => local::job(job).await,
            (Some(_), Some(job)) => Ok((self.client()?, job)),
            (Some(_), None) => {
                Err(ApiError::invalid("no job is named; add --job NAME, as `sliceprof jobs` lists them"))
            }
        }
    }

    /// The coordinator that is named, or else the one that has capture `id`.
    pub async fn capture(&self, id: &str) -> Result<Client, ApiError> {
        if self.coordinator.is_some() { self.client() } else { local::capture(id).await }
    }

    /// The coordinator that is named, or else that of each of this user's jobs, with the job's name.
    pub async fn all(&self) -> Result<Vec<(Client, Option<String>)>, ApiError> {
        match self.coordinator {
            Some(_) => Ok(vec![(self.client()?, None)]),
            None => Ok(local::all().await?.into_iter().map(|(client, name)| (client, Some(name))).collect()),
        }
    }

    pub fn client(&self) -> Result<Client, ApiError> {
        let files = [
            ("token-file", &self.token_file),
            ("tls-ca", &self.tls_ca),
            ("tls-cert", &self.tls_cert),
            ("tls-key", &self.tls_key),
        ];
        let files = files.into_iter().filter_map(|(flag, file)| {
            Some(format!("--{flag} {}", quoted(&file.as_ref()?.to_string_lossy())))
        });
        let flags: Vec<_> = self
            .coordinator
            .iter()
            .map(|url| format!("--coordinator {}", quoted(url)))
            .chain(files)
            .chain(self.insecure.then(|| "--insecure".into()))
            .collect();
        Ok(Client::new(self.dialer()?, Some(flags.join(" "))))
    }
}
