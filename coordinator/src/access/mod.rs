//! Who is asking, and what they may do. Callers profile jobs; agents speak for targets; neither does the other's part.

pub(crate) mod file;
pub(crate) mod local;

use std::sync::Arc;

use axum::http::{Extensions, HeaderMap};
use sliceprof_core::link::Declared;
use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, ErrorCode};
use sliceprof_net::{Standing, User};

use crate::listen::Peer;

/// What a request offers as proof. It has no `Debug`, so that the token cannot reach a log.
pub struct Presented {
    pub token: Option<String>,
    pub certificate_names: Vec<String>,
    standing: Option<Standing>,
    user: Option<User>,
}

impl Presented {
    pub fn in_http(headers: &HeaderMap, extensions: &Extensions) -> Self {
        let header = headers.get("authorization").and_then(|value| value.to_str().ok());
        let bearer = header
            .and_then(|text| text.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Peer { certificate_names, standing, user } = extensions.get().cloned().unwrap_or_default();
        Self { token: bearer.map(|(_, token)| token.trim().into()), certificate_names, standing, user }
    }

    fn proves(&self, principal: Principal) -> Principal {
        self.standing.iter().for_each(|standing| standing.prove(&principal.name));
        principal
    }

    pub fn in_grpc<T>(request: &tonic::Request<T>) -> Self {
        Self::in_http(request.metadata().as_ref(), request.extensions())
    }
}

/// One source of identities, such as the access file or Kubernetes. `None` means that it does not know these credentials.
#[async_trait::async_trait]
pub trait Authority: Send + Sync {
    async fn caller(&self, presented: &Presented) -> Result<Option<Principal>, ApiError>;
    /// Refuses credentials that are an agent's, but not those of the agent `name`.
    async fn agent(&self, presented: &Presented, name: &str) -> Result<Option<Principal>, ApiError>;
}

/// The jobs that a caller may profile and read, or that an agent may declare targets for.
#[async_trait::async_trait]
pub trait Rights: Send + Sync {
    async fn cover(&self, job: &JobRef) -> Result<bool, ApiError>;
    /// What somebody who was refused `job` should do.
    fn remedy(&self, job: &JobRef) -> String;
    /// Where the credentials themselves say whose targets these are, puts that in place of the agent's word.
    async fn rename(&self, _targets: &mut [Declared]) -> Result<(), ApiError> {
        Ok(())
    }
}

#[derive(Clone)]
pub struct Principal {
    pub name: String,
    /// `None` covers every job.
    pub rights: Option<Arc<dyn Rights>>,
}

impl Principal {
    pub async fn covers(&self, job: &JobRef) -> Result<bool, ApiError> {
        match &self.rights {
            Some(rights) => rights.cover(job).await,
            None => Ok(true),
        }
    }

    pub async fn check(&self, job: &JobRef) -> Result<(), ApiError> {
        match &self.rights {
            Some(rights) if !rights.cover(job).await? => {
                let message = format!("{} has no rights to job {job}; {}", self.name, rights.remedy(job));
                Err(denied(ApiError::forbidden(message)))
            }
            _ => Ok(()),
        }
    }
}

/// With no authority, everyone may do everything.
#[derive(Clone, Default)]
pub(crate) struct Access(pub Vec<Arc<dyn Authority>>);

impl Access {
    pub async fn caller(&self, presented: &Presented) -> Result<Principal, ApiError> {
        for authority in &self.0 {
            if let Some(caller) = authority.caller(presented).await.map_err(denied)? {
                return Ok(presented.proves(caller));
            }
        }
        self.unidentified(presented, "a caller", "anonymous")
    }

    pub async fn agent(&self, presented: &Presented, name: &str) -> Result<Principal, ApiError> {
        for authority in &self.0 {
            if let Some(agent) = authority.agent(presented, name).await.map_err(denied)? {
                return Ok(presented.proves(agent));
            }
        }
        self.unidentified(presented, "an agent", name)
    }

    fn unidentified(&self, presented: &Presented, role: &str, name: &str) -> Result<Principal, ApiError> {
        let message = match (&presented.token, &presented.certificate_names[..]) {
            _ if self.0.is_empty() => {
                return Ok(presented.proves(Principal { name: name.into(), rights: None }));
            }
            (None, []) => {
                "this coordinator needs credentials, and none were sent; give --token-file or --tls-cert"
                    .into()
            }
            (Some(_), _) => format!("the token is not that of {role}, or has expired; check --token-file"),
            (None, [name, ..]) => {
                format!("the certificate for {name} is not that of {role}; add it to the access file")
            }
        };
        Err(denied(ApiError::new(ErrorCode::Unauthenticated, message)))
    }
}

/// Writes the audit line if `error` is for want of a right.
pub(crate) fn audit_refusal(caller: &str, error: ApiError) -> ApiError {
    if error.kind == ErrorCode::Forbidden {
        tracing::warn!(target: "audit", caller, cause = error.message, "denied");
    }
    error
}

pub(crate) fn denied(error: ApiError) -> ApiError {
    tracing::warn!(target: "audit", cause = error.message, "denied");
    error
}

/// One line for who asked for what.
pub fn audit(caller: &str, action: &str, job: &JobRef, subject: &str) {
    tracing::info!(target: "audit", caller, action, job = job.to_string(), subject, "allowed");
}
