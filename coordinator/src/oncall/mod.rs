//! What follows from the ledgers while nobody looks: pages, aborts, and the notes that the dashboard draws from.
//!
//! Each part compares the ledgers with what it has done so far, so a restart at any moment loses nothing.

mod abort;
mod glance;
mod notes;
mod rank_map;
mod webhook;
pub(crate) mod wording;

use std::str::FromStr;
use std::sync::Arc;

use reqwest::Url;
use sliceprof_core::ApiError;
use sliceprof_core::ledger::Incident;
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::millis;

pub(crate) use self::glance::Glance;
pub(crate) use self::notes::{JobNotes, Notes};
pub use self::webhook::Webhook;
use crate::engine::Engine;
use crate::http::escaped;

/// Whom to tell of incidents, and where to send them for more.
#[derive(Clone, Debug, Default)]
pub struct OnCall {
    pub webhook: Option<Webhook>,
    pub dashboard: Option<PublicUrl>,
    /// A job's own coordinator has no port for browsers. This command opens its dashboard.
    pub opened_by: Option<String>,
}

impl OnCall {
    /// The incident on the dashboard.
    pub(crate) fn link(&self, job: &JobRef, incident: &Incident) -> Option<String> {
        Some(format!(
            "{}{}/incidents/{}",
            self.dashboard.as_ref()?.0,
            job_fragment(job),
            unix_ms(incident.time)
        ))
    }
}

/// What follows the dashboard's address for a job's page.
pub fn job_fragment(job: &JobRef) -> String {
    format!("#/jobs/{}", escaped(&job.to_string()))
}

/// Where browsers reach the dashboard.
#[derive(Clone, Debug)]
pub struct PublicUrl(pub(crate) Url);

impl FromStr for PublicUrl {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let is_plain = |url: &Url| {
            url.username().is_empty() && url.query().or(url.fragment()).or(url.password()).is_none()
        };
        let url = web_url(&format!("{}/", text.trim().trim_end_matches('/'))).filter(is_plain);
        url.map(Self)
            .ok_or_else(|| ApiError::invalid("give the dashboard's address, as in https://sliceprof.example"))
    }
}

fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.has_host())
}

/// The dashboard's times. An incident's is also its id.
pub(crate) fn unix_ms(time: sliceprof_core::RefInstant) -> u64 {
    millis(time.since(Default::default()))
}

pub(crate) async fn run_forever(engine: &Arc<Engine>) {
    tokio::join!(notes::keep_forever(engine), abort::run_forever(engine), webhook::run_forever(engine));
}
