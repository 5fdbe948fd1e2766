//! Liveness and readiness.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

#[derive(Default)]
pub struct Health {
    /// A connection to this replica is served, by it or by the leader behind it.
    is_ready: AtomicBool,
    /// A save has failed, and no leader has served since.
    cannot_save: AtomicBool,
}

impl Health {
    /// Gives whether it was ready before.
    pub fn set_ready(&self, is_ready: bool) -> bool {
        self.cannot_save.fetch_and(!is_ready, Relaxed);
        self.is_ready.swap(is_ready, Relaxed)
    }

    pub fn set_cannot_save(&self) {
        self.cannot_save.store(true, Relaxed);
    }

    pub fn routes(self: Arc<Self>) -> Router {
        let ready = async |State(health): State<Arc<Self>>| match health.is_ready.load(Relaxed) {
            true => (StatusCode::OK, "ready\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        };
        let alive = async |State(health): State<Arc<Self>>| match health.cannot_save.load(Relaxed) {
            false => (StatusCode::OK, "alive\n"),
            true => (StatusCode::SERVICE_UNAVAILABLE, "cannot save the state; see the log\n"),
        };
        Router::new().route("/healthz", get(alive)).route("/readyz", get(ready)).with_state(self)
    }
}
