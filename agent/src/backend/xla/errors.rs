//! What to tell the user when a server gives no trace.

use std::io;

use sliceprof_core::{Address, Outcome};

use super::rpc::RpcError;
use crate::backend::{NO_EVENTS, no_answer, went_away};
use crate::error::TargetError;

pub const FREEZE_HINT: &str = "if this is JAX 0.5 to 0.8 and the job no longer steps, the host tracer has frozen it; \
                               restart it with `sliceprof run` or sliceprof.start_server, or upgrade to JAX 0.9";
pub const CRASH_HINT: &str = "if this is JAX 0.5 to 0.8, the host tracer may have crashed it; \
                              upgrade to JAX 0.9, or start the job with `sliceprof run`";
pub const GIL_HINT: &str = "a job that keeps the GIL, as in a long C call, holds up the host tracer and leaves the \
                            profiler locked until it lets go; --host-tracer-level 0 needs no GIL";

pub fn not_listening(address: &Address, cause: &io::Error) -> TargetError {
    let port = address.port;
    let message = match cause.kind() {
        io::ErrorKind::ConnectionRefused => format!(
            "nothing listens on {address}; start the job with `sliceprof run --`, and wait until JAX is up. To reach it from \
             another host or by a host's name, give `run` --expose-profiler, or capture through a coordinator. Or call \
             jax.profiler.start_server({port}) in the job, after any jax.distributed.initialize (PyTorch/XLA: server = xp.start_server({port}))"
        ),
        _ => format!("cannot connect to {address}: {cause}; check the name and the network"),
    };
    TargetError::new(Outcome::Unreachable, message)
}

pub fn no_shared_dir(address: &Address, causes: &[String]) -> TargetError {
    let tried = if causes.is_empty() { String::new() } else { format!(" ({})", causes.join("; ")) };
    TargetError::failed(format!(
        "the server at {address} can only write its trace to a file, as PyTorch/XLA's does, and shares no folder \
         with us{tried}; run an agent on its host, or give --shared-dir a folder or gs:// prefix that both reach"
    ))
}

pub fn too_large(evidence: &str) -> TargetError {
    TargetError::failed(format!(
        "the trace passes protobuf's limit of 2 GiB ({evidence}); use a shorter window or lower tracer levels"
    ))
}

pub fn call_failed(address: &Address, error: RpcError) -> TargetError {
    let busy = "the job's own start_trace, XProf, another sliceprof, or a capture that timed out and still waits for \
                the job's GIL, as it does for good in a frozen JAX 0.5 to 0.8; capture again when it ends";
    match error {
        RpcError::Disconnected(cause) => went_away(address, &cause),
        RpcError::Refused(why) => {
            TargetError::new(Outcome::Unreachable, format!("{address} refuses us: {why}"))
        }
        RpcError::TimedOut => no_answer(address),
        RpcError::Busy => TargetError::new(Outcome::Busy, format!("{error} at {address}: {busy}")),
        RpcError::NoEvents => TargetError::new(Outcome::Empty, NO_EVENTS),
        RpcError::TooLarge(evidence) => too_large(&evidence),
        RpcError::Unimplemented | RpcError::Unparsed | RpcError::WritesFiles | RpcError::Failed(_) => {
            TargetError::failed(format!(
                "the profiler at {address} failed: {error}; check the tracer options and the job's log"
            ))
        }
    }
}
