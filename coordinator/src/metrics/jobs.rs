//! The jobs' metrics, read from the ledgers at each scrape. So a job has all of its series from its first report.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::encoding::EncodeMetric;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use sliceprof_core::ledger::{Incident, IncidentKind, JobState, Phase};
use sliceprof_core::spec::JobRef;
use strum::IntoEnumIterator;

use crate::now;
use crate::oncall::{Glance, OnCall};

/// A crash may be over before the next scrape.
const CRASH_SHOWN: Duration = Duration::from_secs(600);

type Labels = Vec<(&'static str, String)>;

pub trait Ledgers: Send + Sync {
    fn glances(&self) -> Vec<Glance>;
    fn on_call(&self) -> &OnCall;
}

#[derive(Clone, Debug, Default)]
pub struct JobMetrics(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    ledgers: Option<Weak<dyn Ledgers>>,
    incidents: HashMap<JobRef, Vec<(IncidentKind, u64)>>,
}

impl JobMetrics {
    /// Only the leader knows how the jobs are doing.
    pub fn follow(&self, ledgers: Option<Weak<dyn Ledgers>>) {
        self.0.lock().ledgers = ledgers;
    }

    pub fn count_incident(&self, job: &JobRef, kind: IncidentKind) {
        let mut shared = self.0.lock();
        let counts = shared.incidents.entry(job.clone()).or_insert_with(no_incidents);
        counts.iter_mut().filter(|(counted, _)| *counted == kind).for_each(|(_, count)| *count += 1);
    }

    pub fn forget(&self, job: &JobRef) {
        self.0.lock().incidents.remove(job);
    }
}

fn no_incidents() -> Vec<(IncidentKind, u64)> {
    IncidentKind::iter().map(|kind| (kind, 0)).collect()
}

impl Collector for JobMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(ledgers) = self.0.lock().ledgers.as_ref().and_then(Weak::upgrade) else { return Ok(()) };
        let jobs = ledgers.glances();
        let mut gauge = |name, help, series: &dyn Fn(&Glance) -> Vec<(Labels, f64)>| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            let mut all = jobs.iter().flat_map(|job| series(job).into_iter().map(move |one| (job, one)));
            all.try_for_each(|(job, (more, value))| {
                ConstGauge::new(value).encode(family.encode_family(&labels(job, more))?)
            })
        };
        let one = |value: Option<f64>| Vec::from_iter(value.map(|value| (Vec::new(), value)));
        let flag = |is_so: bool| f64::from(u8::from(is_so));
        gauge("job_step", "The step that a job has reached", &|job| {
            one(job.pace.and(job.step).map(|step| step as f64))
        })?;
        gauge("job_step_time_seconds", "Its recent step time", &|job| {
            one(job.pace.map(|pace| pace.as_secs_f64()))
        })?;
        gauge("job_stalled", "Whether it hangs", &|job| one(Some(flag(job.state == JobState::Stalled))))?;
        gauge("job_reporting", "Whether any of its ranks is heard", &|job| {
            one(Some(flag(job.state != JobState::Gone)))
        })?;
        gauge("job_goodput_ratio", "The share of its wall time that went to training", &|job| {
            one(job.goodput())
        })?;
        gauge("job_attempt", "The number of its attempt", &|job| {
            one(job.attempt.as_ref().map(|it| it.number.into()))
        })?;
        gauge("job_phase", "Whether it is in this phase", &|job| {
            let is_in = |phase| job.attempt.as_ref().is_some_and(|attempt| attempt.phase == phase);
            Phase::iter().map(|phase| (vec![("phase", phase.to_string())], flag(is_in(phase)))).collect()
        })?;
        gauge("job_time_seconds", "Its wall time by cause", &|job| {
            job.seconds.iter().map(|(cause, seconds)| (vec![("cause", cause.to_string())], seconds)).collect()
        })?;
        gauge(
            "job_incident_start_time_seconds",
            "When an open incident, or a recent crash, began",
            &|job| {
                let is_recent = |it: &&Incident| {
                    it.kind == IncidentKind::Crash
                        && now().since(it.time) < CRASH_SHOWN
                        && !job.open.contains(it)
                };
                let incidents = job.open.iter().chain(job.failure.iter().filter(is_recent));
                incidents
                    .map(|it| {
                        (describe(ledgers.on_call(), &job.job, it), it.time.timestamp().as_second() as f64)
                    })
                    .collect()
            },
        )?;

        let mut family =
            encoder.encode_descriptor("job_incidents", "Its incidents", None, MetricType::Counter)?;
        for job in &jobs {
            let counts = self.0.lock().incidents.get(&job.job).cloned().unwrap_or_else(no_incidents);
            for (kind, count) in counts {
                ConstCounter::new(count)
                    .encode(family.encode_family(&labels(job, vec![("kind", kind.to_string())]))?)?;
            }
        }
        Ok(())
    }
}

/// Prometheus keeps the label `job` for the scrape's own name.
fn labels(job: &Glance, more: Labels) -> Labels {
    [vec![("training_job", job.job.to_string())], more].concat()
}

fn describe(on_call: &OnCall, job: &JobRef, incident: &Incident) -> Labels {
    // In a cluster any tenant can read the metrics, and a cause names another's code.
    let cause = if matches!(job, JobRef::Named(_)) { incident.cause.clone() } else { String::new() };
    vec![
        ("kind", incident.kind.to_string()),
        ("ranks", Vec::from_iter(incident.ranks.iter().map(u32::to_string)).join(", ")),
        ("hosts", incident.hosts.join(", ")),
        ("cause", cause),
        ("url", on_call.link(job, incident).unwrap_or_default()),
    ]
}
