//! Which job to profile and where its traces go: directly by its addresses, or by name through a coordinator.

use std::convert::Infallible;

use sliceprof_agent::backend::Settings;
use sliceprof_client::{Client, writable_logdir};
use sliceprof_core::spec::{JobRef, Limits};
use sliceprof_core::{Address, ApiError, Spec};
use sliceprof_logdir::{Location, Logdir};

use super::addresses::AddressFlags;
use super::backends::BackendFlags;
use super::connection::ConnectionFlags;
use super::expand_home;
use super::spec::SpecFlags;
use crate::direct::{self, BuiltIn};
use crate::terminal::Progress;

#[derive(Clone, Debug, clap::Args)]
pub struct TargetFlags {
    /// The job to capture: NAME, or NAMESPACE/KIND/NAME on Kubernetes [default: yours on this host]
    #[arg(long, value_name = "NAME")]
    job: Option<JobRef>,
    /// A folder on this machine, gs://… or s3://… [default with no addresses: the coordinator's own]
    #[arg(long, value_parser = |text: &str| Ok::<_, Infallible>(expand_home(text)), value_name = "DIR|URL")]
    pub logdir: Option<String>,
    #[command(flatten)]
    pub spec: SpecFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    addresses: AddressFlags,
    #[command(flatten)]
    pub backends: BackendFlags,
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
        self.job.is_none() && (self.addresses.are_given() || self.connection.coordinator.is_some())
    }

    pub async fn route(&self) -> anyhow::Result<Route> {
        self.backends.check_used(self.is_direct().then_some(self.spec.backend))?;
        if self.is_direct() { self.direct().await } else { self.through_coordinator().await }
    }

    /// The servers of a direct capture.
    pub async fn addresses(&self) -> Result<Vec<Address>, ApiError> {
        self.addresses.resolve(&self.spec.ports, self.spec.backend).await
    }

    async fn direct(&self) -> anyhow::Result<Route> {
        // The ports go into the addresses.
        let spec = Spec { ports: Vec::new(), ..self.spec.spec(JobRef::Named(direct::JOB.into()))? };
        spec.validate(&Limits::default())?;
        let (addresses, backends) =
            (self.addresses().await?, self.backends.settings(self.connection.insecure)?);
        let logdir =
            self.logdir.as_ref().ok_or_else(|| ApiError::invalid("no logdir is given; add --logdir DIR"))?;
        spec.backend.check_logdir(logdir)?;
        let logdir = writable_logdir(logdir, &Progress::new()).await?;
        let backends = Settings { logdir: Some(logdir.location().clone()), ..backends };
        let (built_in, client) = BuiltIn::start(&addresses, logdir.location(), backends).await?;
        Ok(Route { client, spec, fetch_to: None, built_in: Some(built_in) })
    }

    async fn through_coordinator(&self) -> anyhow::Result<Route> {
        let mut spec = self.spec.spec(JobRef::Named(direct::JOB.into()))?;
        let client;
        (client, spec.job) = match self.connection.coordinator {
            Some(_) => self.connection.job(self.job.clone()).await?,
            None => crate::local::running(self.job.clone(), spec.wait_for_job).await?,
        };
        let fetch_to = match &self.logdir {
            Some(folder) if !Location::is_url(folder) => {
                spec.backend.check_logdir(folder)?;
                Some(writable_logdir(folder, &Progress::new()).await?)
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
