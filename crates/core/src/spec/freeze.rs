//! The profiler servers that a capture can freeze.
//!
//! With the host tracer on, XLA's Python hook used to import a TensorFlow module. In JAX 0.5 to 0.8 without
//! TensorFlow, the hook then deadlocks on the GIL when it stops, and the job never steps again.

use serde::{Deserialize, Serialize};

/// What a server has shown of itself, without running the host tracer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FreezeRisk {
    #[default]
    None,
    /// It is of an age at which safe and affected servers look alike. It is recorded as asked.
    Possible,
    /// It looks like JAX 0.6 to 0.8. Only its devices are recorded.
    Likely,
}

const REMEDIES: &str = "upgrade to JAX 0.9, or use `sliceprof run` or sliceprof.start_server, which make the job \
                        immune and tell its agent. Give --freeze-immune for such a job in a direct capture, or one \
                        that has TensorFlow installed or has taken a trace of its own";

impl FreezeRisk {
    /// What to tell the user before the window, and to keep with the trace.
    pub fn warning(self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Possible => Some(format!(
                "if this is JAX 0.5 or 0.6, the host tracer can freeze the job for good (JAX 0.4, PyTorch/XLA and \
                 TensorFlow are safe); give --host-tracer-level 0, or {REMEDIES}"
            )),
            Self::Likely => Some(format!(
                "the host tracer is left off, because it can freeze JAX 0.5 to 0.8 for good and this server looks \
                 like one, so only devices are recorded; {REMEDIES}"
            )),
        }
    }

    /// Why the trace has no events, if this is the reason.
    pub fn why_empty(self) -> Option<String> {
        let warning = self.warning().filter(|_| self == Self::Likely)?;
        Some(format!("no device recorded an event, as on a CPU, and {warning}"))
    }
}
