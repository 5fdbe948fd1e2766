//! Who holds a token, by TokenReview, and what they may profile, by SubjectAccessReview.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::json;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, ErrorCode};

use super::Settings;
use super::api::{Api, collection};
use super::crd::GROUP;
use super::discovery::sidecar_name;
use super::memo::Memo;
use sliceprof_coordinator::access::{Authority, Presented, Principal, Rights};

/// The two differ, so that an agent's token is worth nothing as a caller's, nor either at the API server.
const AGENT_AUDIENCE: &str = "sliceprof-agent";
const CALLER_AUDIENCE: &str = "sliceprof";
/// How long a revoked token, and a revoked right, may still work.
const IDENTITY_LIFE: Duration = Duration::from_secs(60);
const RIGHT_LIFE: Duration = Duration::from_secs(5);
const MAX_TOKEN: usize = 16 << 10;
const SERVICE_ACCOUNT: &str = "system:serviceaccount:";

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl User {
    /// What the API server vouches for about a token that is bound to a pod.
    fn bound(&self, what: &str) -> Option<&str> {
        self.extra.get(&format!("authentication.kubernetes.io/{what}"))?.first().map(String::as_str)
    }

    /// The namespace and name of a service account.
    fn account(&self) -> Option<(&str, &str)> {
        self.username.strip_prefix(SERVICE_ACCOUNT)?.split_once(':')
    }

    /// The one agent that this user may be: its node's if the operator chose its account, or else its own pod's.
    fn agent_name(&self, settings: &Settings) -> Result<String, &'static str> {
        let (Some((namespace, account)), Some(pod)) = (self.account(), self.bound("pod-name")) else {
            return Err("the token is not bound to a pod; mount it from a projected volume");
        };
        if settings.agent_account.as_ref().is_some_and(|chosen| chosen.0 == namespace && chosen.1 == account)
        {
            let node = self.bound("node-name");
            return node
                .map(String::from)
                .ok_or("the token names no node; that takes Kubernetes 1.30 or later");
        } else if !settings.serves(namespace) {
            return Err("the coordinator does not serve its namespace; add it with --kubernetes-namespace");
        }
        Ok(sidecar_name(namespace, pod))
    }
}

#[derive(Deserialize)]
struct Review {
    #[serde(default)]
    status: Ruling,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ruling {
    authenticated: bool,
    audiences: Vec<String>,
    user: User,
    allowed: bool,
}

/// A token's digest, and the audience that it was reviewed for.
type Reviewed = (Vec<u8>, Option<&'static str>);

pub struct Reviews {
    api: Api,
    settings: Settings,
    users: Memo<Reviewed, Option<Arc<User>>>,
    rights: Arc<Memo<(Arc<User>, String), bool>>,
}

impl Reviews {
    pub fn new(api: Api, settings: Settings) -> Self {
        Self { api, settings, users: Memo::new(IDENTITY_LIFE), rights: Arc::new(Memo::new(RIGHT_LIFE)) }
    }

    /// With no `audience`, the token must be one for the API server itself.
    async fn user(
        &self,
        presented: &Presented,
        audience: Option<&'static str>,
    ) -> Result<Option<Arc<User>>, ApiError> {
        let Some(token) = presented.token.as_ref().filter(|token| (1..=MAX_TOKEN).contains(&token.len()))
        else {
            return Ok(None);
        };
        let review = async {
            let reviews = collection("authentication.k8s.io/v1", "tokenreviews", None);
            let question = json!({"spec": {"token": token, "audiences": audience.as_slice()}});
            let Review { status } = self.api.create(&reviews, question).await?;
            // An authenticator that knows nothing of audiences accepts a token for any, and names none.
            let is_for_us =
                audience.is_none_or(|wanted| status.audiences.iter().any(|given| given == wanted));
            Ok((status.authenticated && is_for_us).then(|| Arc::new(status.user)))
        };
        let key = (digest(&SHA256, token.as_bytes()).as_ref().to_vec(), audience);
        self.users.doubt(&key, RIGHT_LIFE, Option::is_none);
        self.users.get(key, review).await
    }
}

#[async_trait::async_trait]
impl Authority for Reviews {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, ApiError> {
        for audience in [Some(CALLER_AUDIENCE), None] {
            if let Some(user) = self.user(presented, audience).await? {
                let name = user.username.clone();
                let rights = Rbac { api: self.api.clone(), known: self.rights.clone(), user };
                return Ok(Some(Principal { name, rights: Some(Arc::new(rights)) }));
            }
        }
        Ok(None)
    }

    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, ApiError> {
        let Some(user) = self.user(presented, Some(AGENT_AUDIENCE)).await? else { return Ok(None) };
        let cause = match user.agent_name(&self.settings) {
            Ok(own) if own == name => {
                return Ok(Some(Principal { name: own, rights: Some(Arc::new(PodsOnly)) }));
            }
            Ok(own) => {
                format!("its token is that of agent {own}; check --name and --kubernetes-agent-account")
            }
            Err(cause) => cause.into(),
        };
        Err(ApiError::new(
            ErrorCode::Forbidden,
            format!("{} may not be agent {name}: {cause}", user.username),
        ))
    }
}

/// A caller may do over gRPC what they could do with a ProfileCapture.
struct Rbac {
    api: Api,
    known: Arc<Memo<(Arc<User>, String), bool>>,
    user: Arc<User>,
}

#[async_trait::async_trait]
impl Rights for Rbac {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError> {
        let JobRef::Workload(workload) = job else { return Ok(false) };
        let review = async {
            let User { username, uid, groups, extra } = &*self.user;
            let action = json!({
                "verb": "create", "group": GROUP, "resource": "profilecaptures", "namespace": workload.namespace,
            });
            let question = json!({
                "spec": {"user": username, "uid": uid, "groups": groups, "extra": extra, "resourceAttributes": action},
            });
            let reviews = collection("authorization.k8s.io/v1", "subjectaccessreviews", None);
            Ok(self.api.create::<Review>(&reviews, question).await?.status.allowed)
        };
        self.known.get((self.user.clone(), workload.namespace.clone()), review).await
    }

    fn remedy(&self, job: &JobRef) -> String {
        match job {
            JobRef::Workload(workload) => {
                format!(
                    "that takes the right to create profilecaptures.{GROUP} in namespace {}",
                    workload.namespace
                )
            }
            JobRef::Named(_) => "a Kubernetes token is for workloads, written NAMESPACE/KIND/NAME".into(),
        }
    }
}

/// An agent in the cluster is told its targets, and declares none.
struct PodsOnly;

#[async_trait::async_trait]
impl Rights for PodsOnly {
    async fn cover(&self, _: &JobRef) -> Result<bool, ApiError> {
        Ok(false)
    }

    fn remedy(&self, _: &JobRef) -> String {
        "an agent with a Kubernetes token serves pods only; leave out --target".into()
    }
}
