use serde::{Deserialize, Serialize};

/// Why a request was turned down. The message names the thing, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ErrorCode,
    pub message: String,
    /// Set where a capture that ended for the same cause would give one.
    pub reason: Option<Reason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    Invalid,
    NotFound,
    Unauthenticated,
    Forbidden,
    /// The name or request id is taken by something else.
    Conflict,
    /// One of the operator's limits is reached.
    Limit,
    /// The request is sound, but not in the present state.
    Precondition,
    /// Something we depend on failed; the same request may work later.
    Unavailable,
}

impl ApiError {
    pub fn new(kind: ErrorCode, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), reason: None }
    }

    pub fn because(self, reason: Reason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Unavailable, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::NotFound, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Forbidden, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Conflict, message)
    }

    pub fn limit(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Limit, message)
    }

    pub fn precondition(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Precondition, message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
pub enum Reason {
    Partial,
    NothingCaptured,
    TooFewHosts,
    TooFewSteps,
    NoStepMarkers,
    Cancelled,
    InvalidSpec,
    JobNotFound,
    JobNotReady,
    JobBusy,
    LogdirForbidden,
    LogdirUnwritable,
}
