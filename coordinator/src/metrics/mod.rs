//! Prometheus metrics. They are for people to read: no decision depends on one.

mod jobs;

use std::sync::Arc;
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

use sliceprof_core::capture::Phase;
use sliceprof_core::{Manifest, State as Ended};

pub use self::jobs::Ledgers;

type Label = [(&'static str, String); 1];

pub struct Metrics {
    registry: Registry,
    captures: Family<Label, Counter>,
    targets: Family<Label, Counter>,
    bytes: Counter,
    skew: Histogram,
    phases: Family<Label, Histogram>,
    posts: Family<Label, Counter>,
    pub jobs: jobs::JobMetrics,
    pub webhook_waiting: Gauge,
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
        let jobs = jobs::JobMetrics::default();
        all.register_collector(Box::new(jobs.clone()));
        let states = zeros("state", [Ended::Succeeded, Ended::Partial, Ended::Failed, Ended::Cancelled]);
        Arc::new(Self {
            captures: add(&mut all, "captures", "Captures that ended, by state", states),
            targets: add(
                &mut all,
                "targets",
                "Targets of captures that ended, by outcome",
                Family::default(),
            ),
            bytes: add(&mut all, "stored_bytes", "Bytes of traces stored", Counter::default()),
            skew: add(&mut all, "start_skew_seconds", "Start skew, as read from the traces", skew),
            phases: add(&mut all, "phase_seconds", "Time that captures spent in each phase", phases),
            posts: add(
                &mut all,
                "webhook_posts",
                "Posts to the webhook, by result",
                zeros("result", ["sent", "retried", "lost"]),
            ),
            webhook_waiting: add(
                &mut all,
                "webhook_waiting",
                "Messages that wait for the webhook",
                Gauge::default(),
            ),
            jobs,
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

    pub fn count_post(&self, result: &str) {
        self.posts.get_or_create(&[("result", result.into())]).inc();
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

/// Prometheus sees no increase in a counter that appears with its first count.
fn zeros(label: &'static str, values: impl IntoIterator<Item: ToString>) -> Family<Label, Counter> {
    let family = Family::default();
    values.into_iter().for_each(|value| drop(family.get_or_create(&[(label, value.to_string())])));
    family
}

async fn render(State(metrics): State<Arc<Metrics>>) -> impl IntoResponse {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &metrics.registry);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
