//! Where callers may have their traces written.

use sliceprof_core::spec::JobRef;
use sliceprof_core::{ApiError, Reason, Spec};
use sliceprof_logdir::{Location, Logdir, Logdirs};

const NAMESPACE: &str = "{namespace}";
/// Stands for the namespace of a job that has none. No Kubernetes namespace can have this name.
const NO_NAMESPACE: &str = "_jobs";

#[derive(Clone, Debug)]
pub struct Roots {
    default: String,
    /// Each with the one namespace that may use it, if it is not for all.
    others: Vec<(Option<String>, String)>,
    allows_any_bucket: bool,
    pub(crate) opened: Logdirs,
}

impl Roots {
    /// Any of them may contain `{namespace}`. A root written `NAMESPACE=ROOT` is for that namespace alone.
    pub fn new(default: &str, others: &[String]) -> Result<Self, ApiError> {
        let split =
            |text: &String| match text.split_once('=').filter(|(namespace, _)| !namespace.contains('/')) {
                Some((namespace, root)) => (Some(namespace.to_owned()), root.to_owned()),
                None => (None, text.clone()),
            };
        let others: Vec<_> = others.iter().map(split).collect();
        for root in others.iter().map(|(_, root)| root.as_str()).chain([default]) {
            locate(root, NO_NAMESPACE)?;
        }
        Ok(Self { default: default.into(), others, allows_any_bucket: false, opened: Logdirs::default() })
    }

    /// For a coordinator whose callers have its credentials anyway.
    pub fn with_any_bucket(self) -> Self {
        Self { allows_any_bucket: true, ..self }
    }

    /// The logdir for `spec`, if its job may write there.
    pub(crate) fn logdir_for(&self, spec: &Spec) -> Result<Location, ApiError> {
        let namespace =
            if let JobRef::Workload(workload) = &spec.job { Some(workload.namespace.as_str()) } else { None };
        let place = namespace.unwrap_or(NO_NAMESPACE);
        let Some(wanted) = &spec.logdir else { return locate(&self.default, place) };

        // A shared default logdir is no licence to write into another namespace's part of it.
        let own = match namespace.filter(|_| !self.default.contains(NAMESPACE)) {
            Some(namespace) => format!("{}/{namespace}", self.default.trim_end_matches('/')),
            None => self.default.clone(),
        };
        let others = self.others.iter().filter(|(only, _)| only.is_none() || only.as_deref() == namespace);
        let roots = others.map(|(_, root)| root).chain([&own]).map(|root| locate(root, place));
        let roots: Vec<_> = roots.collect::<Result<_, _>>()?;
        let location = Location::parse(wanted)?.as_logdir()?;
        let is_absolute = wanted.starts_with('/') || wanted.contains("://");
        let is_allowed = self.allows_any_bucket && location.is_bucket();
        if is_allowed || is_absolute && roots.iter().any(|root| location.is_under(root)) {
            return Ok(location);
        }
        let roots = roots.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let message = format!(
            "logdir {wanted} is not allowed for {}; choose one under {roots}, or have the operator add a --logdir-root",
            spec.job
        );
        Err(ApiError::forbidden(message).because(Reason::LogdirForbidden))
    }

    /// Opens a logdir that [`Self::logdir_for`] has allowed.
    pub(crate) fn open(&self, logdir: &str) -> Result<Logdir, ApiError> {
        self.opened.open(logdir)
    }
}

fn locate(template: &str, namespace: &str) -> Result<Location, ApiError> {
    Location::parse(&template.replace(NAMESPACE, namespace))?.as_logdir()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_reaches_only_its_own_roots() {
        let others = ["gs://teams/{namespace}", "red=s3://red-only", "gs://shared"].map(String::from);
        let roots = Roots::new("gs://logs", &others).unwrap();
        let may = |job: &str, logdir: &str| {
            roots.logdir_for(&Spec { logdir: Some(logdir.into()), ..Spec::new(job.parse().unwrap()) }).is_ok()
        };
        for logdir in ["gs://teams/red/x", "s3://red-only/x", "gs://logs/red/x"] {
            assert!(may("red/job/j", logdir) && !may("blue/job/j", logdir), "{logdir}");
        }
        assert!(may("blue/job/j", "gs://shared/x") && may("named", "gs://logs/x"));
        assert!(!may("named", "gs://teams/red") && !may("named", "s3://red-only"));
    }
}
