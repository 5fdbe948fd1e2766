//! The dashboard: one page, and the JSON that it draws from. Each answer holds only jobs that its caller may see.
//!
//! `gate` keeps other sites' pages out, `sessions` signs browsers in, and `views` makes the answers.

mod captures;
mod gate;
mod relay;
mod requests;
mod sessions;
mod views;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Query, Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use moka::future::Cache;
use serde::Deserialize;
use serde_json::json;
use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;
use sliceprof_report::{PAGE_PARTS, PAGE_STYLE};
use tokio::sync::Semaphore;
use tonic::service::Routes;

pub(crate) use self::gate::Gate;
pub use self::relay::serve_relay;
use self::requests::{Answer, Dashboard, Shared, Viewer};
pub(crate) use self::sessions::Sessions;
use crate::access::Presented;
use crate::http::read_json;
use crate::service::Service;

/// However many browsers ask, the ledgers are read this often for a view.
const FRESH_FOR: Duration = Duration::from_secs(1);
const MAX_BODY: usize = 32 << 10;
const SCRIPTS: [&str; 7] = [
    "\"use strict\";\n",
    PAGE_PARTS,
    include_str!("assets/widgets.js"),
    include_str!("assets/jobs.js"),
    include_str!("assets/life.js"),
    include_str!("assets/job.js"),
    include_str!("assets/app.js"),
];

/// Call it last: the gate stands before all of `routes`.
pub(crate) fn add_routes(mut routes: Routes, service: Service, sessions: Sessions, gate: Gate) -> Routes {
    let dashboard = Dashboard {
        service,
        sessions,
        rows: Cache::builder().time_to_live(FRESH_FOR).build(),
        pages: Cache::builder().time_to_live(FRESH_FOR).max_capacity(64).build(),
        faults: Cache::builder().time_to_live(FRESH_FOR * 5).build(),
        reading: Arc::new(Semaphore::new(1)),
    };
    let own = Router::new()
        .route("/", asset("text/html; charset=utf-8", &[include_str!("assets/index.html")]))
        .route(
            "/ui/style.css",
            asset("text/css; charset=utf-8", &[PAGE_STYLE, include_str!("assets/dashboard.css")]),
        )
        .route("/ui/script.js", asset("text/javascript; charset=utf-8", &SCRIPTS))
        .route("/ui/icon.svg", asset("image/svg+xml", &[include_str!("assets/icon.svg")]))
        .route("/ui/session", post(sign_in).delete(sign_out))
        .route("/ui/jobs", get(jobs))
        .route("/ui/job", get(job))
        .route("/ui/nodes", get(nodes))
        .route("/ui/captures", post(captures::take))
        .route("/ui/capture", get(captures::show))
        .route("/ui/report", get(captures::full_report))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(Arc::new(dashboard));
    let router = routes.axum_router_mut();
    *router = gate.before(std::mem::take(router).merge(own));
    routes
}

fn asset(kind: &'static str, parts: &'static [&'static str]) -> MethodRouter<Arc<Dashboard>> {
    get(async move || ([(header::CONTENT_TYPE, kind)], parts.concat()))
}

async fn sign_in(State(dashboard): Shared, request: Request) -> Answer {
    #[derive(Deserialize)]
    struct Form {
        token: String,
    }
    let (mut presented, headers) =
        (Presented::in_http(request.headers(), request.extensions()), request.headers().clone());
    let Form { token } = read_json(request).await.map_err(ApiError::invalid)?;
    let token = token.trim_start_matches('\u{feff}').trim();
    presented.token = Some(token.into());
    dashboard.service.access.caller(&presented).await.map_err(|error| ApiError {
        message: error.message.trim_end_matches("; check --token-file").into(),
        ..error
    })?;
    Ok(([(header::SET_COOKIE, dashboard.sessions.begin(&headers, token))], Json(json!({}))).into_response())
}

async fn sign_out(State(dashboard): Shared, request: Request) -> Response {
    ([(header::SET_COOKIE, dashboard.sessions.end(request.headers()))], Json(json!({}))).into_response()
}

impl Dashboard {
    /// Off the threads that answer agents, whose clocks are read through them.
    async fn draw<T: Send + Default + 'static>(
        &self,
        view: impl FnOnce(&crate::Engine) -> T + Send + 'static,
    ) -> T {
        let engine = self.service.engine.clone();
        tokio::task::spawn_blocking(move || view(&engine)).await.unwrap_or_default()
    }
}

async fn jobs(State(dashboard): Shared, viewer: Viewer) -> Answer {
    let rows = dashboard.rows.get_with((), dashboard.draw(|engine| views::rows(engine).into())).await;
    let rows = Vec::from_iter(viewer.visible(&rows).await?.into_iter().map(|(_, row)| row.as_str()));
    viewer.answer(format!(
        r#"{{"now":{},"jobs":[{}]}}"#,
        crate::oncall::unix_ms(crate::now()),
        rows.join(",")
    ))
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

async fn job(State(dashboard): Shared, viewer: Viewer, Query(Named { name }): Query<Named>) -> Answer {
    let job: JobRef = name.parse()?;
    viewer.caller.check(&job).await?;
    let unknown =
        ApiError::not_found(format!("no process of job {job} has reported, or not in the last week"));
    let page = dashboard.pages.get_with(
        job.clone(),
        dashboard.draw(move |engine| Some(views::page(engine, &job)?.to_string().into())),
    );
    viewer.answer(page.await.ok_or(unknown)?.to_string())
}

async fn nodes(State(dashboard): Shared, viewer: Viewer) -> Answer {
    let faults = dashboard.faults.get_with((), dashboard.draw(|engine| views::faults(engine).into())).await;
    viewer.answer(views::nodes(&viewer.visible(&faults).await?).to_string())
}
