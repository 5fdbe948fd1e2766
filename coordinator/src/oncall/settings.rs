//! Where incidents are announced, and the links that lead from there to the dashboard.

use std::fmt;
use std::str::FromStr;

use reqwest::Url;
use sliceprof_core::ApiError;
use sliceprof_core::ledger::Incident;
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::millis;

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

/// Whoever has its URL can post to the channel, so nothing shows it.
#[derive(Clone)]
pub struct Webhook(pub(super) Url);

impl Webhook {
    pub fn new(url: &str) -> Result<Self, ApiError> {
        let refusal =
            || ApiError::invalid("--webhook is not a URL; give one that begins with https:// or http://");
        web_url(url.trim_start_matches('\u{feff}').trim()).map(Self).ok_or_else(refusal)
    }
}

impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Webhook")
    }
}
