//! Instants on the two kinds of clock, and durations as people write them.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::{Span, SpanRelativeTo, Timestamp};
use serde::{Deserialize, Serialize};

use crate::ApiError;

/// Unix nanoseconds on the coordinator's clock, which windows are planned on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RefInstant(pub i64);

/// Unix nanoseconds as one host's clock reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostInstant(pub i64);

/// A machine's time of day, which may be stepped at any moment. Tests give each process its own.
#[derive(Clone)]
pub struct WallClock(Arc<dyn Fn() -> SystemTime + Send + Sync>);

impl WallClock {
    /// Wall and monotonic time disagree by more than this only if the wall clock was stepped.
    pub const MIN_STEP: Duration = Duration::from_millis(20);

    pub fn new(read: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }

    pub fn now(&self) -> SystemTime {
        self.0()
    }
}

/// The stretch of time that every target records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub start: RefInstant,
    pub duration: Duration,
}

impl Window {
    pub fn end(&self) -> RefInstant {
        self.start + self.duration
    }
}

impl RefInstant {
    /// The time from `earlier` to this instant, or zero if that is negative.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }

    pub fn timestamp(self) -> Timestamp {
        // jiff spans 20,000 years and an i64 of nanoseconds 584, so the default is never used.
        Timestamp::from_nanosecond(self.0.into()).unwrap_or_default()
    }

    /// RFC 3339 in UTC with nine decimals, so that the texts sort as the instants do.
    pub fn rfc3339(self) -> String {
        format!("{:.9}", self.timestamp())
    }

    /// As XProf's own sessions begin their names.
    pub fn session_stamp(self) -> String {
        self.timestamp().strftime("%Y_%m_%d_%H_%M_%S").to_string()
    }

    pub fn from_rfc3339(text: &str) -> Option<Self> {
        text.parse::<Timestamp>().ok()?.as_nanosecond().try_into().ok().map(Self)
    }
}

impl From<SystemTime> for RefInstant {
    fn from(time: SystemTime) -> Self {
        Self(unix_nanos(time))
    }
}

impl From<SystemTime> for HostInstant {
    fn from(time: SystemTime) -> Self {
        Self(unix_nanos(time))
    }
}

impl Add<Duration> for RefInstant {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for RefInstant {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

fn unix_nanos(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanos)
}

pub fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Reads `500ms`, `2s`, `1.5m`, `1h 30m` or `7d`. A bare number other than 0 is refused: its unit would be a guess.
pub fn parse_duration(text: &str) -> Result<Duration, ApiError> {
    let span = if text.trim() == "0" { Ok(Span::new()) } else { text.trim().parse::<Span>() };
    let signed =
        span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())).map_err(|_| {
            ApiError::invalid(format!(
                "{text:?} is not a duration; write a number and a unit, as in 500ms, 2s or 1h"
            ))
        })?;
    signed
        .try_into()
        .map_err(|_| ApiError::invalid(format!("{text:?} is negative; give a duration such as 2s")))
}

/// A measured time in nanoseconds, to three significant figures and in the unit that suits.
pub fn measured(ns: f64) -> String {
    let (value, unit) = match ns.abs() {
        ..0.5 => return "0 ms".into(),
        ..999.5e3 => (ns / 1e3, "µs"),
        ..999.5e6 => (ns / 1e6, "ms"),
        ..180e9 => (ns / 1e9, "s"),
        ..3600e9 => (ns / 60e9, "min"),
        _ => (ns / 3600e9, "h"),
    };
    format!("{} {unit}", three_figures(value))
}

/// As [`measured`], without trailing zeros: a limit of 2 s is exact.
pub fn human(duration: Duration) -> String {
    let text = measured(duration.as_nanos() as f64);
    match text.split_once(' ') {
        Some((value, unit)) if value.contains('.') => {
            format!("{} {unit}", value.trim_end_matches('0').trim_end_matches('.'))
        }
        _ => text,
    }
}

/// For a number under 1,000.
pub fn three_figures(value: f64) -> String {
    let decimals = usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995);
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, ms) in
            [("2s", 2000), (" 500ms ", 500), ("1.5m", 90_000), ("1h 30m", 5_400_000), ("1d", 86_400_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["2", "", "-2s", "soon", "1e400s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_written_to_three_figures() {
        let written =
            [140, 1_250, 300_000, 2_000_000, 3_600_000_000].map(|us| human(Duration::from_micros(us)));
        assert_eq!(written, ["140 µs", "1.25 ms", "300 ms", "2 s", "1 h"]);
        assert_eq!([0.0, 2e9, -30e6, 999.7e6].map(measured), ["0 ms", "2.00 s", "-30.0 ms", "1.00 s"]);
    }

    #[test]
    fn an_instant_survives_its_text() {
        let instant = RefInstant(1_798_174_898_120_000_000);
        assert_eq!(instant.rfc3339(), "2026-12-25T05:01:38.120000000Z");
        assert_eq!(RefInstant::from_rfc3339(&instant.rfc3339()), Some(instant));
    }
}
