//! Prometheus metrics. They are for people to read: no decision depends on one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use sliceprof_core::Manifest;
use sliceprof_core::capture::Phase;
use sliceprof_core::ledger::{IncidentKind, JobState};
use sliceprof_core::spec::JobRef;

type Label = [(&'static str, String); 1];

pub struct Metrics {
    registry: Registry,
    captures: Family<Label, Counter>,
    targets: Family<Label, Counter>,
    bytes: Counter,
    skew: Histogram,
    phases: Family<Label, Histogram>,
    steps: Family<Label, Gauge>,
    step_times: Family<Label, Gauge<f64, AtomicU64>>,
    stalled: Family<Label, Gauge>,
    incidents: Family<[(&'static str, String); 2], Counter>,
    pub state_bytes: Counter,
    pub in_flight: Gauge,
    pub agents: Gauge,
    pub leader: Gauge,
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut all = Registry::with_prefix("sliceprof");
        let skew = Histogram::new(exponential_buckets(50e-6, 2.0, 14));
        let phases: Family<Label, Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 3.0, 13)));
        Arc::new(Self {
            captures: add(&mut all, "captures", "Captures that ended, by state", Family::default()),
            targets: add(
                &mut all,
                "targets",
                "Targets of captures that ended, by outcome",
                Family::default(),
            ),
            bytes: add(&mut all, "stored_bytes", "Bytes of traces stored", Counter::default()),
            skew: add(&mut all, "start_skew_seconds", "Start skew, as read from the traces", skew),
            phases: add(&mut all, "phase_seconds", "Time that captures spent in each phase", phases),
            steps: add(&mut all, "job_step", "The step that a monitored job has reached", Family::default()),
            step_times: add(&mut all, "job_step_time_seconds", "Its recent step time", Family::default()),
            stalled: add(&mut all, "job_stalled", "Whether it hangs", Family::default()),
            incidents: add(
                &mut all,
                "job_incidents",
                "Its hangs, pauses, slowdowns and crashes",
                Family::default(),
            ),
            state_bytes: add(
                &mut all,
                "state_written_bytes",
                "Bytes written to the state store",
                Counter::default(),
            ),
            in_flight: add(&mut all, "captures_in_flight", "Captures that have not ended", Gauge::default()),
            agents: add(&mut all, "agents", "Agents connected", Gauge::default()),
            leader: add(&mut all, "leader", "Whether this replica leads", Gauge::default()),
            registry: all,
        })
    }

    pub fn set_job(&self, job: &JobRef, state: JobState, pace: Option<(i64, Duration)>) {
        let label = [job_label(job)];
        self.stalled.get_or_create(&label).set((state == JobState::Stalled).into());
        if let Some((step, step_time)) = pace {
            self.steps.get_or_create(&label).set(step);
            self.step_times.get_or_create(&label).set(step_time.as_secs_f64());
        } else {
            self.steps.remove(&label);
            self.step_times.remove(&label);
        }
    }

    pub fn count_incident(&self, job: &JobRef, kind: IncidentKind) {
        self.incidents.get_or_create(&[job_label(job), ("kind", kind.to_string())]).inc();
    }

    pub fn forget_job(&self, job: &JobRef) {
        self.stalled.remove(&[job_label(job)]);
        for kind in [IncidentKind::Hang, IncidentKind::Pause, IncidentKind::Slowdown, IncidentKind::Crash] {
            self.incidents.remove(&[job_label(job), ("kind", kind.to_string())]);
        }
    }

    /// Only the leader knows how the jobs are doing.
    pub fn forget_jobs(&self) {
        self.steps.clear();
        self.step_times.clear();
        self.stalled.clear();
    }

    pub fn phase_ended(&self, phase: Phase, took: Duration) {
        self.phases.get_or_create(&[("phase", phase.to_string())]).observe(took.as_secs_f64());
    }

    pub fn capture_ended(&self, manifest: &Manifest) {
        self.captures.get_or_create(&[("state", manifest.state.to_string())]).inc();
        for target in &manifest.targets {
            self.targets.get_or_create(&[("outcome", target.outcome.to_string())]).inc();
            self.bytes.inc_by(target.artifacts.bytes().unwrap_or(0));
        }
        if let Some(skew_us) = manifest.start_skew_us {
            self.skew.observe(skew_us as f64 / 1e6);
        }
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new().route("/metrics", get(render)).with_state(self)
    }
}

/// Prometheus keeps the label `job` for the scrape's own name.
fn job_label(job: &JobRef) -> (&'static str, String) {
    ("training_job", job.to_string())
}

async fn render(State(metrics): State<Arc<Metrics>>) -> impl IntoResponse {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &metrics.registry);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
