//! Browsers that have signed in. The cookie is a random number; the token stays here, and is checked at each request.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use moka::sync::Cache;

const LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_TOKEN_BYTES: u64 = 32 << 20;

/// Never saved, since the state holds no secret.
#[derive(Clone)]
pub struct Sessions(Cache<u128, String>);

impl Default for Sessions {
    fn default() -> Self {
        let weigh = |_: &_, token: &String| token.len() as u32 + 256;
        Self(Cache::builder().time_to_live(LIFE).weigher(weigh).max_capacity(MAX_TOKEN_BYTES).build())
    }
}

impl Sessions {
    /// Gives the cookie to set.
    pub(super) fn begin(&self, request: &HeaderMap, token: &str) -> String {
        let id = rand::random();
        self.0.insert(id, token.into());
        cookie(request, &format!("{id:x}"), LIFE)
    }

    pub(super) fn end(&self, request: &HeaderMap) -> String {
        ids(request).for_each(|id| self.0.invalidate(&id));
        cookie(request, "", Duration::ZERO)
    }

    pub(super) fn token(&self, request: &HeaderMap) -> Option<String> {
        ids(request).find_map(|id| self.0.get(&id))
    }
}

/// A host's ports share their cookies, so the name has the port in it.
fn cookie(request: &HeaderMap, value: &str, life: Duration) -> String {
    let origin = request.get(header::ORIGIN).and_then(|origin| origin.to_str().ok()).unwrap_or_default();
    let port: u16 = origin.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or_default();
    let secure = if origin.starts_with("https:") { "; Secure" } else { "" };
    format!("sliceprof-{port}={value}; Max-Age={}; HttpOnly; SameSite=Strict{secure}", life.as_secs())
}

fn ids(request: &HeaderMap) -> impl Iterator<Item = u128> {
    let cookies =
        request.get_all(header::COOKIE).iter().flat_map(|line| line.to_str().unwrap_or_default().split(';'));
    cookies.filter_map(|cookie| {
        u128::from_str_radix(cookie.trim().strip_prefix("sliceprof-")?.split_once('=')?.1, 16).ok()
    })
}
