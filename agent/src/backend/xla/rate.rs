//! Bounds a window by the rate at which the job makes events. A reply of over 2 GiB aborts the job.

use std::time::Duration;

use prost::Message;
use sliceprof_core::Outcome;
use sliceprof_core::time::{human, millis};
use sliceprof_proto::xla::ProfileOptions;
use sliceprof_trace::xspace::MAX_BYTES;
use tokio::time::timeout;

use super::errors::{GIL_HINT, call_failed};
use super::request::request;
use super::rpc::{Client, RpcError};
use crate::backend::Result;
use crate::error::TargetError;

const SAMPLE: Duration = Duration::from_millis(500);
/// Less than the coordinator waits for a target to be ready.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(12);
/// A window may be twice as busy as its sample.
const BUDGET: u64 = MAX_BYTES / 2;

#[derive(Clone, Copy)]
pub struct Bound {
    pub longest: Duration,
    bytes_per_second: f64,
}

impl Bound {
    pub fn cause(self) -> String {
        format!(
            "it was shortened to {}, because the job makes {:.0} MiB of events a second, and a reply of 2 GiB would \
             abort it; lower the tracer levels, or start the job with `sliceprof run`",
            human(self.longest),
            self.bytes_per_second / f64::from(1 << 20)
        )
    }
}

/// `None` if `window` is safe as it is.
pub async fn bound(client: &Client, options: ProfileOptions, window: Duration) -> Result<Option<Bound>> {
    // The sample would be nearly as long, and so no safer.
    if window <= SAMPLE * 2 {
        return Ok(None);
    }
    // Programs take the same room in any window. A tracer that does not start is for the window to report.
    let options = ProfileOptions {
        duration_ms: millis(SAMPLE),
        enable_hlo_proto: false,
        raise_error_on_start_failure: false,
        ..options
    };
    let sample =
        async { client.start("Profile", &request(options, None).encode_to_vec()).await?.length().await };
    let bytes = match timeout(SAMPLE_TIMEOUT, sample).await.map(|sample| sample.map_err(RpcError::from)) {
        Ok(Ok(bytes)) => bytes,
        Ok(Err(RpcError::NoEvents)) => 0,
        Ok(Err(error)) => return Err(call_failed(&client.address, error)),
        Err(_) => {
            let (sample, waited) = (human(SAMPLE), human(SAMPLE_TIMEOUT));
            let message = format!(
                "a sample of {sample} gave no trace in {waited}, so a longer window might abort the job; capture \
                 1 s or less, or start the job with `sliceprof run`. Or: {GIL_HINT}"
            );
            return Err(TargetError::new(Outcome::TimedOut, message));
        }
    };
    let bytes_per_second = bytes.max(1) as f64 / SAMPLE.as_secs_f64();
    let longest = Duration::from_secs_f64(BUDGET as f64 / bytes_per_second);
    Ok((longest < window).then_some(Bound { longest, bytes_per_second }))
}
