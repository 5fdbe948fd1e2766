//! The coordinator's Kubernetes flags.

use sliceprof_core::{ApiError, check_name};
use sliceprof_kubernetes::Settings;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesFlags {
    /// Watch the Kubernetes cluster of KUBECONFIG, or the one that this pod runs in
    #[arg(long)]
    kubernetes: bool,
    /// Serve only these namespaces [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAME", requires = "kubernetes")]
    kubernetes_namespace: Vec<String>,
    /// The service account of the agents' DaemonSet; without it, only sidecars are admitted
    #[arg(long, value_parser = parse_account, value_name = "NAMESPACE/NAME", requires = "kubernetes")]
    kubernetes_agent_account: Option<(String, String)>,
    /// Allow this port on hostNetwork pods that do not declare it; unsafe if tenants share nodes
    #[arg(
        long,
        value_delimiter = ',',
        value_parser = clap::value_parser!(u16).range(1..),
        value_name = "PORT",
        requires = "kubernetes"
    )]
    kubernetes_host_port: Vec<u16>,
    /// Let `sliceprof run` authenticate with its pod's own token
    #[arg(long, requires = "kubernetes")]
    kubernetes_pod_tokens: bool,
}

fn parse_account(text: &str) -> Result<(String, String), ApiError> {
    let (namespace, name) = text
        .split_once('/')
        .ok_or_else(|| ApiError::invalid("give NAMESPACE/NAME, as in sliceprof/sliceprof-agent"))?;
    check_name("namespace", namespace)?;
    check_name("service account", name)?;
    Ok((namespace.into(), name.into()))
}

impl KubernetesFlags {
    pub fn settings(&self) -> Result<Option<Settings>, ApiError> {
        let mut namespaces = self.kubernetes_namespace.clone();
        namespaces.iter().try_for_each(|namespace| check_name("namespace", namespace))?;
        namespaces.sort();
        namespaces.dedup();
        Ok(self.kubernetes.then(|| Settings {
            namespaces,
            agent_account: self.kubernetes_agent_account.clone(),
            host_ports: self.kubernetes_host_port.clone(),
            pod_tokens: self.kubernetes_pod_tokens,
        }))
    }
}
