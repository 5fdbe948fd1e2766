//! Why an object has no capture or schedule, as its status gives it.

use sliceprof_coordinator::CreateScheduleError;
use sliceprof_core::{ApiError, ErrorCode, Reason};

use crate::crd::status::StatusReason;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub reason: StatusReason,
    pub message: String,
}

impl From<ApiError> for Rejection {
    fn from(error: ApiError) -> Self {
        let reason = match error.kind {
            ErrorCode::Limit => StatusReason::LimitReached,
            ErrorCode::Unavailable => StatusReason::Unavailable,
            _ => StatusReason::Capture(error.reason.unwrap_or(Reason::InvalidSpec)),
        };
        Self { reason, message: error.message }
    }
}

impl From<CreateScheduleError> for Rejection {
    fn from(error: CreateScheduleError) -> Self {
        match error {
            CreateScheduleError::NoStepReports(_) => {
                Self { reason: StatusReason::NoStepReports, message: error.to_string() }
            }
            CreateScheduleError::Other(error) => error.into(),
        }
    }
}
