//! Keeps the pages of other sites away from the coordinator's port.
//!
//! A browser adds its user's credentials to any request: a cookie, a certificate, or just its user id on loopback.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use sliceprof_core::ApiError;

use super::requests::Refusal;
use crate::oncall::PublicUrl;

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

#[derive(Default)]
pub struct Gate {
    pub public_url: Option<PublicUrl>,
    /// Tokens and certificates are bound to a site's name, so a name that is made to point here gets none.
    pub needs_credentials: bool,
}

impl Gate {
    pub(super) fn before(self, router: Router) -> Router {
        router.layer(from_fn_with_state(Arc::new(self), guard))
    }

    fn check(&self, request: &Request) -> Result<(), ApiError> {
        let text = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let foreign = Err(ApiError::forbidden("this request comes from the page of another site"));
        if !is_for_dashboard(request) {
            // The APIs are all POST, and a browser gives every POST an origin.
            return if text("origin").is_some() { foreign } else { Ok(()) };
        }
        let host = text("host").or(request.uri().authority().map(Authority::as_str)).unwrap_or_default();
        if !self.needs_credentials && !host.parse().is_ok_and(|host: Authority| self.is_ours(host.host())) {
            return Err(ApiError::forbidden(format!(
                "this dashboard asks for no credentials, and {host:?} is not a name of its own; open it by its IP \
                 address, or give the coordinator that name in --public-url"
            )));
        }
        let is_own_page = text("origin").is_none_or(|origin| {
            origin.split_once("://").is_some_and(|(_, site)| site.eq_ignore_ascii_case(host))
                || self.public_url.as_ref().is_some_and(|url| url.0.origin().ascii_serialization() == origin)
        }) && text("sec-fetch-site")
            .is_none_or(|site| matches!(site, "same-origin" | "none"));
        // Any site may link to the page itself, which holds no data.
        let is_link = request.method() == Method::GET && request.uri().path() == "/";
        if is_own_page || is_link { Ok(()) } else { foreign }
    }

    /// Whether no stranger's DNS can make this name point here.
    fn is_ours(&self, name: &str) -> bool {
        let machine = sliceprof_net::host_name();
        let public = self.public_url.as_ref().and_then(|url| url.0.host_str());
        let mut known = ["localhost", &machine].into_iter().chain(machine.split('.').next()).chain(public);
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || known.any(|own| own.eq_ignore_ascii_case(name))
    }
}

pub(super) fn is_for_dashboard(request: &Request) -> bool {
    request.uri().path() == "/" || request.uri().path().starts_with("/ui/")
}

async fn guard(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    if let Err(error) = gate.check(&request) {
        return Refusal(crate::access::denied(error)).into_response();
    }
    let is_page = is_for_dashboard(&request);
    let kind = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let mut response = next.run(request).await;
    // gRPC refuses an unknown path with status 200, which any other client takes for success.
    if !is_grpc && response.headers().contains_key("grpc-status") {
        let message =
            "nothing is served here; the dashboard is at /, and /profiling needs --pathways-endpoint-job";
        response = Refusal(ApiError::not_found(message)).into_response();
    }
    for (name, value) in HEADERS.into_iter().filter(|_| is_page) {
        response
            .headers_mut()
            .entry(header::HeaderName::from_static(name))
            .or_insert(HeaderValue::from_static(value));
    }
    response
}
