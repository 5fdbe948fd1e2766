//! Which job to profile and where its traces go: directly by its addresses, or by name through a coordinator.

use sliceprof_core::spec::{JobRef, Limits};
use sliceprof_core::{Address, Refusal, Spec};
use sliceprof_logdir::{Location, Logdir};

use super::backends::BackendFlags;
use super::connection::ConnectionFlags;
use super::spec::SpecFlags;
use crate::client::Client;
use crate::direct::{self, BuiltIn};
use crate::fetching::writable_logdir;

#[derive(Clone, Debug, clap::Args)]
pub struct TargetFlags {
    /// Profiler servers to capture directly, with nothing installed on their hosts
    #[arg(long, value_name = "HOST:PORT,…", conflicts_with = "job")]
    service_addr: Option<String>,
    /// A job to capture through --coordinator: NAME, or NAMESPACE/KIND/NAME on Kubernetes
    #[arg(long, value_name = "NAME")]
    job: Option<JobRef>,
    /// A folder on this machine, gs://… or s3://… [default with --job: the coordinator's own]
    #[arg(long, value_name = "DIR|URL")]
    pub logdir: Option<String>,
    #[command(flatten)]
    pub spec: SpecFlags,
    #[command(flatten)]
    backends: BackendFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// A checked request, and the way to a coordinator that will take it.
pub struct Route {
    pub client: Client,
    pub spec: Spec,
    /// The folder on this machine to fetch each capture to.
    pub fetch_to: Option<Logdir>,
    pub built_in: Option<BuiltIn>,
}

impl TargetFlags {
    pub fn is_direct(&self) -> bool {
        self.job.is_none()
    }

    pub async fn route(&self) -> anyhow::Result<Route> {
        match (&self.job, &self.service_addr) {
            (Some(job), _) => self.through_coordinator(job.clone()).await,
            (None, Some(list)) => self.direct(&Address::parse_list(list)?).await,
            (None, None) => Err(Refusal::invalid(
                "nothing to capture; give --service_addr HOST:PORT, or --coordinator and --job",
            )
            .into()),
        }
    }

    async fn direct(&self, addresses: &[Address]) -> anyhow::Result<Route> {
        let spec = self.spec.spec(JobRef::Named(direct::JOB.into()))?;
        spec.validate(&Limits::default())?;
        let logdir =
            self.logdir.as_ref().ok_or_else(|| Refusal::invalid("no logdir is given; add --logdir DIR"))?;
        spec.backend.check_logdir(logdir)?;
        let logdir = writable_logdir(logdir).await?;
        let (built_in, client) =
            BuiltIn::start(addresses, logdir.location(), self.backends.settings()?).await?;
        Ok(Route { client, spec, fetch_to: None, built_in: Some(built_in) })
    }

    async fn through_coordinator(&self, job: JobRef) -> anyhow::Result<Route> {
        let (mut spec, client) = (self.spec.spec(job)?, self.connection.client()?);
        let fetch_to = match &self.logdir {
            Some(folder) if !Location::is_url(folder) => {
                spec.backend.check_logdir(folder)?;
                Some(writable_logdir(folder).await?)
            }
            url => {
                spec.logdir =
                    url.as_deref().map(Location::parse).transpose()?.map(|location| location.to_string());
                None
            }
        };
        Ok(Route { client, spec, fetch_to, built_in: None })
    }
}

impl Route {
    pub async fn close(self) {
        if let Some(built_in) = self.built_in {
            built_in.stop().await;
        }
    }
}
