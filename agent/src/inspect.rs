//! What a trace says about itself: is it worth keeping, when did it start, and what should the user know?

use std::time::Duration;

use sliceprof_core::time::{human, nanos};
use sliceprof_core::{HostInstant, Outcome, TargetResult};
use sliceprof_trace::xspace::TraceInfo;

use crate::backend::NO_EVENTS;
use crate::error::TargetError;

/// A profiler that is on time starts about 0.2 ms late, and a few more on a busy host.
const LATE: Duration = Duration::from_millis(10);
/// Device events that cover less of the trace than this have probably filled their buffer.
const MIN_COVERAGE: f64 = 0.5;

pub fn check_events(info: &TraceInfo) -> Result<(), TargetError> {
    if info.events > 0 {
        return Ok(());
    }
    Err(TargetError::new(
        Outcome::Empty,
        notes(info).fold(NO_EVENTS.into(), |all: String, note| format!("{all}; {note}")),
    ))
}

fn notes(info: &TraceInfo) -> impl Iterator<Item = String> {
    info.notes.iter().map(|note| format!("the profiler says: {note}"))
}

/// Fills in the start, the shift and the warnings. `start` is the window's, on the profiler's clock.
pub fn align(info: &TraceInfo, start: HostInstant, window: Duration, result: &mut TargetResult) {
    let delay = info.start.map(|actual| actual.0.saturating_sub(start.0));
    let device_lag = device_lag(info, start, window);
    // The devices' events are what a trace is taken for, so their start is the one that counts towards the skew.
    let recording = delay.map(|nanos| if nanos > 0 { nanos.saturating_add(device_lag) } else { nanos });
    result.start_delay_us = recording.map(|nanos| nanos.div_euclid(1000));
    result.shift_ns = Some(delay.unwrap_or(0).max(0));
    result.original_hostname.clone_from(&info.hostname);
    result.warnings.extend(start_warning(delay));
    result.warnings.extend(device_start_warning(info, device_lag, window));
    result.warnings.extend(coverage_warning(info, device_lag, window));
    result.warnings.extend(notes(info));
}

fn start_warning(delay_nanos: Option<i64>) -> Option<String> {
    let Some(delay) = delay_nanos else {
        return Some("the trace does not say when it started, so it is not aligned with the others".into());
    };
    let gap = Duration::from_nanos(delay.unsigned_abs());
    if delay < 0 {
        Some(format!(
            "started {} early (the server ignores start times), so it is left unshifted",
            human(gap)
        ))
    } else {
        (gap > LATE)
            .then(|| format!("started {} late; it is aligned, but lacks the window's beginning", human(gap)))
    }
}

/// How long after the profiler its device tracer may have begun to record, in nanoseconds.
///
/// XLA stamps the start, starts its tracers, and only then counts the duration. So a late tracer makes the session
/// outlast the window, and a device that was merely idle does not.
fn device_lag(info: &TraceInfo, start: HostInstant, window: Duration) -> i64 {
    let Some((first_event, _)) = info.device_span_ns else { return 0 };
    let overrun = info.stop.map(|stop| stop.0.saturating_sub(start.0).saturating_sub(nanos(window)));
    first_event.min(overrun.unwrap_or(0)).max(0)
}

fn device_start_warning(info: &TraceInfo, lag: i64, window: Duration) -> Option<String> {
    let first_event = Duration::from_nanos(info.device_span_ns?.0.max(0).unsigned_abs());
    // An early stop hides the overrun, so a long gap is told of without it.
    (lag > nanos(LATE) || first_event > LATE.max(window / 2)).then(|| {
        format!(
            "device events begin {} after the trace does: the device tracer started late, or the device was idle; \
             a longer window makes up for it",
            human(first_event)
        )
    })
}

fn coverage_warning(info: &TraceInfo, device_lag: i64, window: Duration) -> Option<String> {
    // The session also lasts while slow tracers start and stop, when there is nothing to record.
    let session = info.start.zip(info.stop).map(|(start, stop)| stop.0.saturating_sub(start.0));
    let longest = nanos(window.saturating_add(window / 4));
    let span = session.filter(|span| (1..=longest).contains(span)).unwrap_or(nanos(window)).max(1);
    let covered = info
        .device_span_ns
        .map(|(_, end)| (end.saturating_sub(device_lag) as f64 / span as f64).clamp(0.0, 1.0));
    let share =
        covered.map(|share| format!("device events cover the first {:.0}% of the window", share * 100.0));
    match (info.dropped_events, share) {
        (true, Some(share)) => {
            Some(format!("the profiler dropped events, and {share}; use a shorter window"))
        }
        (true, None) => Some("the profiler dropped events; use a shorter window".into()),
        (false, Some(share)) if covered < Some(MIN_COVERAGE) => {
            Some(format!("{share}: the device's buffer filled, or the job stalled; use a shorter window"))
        }
        (false, _) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    /// A window of 1 s whose profiler started 1 ms late: the start delay and the shift in ms, and the warnings.
    fn aligned(stop_ms: i64, device_span_ms: (i64, i64)) -> (i64, i64, Vec<String>) {
        let info = TraceInfo {
            start: Some(HostInstant(MS)),
            stop: Some(HostInstant(stop_ms * MS)),
            device_span_ns: Some((device_span_ms.0 * MS, device_span_ms.1 * MS)),
            ..TraceInfo::default()
        };
        let mut result = TargetResult::default();
        align(&info, HostInstant(0), Duration::from_secs(1), &mut result);
        (result.start_delay_us.unwrap() / 1000, result.shift_ns.unwrap() / MS, result.warnings)
    }

    #[test]
    fn a_device_tracer_that_starts_late_delays_the_start_but_does_not_shift_the_file() {
        let (delay, shift, warnings) = aligned(2501, (1500, 2490));
        assert_eq!((delay, shift, warnings.len()), (1501, 1, 1));
        assert!(warnings[0].contains("started late"), "{warnings:?}");
    }

    #[test]
    fn a_device_that_is_idle_at_first_does_not_delay_the_start() {
        assert_eq!(aligned(1000, (400, 990)), (1, 1, vec![]));
    }

    #[test]
    fn a_device_tracer_that_stops_late_neither_delays_the_start_nor_has_filled_its_buffer() {
        assert_eq!(aligned(3001, (0, 990)), (1, 1, vec![]));
    }
}
