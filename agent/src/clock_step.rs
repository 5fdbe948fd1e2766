//! Tells when a job host's clock was stepped during a window. Profilers time their windows and events by that clock.

use std::time::Duration;

use sliceprof_core::HostInstant;
use sliceprof_core::time::{human, nanos};
use sliceprof_trace::xspace::TraceInfo;

/// Far more than the error of a measured clock offset.
const MARGIN: Duration = Duration::from_millis(500);

/// What the agent saw of a window on its monotonic clock.
pub struct Observed {
    /// The window's start on the profiler's clock.
    pub start: HostInstant,
    pub window: Duration,
    /// From the window's start to the trace's last byte.
    pub elapsed: Duration,
    /// The step in nanoseconds that the agent's own clock took, where that is the profiler's too.
    pub step: i64,
}

pub fn warning(info: &TraceInfo, seen: &Observed) -> Option<String> {
    let claimed = info.stop.map(|stop| stop.0.saturating_sub(seen.start.0));
    // A trace cannot end after it arrived, unless its clock jumped ahead.
    let excess = claimed.map_or(0, |claimed| claimed.saturating_sub(nanos(seen.elapsed)));
    let step = match seen.step {
        0 => Some(excess).filter(|excess| *excess > nanos(MARGIN))?,
        step => step,
    };
    let (size, direction) =
        (human(Duration::from_nanos(step.unsigned_abs())), if step > 0 { "ahead" } else { "back" });
    let recorded =
        claimed.map(|claimed| Duration::from_nanos(claimed.saturating_sub(step).max(0).unsigned_abs()));
    let shortened = match recorded.filter(|recorded| *recorded + MARGIN < seen.window) {
        Some(recorded) => format!(
            "the trace holds only about {} of the {} window, and ",
            human(recorded),
            human(seen.window)
        ),
        None => String::new(),
    };
    Some(format!(
        "the host's clock jumped {direction} by about {size} during the window, so {shortened}times across the jump are \
         wrong; capture again"
    ))
}
