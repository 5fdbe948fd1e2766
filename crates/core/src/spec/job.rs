//! How a caller names a job. Callers never give addresses, so they cannot choose what the service dials.

use std::fmt;
use std::str::FromStr;

use crate::{ApiError, check_name};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum JobRef {
    /// `NAME`, as agents declare it.
    Named(String),
    /// `NAMESPACE/KIND/NAME`.
    Workload(Workload),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Workload {
    pub namespace: String,
    pub kind: WorkloadKind,
    /// The object's name, or a label selector for [`WorkloadKind::Selector`].
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum WorkloadKind {
    JobSet,
    Job,
    #[strum(to_string = "statefulset", serialize = "sts")]
    StatefulSet,
    #[strum(to_string = "leaderworkerset", serialize = "lws")]
    LeaderWorkerSet,
    RayCluster,
    Selector,
}

impl JobRef {
    /// Who asked, in manifests and the audit log, where the job itself did. All its processes are one caller.
    pub fn as_caller(&self) -> String {
        format!("job:{self}")
    }
}

impl FromStr for JobRef {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        match text.trim().splitn(3, '/').collect::<Vec<_>>()[..] {
            [""] => Err(ApiError::invalid("no job is named; give NAME or NAMESPACE/KIND/NAME")),
            [name] => check_name("job name", name).map(|()| Self::Named(name.into())),
            [namespace, kind, name] => parse_workload(namespace, kind, name).map(Self::Workload),
            _ => Err(ApiError::invalid(format!("job {text:?} is neither NAME nor NAMESPACE/KIND/NAME"))),
        }
    }
}

fn parse_workload(namespace: &str, kind: &str, name: &str) -> Result<Workload, ApiError> {
    check_name("namespace", namespace)?;
    let kind = kind.parse().map_err(|_| {
        ApiError::invalid(format!(
            "{kind:?} is not a kind of workload; use jobset, job, statefulset, leaderworkerset, raycluster or selector"
        ))
    })?;
    if kind != WorkloadKind::Selector {
        check_name("workload name", name)?;
    } else if name.trim().is_empty() || name.len() > 2048 || !name.chars().all(is_selector_char) {
        return Err(ApiError::invalid(format!(
            "{name:?} is not a label selector; write one such as app=train"
        )));
    }
    Ok(Workload { namespace: namespace.into(), kind, name: name.into() })
}

fn is_selector_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-/=!,() ".contains(c)
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::Workload(Workload { namespace, kind, name }) => write!(f, "{namespace}/{kind}/{name}"),
        }
    }
}
