//! Errors as gRPC statuses, and back.

use std::error::Error;

use sliceprof_core::{ApiError, ErrorCode};
use tonic::{Code, Status};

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
            return ApiError::precondition(message);
        }
        (None, _) => ErrorCode::Unavailable,
    };
    match std::error::Error::source(&status) {
        Some(cause) => transport_failure("the coordinator", cause),
        None => ApiError::new(kind, status.message()),
    }
}

/// Words a transport error by its root cause. A rejected certificate will not get better by waiting.
pub fn transport_failure(whom: &str, error: &(dyn Error + 'static)) -> ApiError {
    let root =
        std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string();
    if root.to_ascii_lowercase().contains("certificate") || root.contains("fatal alert") {
        let message = format!("TLS with {whom} failed: {root}; check --tls-ca, --tls-cert and --tls-key");
        return ApiError::new(ErrorCode::Unauthenticated, message);
    }
    ApiError::unavailable(format!("cannot reach {whom}: {root}"))
}
