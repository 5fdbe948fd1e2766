//! What a caller asks for. The CLI, gRPC, the CRD and Python all build this one type.

mod backend;
pub mod freeze;
mod hosts;
mod job;
mod tracer;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::backend::{Abilities, Backend};
pub use self::hosts::{HostChoice, MinHosts};
pub use self::job::{JobRef, Workload, WorkloadKind};
pub use self::tracer::{Setting, Tracer};
use crate::ApiError;
use crate::time::human;

pub const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// The safety net of an open-ended capture that names none.
pub const DEFAULT_MAX_DURATION: Duration = Duration::from_secs(300);
/// JAX aborts the survivors of a dead rank after about 90 s, so one silent host must not hold up the answer.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STEPS: u32 = 10_000;
const MAX_ATTEMPTS: u32 = 20;
const MAX_PORTS: usize = 16;
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub job: JobRef,
    pub length: Length,
    /// Unset means the coordinator's own.
    pub logdir: Option<String>,
    /// Unset means every chosen target.
    pub min_hosts: Option<MinHosts>,
    pub hosts: HostChoice,
    pub backend: Backend,
    pub tracer: Tracer,
    /// Profiler ports of a Kubernetes workload's pods, one target each. Empty means that the pods say.
    pub ports: Vec<u16>,
    /// How long to wait for all of the job's targets to be there.
    pub wait_for_job: Option<Duration>,
    /// How many windows may be recorded in all. Unset means one, or three for a count of steps.
    pub attempts: Option<u32>,
    /// How long a profiler may take to hand over its trace. Unset means five minutes plus ten windows.
    pub export_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Length {
    Duration(Duration),
    /// So many whole steps on every host. `max_step_time` bounds the search for the step time.
    Steps {
        count: u32,
        max_step_time: Option<Duration>,
    },
    /// Until stopped, and at most this long.
    OpenEnded(Duration),
}

impl Length {
    /// Chooses the length from the separate fields that every API offers.
    pub fn from_fields(
        duration: Option<Duration>,
        steps: Option<u32>,
        max_step_time: Option<Duration>,
        open_ended: bool,
    ) -> Result<Self, ApiError> {
        match (steps, duration, open_ended) {
            (Some(_), Some(_), _) => Err(ApiError::invalid("both a duration and steps are given; give one")),
            (Some(_), _, true) => {
                Err(ApiError::invalid("an open-ended capture takes no steps; give one of the two"))
            }
            (Some(count), None, false) => Ok(Self::Steps { count, max_step_time }),
            _ if max_step_time.is_some() => {
                Err(ApiError::invalid("a longest step time needs steps; give both"))
            }
            (None, _, true) => Ok(Self::OpenEnded(duration.unwrap_or(DEFAULT_MAX_DURATION))),
            (None, _, false) => Ok(Self::Duration(duration.unwrap_or(DEFAULT_DURATION))),
        }
    }
}

/// What the operator allows. The defaults lie above real use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_window: Duration,
    pub max_targets: usize,
    /// Running at once for one tenant. A capture that waits for its job or its profilers is not counted.
    pub max_in_flight: usize,
    /// The least time between two requests for one job.
    pub min_gap: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_window: Duration::from_secs(3600),
            max_targets: 32_768,
            max_in_flight: 64,
            min_gap: Duration::ZERO,
        }
    }
}

impl Limits {
    pub fn check_targets(&self, job: &JobRef, count: usize) -> Result<(), ApiError> {
        if count <= self.max_targets {
            return Ok(());
        }
        let message = format!(
            "{job} has {count} targets, over the limit of {}; choose fewer with --hosts, or raise --max-targets",
            self.max_targets
        );
        Err(ApiError::limit(message))
    }
}

impl Spec {
    /// A capture of every host of `job` with the default options.
    pub fn new(job: JobRef) -> Self {
        Self {
            job,
            length: Length::Duration(DEFAULT_DURATION),
            logdir: None,
            min_hosts: None,
            hosts: HostChoice::All,
            backend: Backend::Xla,
            tracer: Tracer::default(),
            ports: Vec::new(),
            wait_for_job: None,
            attempts: None,
            export_timeout: None,
        }
    }

    /// Whose limits a request by `caller` counts against: a workload's namespace, and otherwise the caller.
    pub fn tenant(&self, caller: &str) -> String {
        match &self.job {
            JobRef::Workload(workload) => format!("namespace {}", workload.namespace),
            JobRef::Named(_) => format!("caller {caller}"),
        }
    }

    pub fn max_attempts(&self) -> u32 {
        self.attempts.unwrap_or(if matches!(self.length, Length::Steps { .. }) { 3 } else { 1 })
    }

    pub fn export_timeout_after(&self, window: Duration) -> Duration {
        let usual = Duration::from_secs(300).saturating_add(window.saturating_mul(10));
        self.export_timeout.unwrap_or(if self.backend.abilities().window { usual } else { SNAPSHOT_TIMEOUT })
    }

    pub fn validate(&self, limits: &Limits) -> Result<(), ApiError> {
        match self.length {
            Length::Duration(window) | Length::OpenEnded(window) => {
                check_span("duration", window, limits.max_window)?
            }
            Length::Steps { count, max_step_time } => {
                check_count("steps", count, MAX_STEPS)?;
                max_step_time
                    .map_or(Ok(()), |time| check_span("longest step time", time, limits.max_window))?;
            }
        }
        self.attempts.map_or(Ok(()), |attempts| check_count("attempts", attempts, MAX_ATTEMPTS))?;
        self.export_timeout.map_or(Ok(()), |timeout| check_span("export timeout", timeout, MAX_WAIT))?;
        self.wait_for_job.map_or(Ok(()), |wait| check_span("wait for the job", wait, MAX_WAIT))?;
        if self.ports.len() > MAX_PORTS || self.ports.contains(&0) {
            return Err(ApiError::invalid(format!("give at most {MAX_PORTS} ports, each from 1 to 65535")));
        }
        if !self.ports.is_empty() && !matches!(self.job, JobRef::Workload(_)) {
            return Err(ApiError::invalid(format!(
                "ports apply only to Kubernetes workloads, and {} has its addresses already; leave them out",
                self.job
            )));
        }
        self.tracer.validate()?;
        self.backend.check(self)
    }

    /// Whether it is for the targets that `sliceprof run` declares, where there are any.
    pub fn suits_run(&self) -> bool {
        matches!(self.backend, Backend::Xla | Backend::Stacks | Backend::Kineto) && self.ports.is_empty()
    }

    /// Whether a capture that has this spec now may have been asked for with `asked`.
    pub fn came_from(&self, asked: &Self) -> bool {
        let has_turned = (asked.backend, self.backend) == (Backend::Xla, Backend::Kineto);
        *asked == Self { backend: if has_turned { asked.backend } else { self.backend }, ..self.clone() }
    }
}

fn check_span(what: &str, span: Duration, most: Duration) -> Result<(), ApiError> {
    if (Duration::from_millis(1)..=most).contains(&span) {
        return Ok(());
    }
    Err(ApiError::invalid(format!("the {what} is {}; give one from 1 ms to {}", human(span), human(most))))
}

fn check_count(what: &str, count: u32, most: u32) -> Result<(), ApiError> {
    if (1..=most).contains(&count) {
        return Ok(());
    }
    Err(ApiError::invalid(format!("{what} is {count}; give a number from 1 to {most}")))
}

/// Stores a type as the text that users type for it.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
serde_as_text!(JobRef);
serde_as_text!(HostChoice);
serde_as_text!(MinHosts);

impl Backend {
    fn check(self, spec: &Spec) -> Result<(), ApiError> {
        let can = self.abilities();
        let cannot = match spec.length {
            Length::Steps { .. } | Length::OpenEnded(_) if !can.window => {
                "record a window; leave the length out"
            }
            Length::Steps { .. } if !can.steps => "count steps; give a duration",
            Length::OpenEnded(_) if !can.early_stop => "be stopped early; give a fixed duration",
            _ if !can.tracer_options && spec.tracer != Tracer::default() => {
                "take tracer options; leave them out"
            }
            _ => return Ok(()),
        };
        Err(ApiError::invalid(format!("the {self} backend cannot {cannot}")))
    }
}
