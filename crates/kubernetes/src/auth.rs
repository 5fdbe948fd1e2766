//! Who holds a token, by TokenReview, and what they may profile, by SubjectAccessReview.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;
use moka::future::Cache;
use sliceprof_coordinator::access::{Authority, Presented, Principal, Rights};
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, process_name, safe_host_name};

use crate::cache;
use crate::client::{KubeClient, KubeError};
use crate::crd::GROUP;
use crate::discovery::{Discovery, Place, PodRef, sidecar_name};
use crate::settings::Settings;

/// The two differ, so that an agent's token is worth nothing as a caller's, nor either at the API server.
const AGENT_AUDIENCE: &str = "sliceprof-agent";
const CALLER_AUDIENCE: &str = "sliceprof";
/// How long a revoked token, and a revoked right, may still work.
const TOKEN_TTL: Duration = Duration::from_secs(60);
const RIGHT_TTL: Duration = Duration::from_secs(5);
const SERVICE_ACCOUNT: &str = "system:serviceaccount:";
const MAX_TOKEN_BYTES: usize = 16 << 10;

/// A token's digest, and the audience that it was reviewed for.
type TokenKey = (Vec<u8>, Option<&'static str>);

struct User {
    token: TokenKey,
    name: String,
    info: UserInfo,
}

#[derive(Debug, thiserror::Error)]
enum NotThatAgent {
    #[error("the token is not bound to a pod; mount it from a projected volume")]
    Unbound,
    #[error("the token names no node; that takes Kubernetes 1.30 or later")]
    NoNode,
    #[error("the coordinator does not serve its namespace; add it with --kubernetes-namespace")]
    NamespaceNotServed,
    #[error("its token is that of agent {0}; check --name and --kubernetes-agent-account")]
    Another(String),
    #[error(
        "pods' own tokens are not accepted; have the operator set the chart's run.enabled (--kubernetes-pod-tokens)"
    )]
    PodTokensOff,
}

impl User {
    /// What the API server vouches for about a token that is bound to a pod.
    fn claim(&self, key: &str) -> Option<&String> {
        self.info.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first()
    }

    fn pod(&self) -> Option<PodRef> {
        let (namespace, _) = self.name.strip_prefix(SERVICE_ACCOUNT)?.split_once(':')?;
        let (name, uid) = (self.claim("pod-name")?.clone(), self.claim("pod-uid")?.clone());
        Some(PodRef { namespace: namespace.into(), name, uid })
    }

    /// A user may be its node's agent if the operator chose its service account, or else an agent of its own pod.
    /// Gives the pod for an agent under `sliceprof run`.
    fn check_agent(&self, claimed: &str, settings: &Settings) -> Result<Option<PodRef>, NotThatAgent> {
        let pod = self.pod().ok_or(NotThatAgent::Unbound)?;
        let is_node_agent = settings.agent_account.as_ref().is_some_and(|(namespace, account)| {
            self.name == format!("{SERVICE_ACCOUNT}{namespace}:{account}")
        });
        let own = if is_node_agent {
            self.claim("node-name").ok_or(NotThatAgent::NoNode)?.clone()
        } else if !settings.serves(&pod.namespace) {
            return Err(NotThatAgent::NamespaceNotServed);
        } else if pod.has_run_agent(claimed) {
            return Ok(Some(pod));
        } else {
            sidecar_name(&pod.namespace, &pod.name)
        };
        if own == claimed { Ok(None) } else { Err(NotThatAgent::Another(own)) }
    }
}

pub struct Reviews {
    client: KubeClient,
    settings: Settings,
    discovery: Arc<Discovery>,
    users: Cache<TokenKey, Option<Arc<User>>>,
    /// By token and namespace.
    rights: Cache<(TokenKey, String), bool>,
}

impl Reviews {
    pub fn new(client: KubeClient, settings: Settings, discovery: Arc<Discovery>) -> Self {
        let users = cache::with_negative_ttl(TOKEN_TTL, RIGHT_TTL);
        Self { client, settings, discovery, users, rights: cache::with_ttl(RIGHT_TTL) }
    }

    /// With no `audience`, the token must be one for the API server itself.
    async fn user(
        &self,
        presented: &Presented,
        audience: Option<&'static str>,
    ) -> Result<Option<Arc<User>>, KubeError> {
        let token = presented.token.as_ref().filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()));
        let Some(token) = token else { return Ok(None) };
        let key = (digest(&SHA256, token.as_bytes()).as_ref().to_vec(), audience);
        let review = async {
            let spec = TokenReviewSpec {
                token: Some(token.clone()),
                audiences: audience.map(|one| vec![one.into()]),
            };
            let (api, review) =
                (Api::all(self.client.inner.clone()), TokenReview { spec, ..Default::default() });
            let status = self
                .client
                .call(api.create(&PostParams::default(), &review))
                .await?
                .status
                .unwrap_or_default();
            // An authenticator that knows nothing of audiences accepts a token for any, and names none.
            let is_for_us =
                audience.is_none_or(|wanted| status.audiences.iter().flatten().any(|given| given == wanted));
            let info = status.user.filter(|_| status.authenticated == Some(true) && is_for_us);
            Ok(info.map(|info| {
                Arc::new(User { token: key.clone(), name: info.username.clone().unwrap_or_default(), info })
            }))
        };
        self.users.try_get_with_by_ref(&key, review).await.map_err(Arc::unwrap_or_clone)
    }
}

#[async_trait::async_trait]
impl Authority for Reviews {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, ApiError> {
        for audience in [Some(CALLER_AUDIENCE), None] {
            if let Some(user) = self.user(presented, audience).await? {
                let name = user.name.clone();
                let rights = Rbac { client: self.client.clone(), cache: self.rights.clone(), user };
                return Ok(Some(Principal { name, rights: Some(Arc::new(rights)) }));
            }
        }
        Ok(None)
    }

    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, ApiError> {
        let refuse = |user: &User, cause| {
            ApiError::forbidden(format!("{} may not be agent {name}: {cause}", user.name))
        };
        let user = match self.user(presented, Some(AGENT_AUDIENCE)).await? {
            Some(user) => user,
            // A token for the API server is good only for `run`, whose users can mount no other.
            None => match self.user(presented, None).await? {
                Some(user) if user.pod().is_some_and(|pod| name.is_empty() || pod.has_run_agent(name)) => {
                    if !self.settings.pod_tokens {
                        return Err(refuse(&user, NotThatAgent::PodTokensOff));
                    }
                    user
                }
                _ => return Ok(None),
            },
        };
        let rights: Arc<dyn Rights> =
            match user.check_agent(name, &self.settings).map_err(|cause| refuse(&user, cause))? {
                Some(pod) => Arc::new(OwnWorkload { discovery: self.discovery.clone(), pod }),
                None => Arc::new(PodsOnly),
            };
        Ok(Some(Principal { name: name.into(), rights: Some(rights) }))
    }
}

/// A caller may do over gRPC what they could do with a ProfileCapture.
struct Rbac {
    client: KubeClient,
    cache: Cache<(TokenKey, String), bool>,
    user: Arc<User>,
}

#[async_trait::async_trait]
impl Rights for Rbac {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError> {
        let JobRef::Workload(workload) = job else { return Ok(false) };
        let review = async {
            let UserInfo { username: user, uid, groups, extra } = self.user.info.clone();
            let resource_attributes = Some(ResourceAttributes {
                verb: Some("create".into()),
                group: Some(GROUP.into()),
                resource: Some("profilecaptures".into()),
                namespace: Some(workload.namespace.clone()),
                ..Default::default()
            });
            let spec = SubjectAccessReviewSpec {
                user,
                uid,
                groups,
                extra,
                resource_attributes,
                ..Default::default()
            };
            let (api, review) =
                (Api::all(self.client.inner.clone()), SubjectAccessReview { spec, ..Default::default() });
            let status = self.client.call(api.create(&PostParams::default(), &review)).await?.status;
            Ok(status.is_some_and(|status| status.allowed))
        };
        let key = (self.user.token.clone(), workload.namespace.clone());
        self.cache.try_get_with(key, review).await.map_err(Arc::unwrap_or_clone)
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

/// An agent under `sliceprof run`. The API server says which job and host its targets are of, whatever it claims.
struct OwnWorkload {
    discovery: Arc<Discovery>,
    pod: PodRef,
}

#[async_trait::async_trait]
impl Rights for OwnWorkload {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError> {
        let place = self.discovery.place_of(&self.pod).await?;
        Ok(place.job == *job || place.group.as_ref() == Some(job))
    }

    fn remedy(&self, _: &JobRef) -> String {
        "a pod speaks only for its own workload".into()
    }

    async fn rename(&self, targets: &mut [Declared]) -> Result<(), ApiError> {
        for target in targets {
            let Place { job, group, host } = self.discovery.place_of(&self.pod).await?;
            let job = group.filter(|group| *group == target.job).unwrap_or(job);
            (target.job, target.name) = (job, Some(process_name(&safe_host_name(&host), target.rank)));
        }
        Ok(())
    }
}

/// A node's agent or a sidecar is told its targets, and declares none.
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
