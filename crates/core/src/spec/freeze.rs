//! The profiler servers that a capture can freeze.
//!
//! With the host tracer on, XLA's Python hook used to import a TensorFlow module. In JAX 0.5 to 0.8 without
//! TensorFlow, the hook then deadlocks on the GIL when it stops, and the job never steps again. So wherever a server
//! might be one of those, only its devices are recorded.

/// What to tell the user before the window, and to keep with the trace.
pub const WARNING: &str = "the host tracer is left off, because it can freeze JAX 0.5 to 0.8 for good and this \
    server may be one, so only devices are recorded; use `sliceprof run`, or upgrade to JAX 0.9. Or give \
    --freeze-immune, if the job is not one of those, calls sliceprof.start_server, has TensorFlow installed or has \
    taken a trace of its own";

/// Why such a server's trace has no events.
pub fn why_empty() -> String {
    format!("no device recorded an event, as on a CPU, and {WARNING}")
}
