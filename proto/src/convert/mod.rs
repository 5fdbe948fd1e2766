//! Between the core's types and the wire's. Whatever comes off the wire is checked here.

mod capture;
mod link;
mod schedule;
mod spec;
mod spool;
mod status;
mod target;

use std::time::Duration;

use sliceprof_core::{ApiError, ErrorCode, RefInstant};
use tonic::{Code, Status};

const SECOND: i64 = 1_000_000_000;
const CODES: [(ErrorCode, Code); 8] = [
    (ErrorCode::Invalid, Code::InvalidArgument),
    (ErrorCode::NotFound, Code::NotFound),
    (ErrorCode::Unauthenticated, Code::Unauthenticated),
    (ErrorCode::Forbidden, Code::PermissionDenied),
    (ErrorCode::Conflict, Code::AlreadyExists),
    (ErrorCode::Limit, Code::ResourceExhausted),
    (ErrorCode::Precondition, Code::FailedPrecondition),
    (ErrorCode::Unavailable, Code::Unavailable),
];

pub fn status_from(error: ApiError) -> Status {
    let code = CODES.iter().find(|(kind, _)| *kind == error.kind).map_or(Code::Unknown, |(_, code)| *code);
    // The message travels in a header, and may quote a caller's text of any length.
    Status::new(code, error.message.chars().take(1500).collect::<String>())
}

/// Any status that no refusal maps to comes from the transport, and so is worth another try.
pub fn error_from_status(status: Status) -> ApiError {
    let kind = match (CODES.iter().find(|(_, code)| *code == status.code()), status.code()) {
        (Some((kind, _)), _) => *kind,
        (None, Code::OutOfRange) => ErrorCode::Limit,
        (None, Code::Unimplemented) => {
            let message =
                "the server lacks this call; check that it is a sliceprof coordinator, and upgrade it";
            return ApiError::new(ErrorCode::Precondition, message);
        }
        (None, _) => ErrorCode::Unavailable,
    };
    match std::error::Error::source(&status) {
        Some(cause) => crate::dial::transport_failure("the coordinator", cause),
        None => ApiError::new(kind, status.message()),
    }
}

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
