//! What the operator chooses.

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Empty means all.
    pub namespaces: Vec<String>,
    /// The namespace and name of the service account whose pods may be their nodes' agents.
    pub agent_account: Option<(String, String)>,
    /// Ports that may be dialled on a hostNetwork pod that does not declare them.
    pub host_ports: Vec<u16>,
    /// `sliceprof run` may prove itself with the token that every pod has, which is for the API server.
    pub pod_tokens: bool,
}

impl Settings {
    /// The namespaces to list and watch in. `None` stands for the whole cluster.
    pub(crate) fn scopes(&self) -> Vec<Option<&str>> {
        match &self.namespaces[..] {
            [] => vec![None],
            some => some.iter().map(|namespace| Some(namespace.as_str())).collect(),
        }
    }

    pub(crate) fn serves(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|served| served == namespace)
    }
}
