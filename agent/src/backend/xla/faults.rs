//! What to tell the user when a server gives no trace.

use std::io;

use sliceprof_core::time::human;
use sliceprof_core::{Address, Outcome};

use super::rpc::RpcError;
use super::{ANSWER_TIMEOUT, reply};
use crate::error::TargetError;

pub const FREEZE_HINT: &str = "if this is JAX 0.5 to 0.8 and the job no longer steps, the host tracer has frozen it; \
                               restart it, and upgrade to JAX 0.9 or start its server with sliceprof.start_server";
pub const GIL_HINT: &str = "a job that keeps the GIL, as in a long C call, holds up the host tracer and leaves the \
                            profiler locked until it lets go; --host-tracer-level 0 needs no GIL";

pub fn not_listening(address: &Address, cause: &io::Error) -> TargetError {
    let port = address.port;
    let message = match cause.kind() {
        io::ErrorKind::ConnectionRefused => format!(
            "nothing listens on {address}; call jax.profiler.start_server({port}) in the job, after any \
             jax.distributed.initialize (PyTorch/XLA: server = xp.start_server({port}))"
        ),
        _ => format!("cannot connect to {address}: {cause}; check the name and the network"),
    };
    TargetError::new(Outcome::Unreachable, message)
}

pub fn no_handover(address: &Address, causes: &[String]) -> TargetError {
    let tried = if causes.is_empty() { String::new() } else { format!(" ({})", causes.join("; ")) };
    TargetError::failed(format!(
        "the server at {address} can only write its trace to a file, as PyTorch/XLA's does, and shares no folder \
         with us{tried}; run an agent on its host, or give --shared-dir a folder or gs:// prefix that both reach"
    ))
}

pub fn silent(address: &Address) -> TargetError {
    let waited = human(ANSWER_TIMEOUT);
    TargetError::new(
        Outcome::Unreachable,
        format!(
            "{address} did not answer in {waited}; check the firewall, and that the process is not frozen"
        ),
    )
}

pub fn busy(address: &Address) -> TargetError {
    let message = format!(
        "another session holds the profiler at {address}: the job's own start_trace, XProf, another sliceprof, \
         or a capture that timed out and still waits for the job's GIL, as it does for good in a frozen JAX 0.5 \
         to 0.8; capture again when it ends"
    );
    TargetError::new(Outcome::Busy, message)
}

/// A Profile call that failed after the profiler had been found ready.
pub fn broken(address: &Address, error: &RpcError) -> TargetError {
    match error {
        _ if error.is_busy() => busy(address),
        _ if error.is_empty_trace() => TargetError::new(Outcome::Empty, crate::backend::NO_EVENTS),
        RpcError::Status { code, message }
            if *code == tonic::Code::ResourceExhausted
                || message.to_ascii_lowercase().contains("serializ") =>
        {
            reply::too_large(message)
        }
        RpcError::Status { code: tonic::Code::Unavailable | tonic::Code::Cancelled, .. }
        | RpcError::Transport(_) => TargetError::new(
            Outcome::Lost,
            format!(
                "{address} went away before it gave its trace ({error}); the process exited, restarted or was preempted"
            ),
        ),
        RpcError::Status { message, .. } => TargetError::failed(format!(
            "the profiler at {address} failed: {message}; check the tracer options and the job's log"
        )),
    }
}
