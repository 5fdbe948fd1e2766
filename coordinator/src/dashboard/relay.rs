//! Serves a coordinator's dashboard on a loopback port, to this user alone and with this user's credentials.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Version, header};
use sliceprof_core::ApiError;
use sliceprof_net::{Connection, Dialer};
use tokio::sync::Mutex;
use tower::ServiceExt;

use super::Answer;
use super::gate::{Gate, is_for_dashboard};
use crate::access::local::OwnUser;
use crate::access::{Authority, Presented};
use crate::listen;
use crate::server::{asynchronous, serve_routes};

struct Relay {
    dialer: Dialer,
    connection: Mutex<Option<Connection>>,
}

/// Gives its address and the server. Port 0 is any that is free.
pub fn serve_relay(
    port: u16,
    dialer: Dialer,
) -> Result<(SocketAddr, impl Future<Output = Result<(), ApiError>>), ApiError> {
    let listener = asynchronous(listen::bind((Ipv4Addr::LOCALHOST, port).into())?)?;
    let address =
        listener.local_addr().map_err(|cause| ApiError::precondition(format!("cannot listen: {cause}")))?;
    let router =
        Router::new().fallback(pass_on).with_state(Arc::new(Relay { dialer, connection: Mutex::default() }));
    Ok((address, serve_routes(Gate::default().before(router).into(), listen::incoming(listener, None), true)))
}

async fn pass_on(State(relay): State<Arc<Relay>>, mut request: Request) -> Answer {
    let caller = OwnUser.caller(&Presented::in_http(request.headers(), request.extensions())).await;
    caller.map_err(|_| {
        ApiError::forbidden("this link is private: only the user who ran `sliceprof dashboard` can open it")
    })?;
    if !is_for_dashboard(&request) {
        return Err(ApiError::not_found("there is no such page").into());
    }
    // The gate here has checked the site, which the coordinator would not know for its own.
    let kept = [header::CONTENT_TYPE, header::COOKIE];
    let mut headers = HeaderMap::from_iter(
        kept.into_iter().filter_map(|name| Some((name.clone(), request.headers().get(name)?.clone()))),
    );
    headers.insert(header::HOST, HeaderValue::from_static("localhost"));
    (*request.headers_mut(), *request.version_mut()) = (headers, Version::HTTP_2);

    let connection = match &mut *relay.connection.lock().await {
        Some(open) => open.clone(),
        closed => closed.insert(relay.dialer.connect().await?).clone(),
    };
    match connection.oneshot(request.map(tonic::body::Body::new)).await {
        Ok(response) => Ok(response.map(Body::new)),
        Err(_) => {
            *relay.connection.lock().await = None;
            Err(ApiError::unavailable("the coordinator does not answer").into())
        }
    }
}
