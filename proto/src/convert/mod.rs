//! Between the core's types and the wire's. Whatever comes off the wire is checked here.

mod capture;
mod link;
mod schedule;
mod spec;
mod spool;
mod status;
mod target;

use std::time::Duration;

use sliceprof_core::{ApiError, RefInstant};

const SECOND: i64 = 1_000_000_000;

/// Converts between a core enum and the wire enum with the same variants. Unknown values become `$unknown`.
macro_rules! same_variants {
    ($core:ty, $wire:ty, $unknown:ident, [$($variant:ident),+]) => {
        impl From<$core> for $wire {
            fn from(value: $core) -> Self {
                match value { $(<$core>::$variant => Self::$variant),+ }
            }
        }
        impl From<$wire> for $core {
            fn from(value: $wire) -> Self {
                match value { $(<$wire>::$variant => Self::$variant,)+ <$wire>::Unspecified => Self::$unknown }
            }
        }
    };
}

use same_variants;

/// proto3 has no unset string: empty stands for it.
fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn duration(field: &str, wire: Option<prost_types::Duration>) -> Result<Option<Duration>, ApiError> {
    let negative = |_| ApiError::invalid(format!("{field} is negative; give a duration such as 2s"));
    wire.map(Duration::try_from).transpose().map_err(negative)
}

fn wire_duration(duration: Option<Duration>) -> Option<prost_types::Duration> {
    duration
        .map(|duration| duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 }))
}

fn timestamp(RefInstant(nanos): RefInstant) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: nanos.div_euclid(SECOND), nanos: nanos.rem_euclid(SECOND) as i32 }
}

fn instant(timestamp: Option<prost_types::Timestamp>) -> RefInstant {
    let prost_types::Timestamp { seconds, nanos } = timestamp.unwrap_or_default();
    RefInstant(seconds.saturating_mul(SECOND).saturating_add(nanos.into()))
}
