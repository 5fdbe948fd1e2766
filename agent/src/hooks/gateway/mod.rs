//! The only way to a hooked process's profiler.
//!
//! XLA's server checks no caller, and aborts the job if a reply passes 2 GiB. So under `run` it has no port: the
//! hook hands the agent its one connection. The agent holds the public [`port`], admits a [`caller`] by its user, and
//! passes each [`call`] on in a form that cannot harm the job.

mod call;
mod caller;
mod port;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::call::Gateway;
use self::port::{Port, Visit};
use super::hook::Hook;
use super::message::Ask;
use crate::agent::Agent;
use crate::backend::xla::Client;

/// The hook needs the GIL to answer, which a compilation or a long C call may keep.
const SERVE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Runs until it is dropped, when the process has gone.
pub async fn serve_forever(agent: &Agent, hook: &Arc<Hook>) {
    if hook.is_helper {
        hook.needs_port.cancelled().await;
    }
    if let Err(cause) = serve(agent, hook).await {
        agent.hooks.say_once("gateway", &format!("{cause}; the job runs on, and cannot be captured"));
    }
    hook.tell(Ask::Served);
    std::future::pending().await
}

async fn serve(agent: &Agent, hook: &Arc<Hook>) -> Result<(), String> {
    let Some(settings) = agent.hooks.settings() else { return Ok(()) };
    let server = watch::Sender::new(None);
    let gateway = Arc::new(Gateway::new(hook.clone(), server.subscribe(), agent.config.state_dir.clone()));
    let ended = CancellationToken::new();
    // A forked child keeps the server's end of the connection open, so the calls would never fail by themselves.
    let _at_the_end = scopeguard::guard((), |()| {
        server.borrow().iter().for_each(|server: &Arc<Client>| server.hang_up());
        ended.cancel();
    });

    let open = |first| {
        let port = Port::open(first, settings.is_exposed)?;
        hook.state.lock().port = Some(port.number);
        agent.hooks.changed.notify_one();
        Ok::<_, String>(port)
    };
    let mut port = open(settings.first_port)?;
    // Without a server the process keeps its port, and so stays a target whose stacks can be taken.
    let keep_connected = async {
        if !hook.has_server {
            hook.tell(Ask::Served);
            return std::future::pending().await;
        }
        loop {
            let connected = connect(hook).await.map(Arc::new);
            server.send_replace(connected.as_ref().ok().cloned());
            hook.tell(Ask::Served);
            match connected {
                Ok(client) => client.closed().await,
                Err(cause) if hook.exit().is_none() => {
                    break agent
                        .hooks
                        .say_once("server", &format!("{cause}; the job runs on, and cannot be traced"));
                }
                Err(_) => break,
            }
        }
        std::future::pending().await
    };
    let accept = async {
        loop {
            match port.next().await {
                Visit::Caller(socket, tenancy) => {
                    let caller =
                        caller::serve(gateway.clone(), socket, settings.is_exposed, ended.clone(), tenancy);
                    agent.hooks.callers.spawn(caller);
                }
                Visit::Eviction(eviction) => {
                    // The job waits for the eviction to be dropped, and may want the next port too.
                    let next = open(port.number.saturating_add(1))?;
                    std::mem::replace(&mut port, next).leave(eviction).await;
                }
            }
        }
    };
    tokio::select! {
        failed = accept => failed,
        never = keep_connected => never,
    }
}

async fn connect(hook: &Hook) -> Result<Client, String> {
    let failed = |cause: &dyn std::fmt::Display| format!("the profiler server did not start: {cause}");
    hook.ask::<()>(Ask::Serve, SERVE_TIMEOUT).await.map_err(|cause| failed(&cause))?;
    let handed = hook.state.lock().server.take().ok_or_else(|| failed(&"its connection did not arrive"))?;
    let connected = async {
        let socket = std::net::TcpStream::from(handed);
        socket.set_nonblocking(true)?;
        Client::over(TcpStream::from_std(socket)?).await
    };
    connected.await.map_err(|cause| failed(&cause))
}
