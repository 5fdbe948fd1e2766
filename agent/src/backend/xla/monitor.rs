//! `Monitor`, which only the profiler of TensorFlow's Cloud TPU runtime implements.

use std::time::Duration;

use prost::Message;
use sliceprof_core::Address;
use sliceprof_core::time::{human, millis};
use sliceprof_proto::xla::{MonitorRequest, MonitorResponse};

use super::connect;
use super::errors::call_failed;
use super::rpc::{GRPC_PREFIX, RpcError};
use crate::backend::Result;
use crate::error::TargetError;

const SAMPLE_TIMEOUT: Duration = Duration::from_secs(30);
const RECEIVE_WINDOW: u32 = 64 << 10;

/// One sample of `duration`, as text for people.
pub async fn monitor(address: &Address, duration: Duration, level: i32, timestamp: bool) -> Result<String> {
    let client = connect(address, RECEIVE_WINDOW).await?;
    let request = MonitorRequest { duration_ms: millis(duration), monitoring_level: level, timestamp };
    let limit = duration.saturating_add(SAMPLE_TIMEOUT);
    let cause = match client.call("Monitor", &request.encode_to_vec(), limit).await {
        Ok(reply) => match MonitorResponse::decode(reply.get(GRPC_PREFIX..).unwrap_or_default()) {
            Ok(response) => return Ok(response.data),
            Err(cause) => format!("sent a sample that cannot be read: {cause}"),
        },
        Err(RpcError::Busy) => return Err(call_failed(address, RpcError::Busy)),
        Err(RpcError::Unimplemented) => {
            "does not implement Monitor, as no server of JAX, PyTorch/XLA or open-source \
            TensorFlow does; leave out --monitoring_level and capture a trace"
                .into()
        }
        Err(RpcError::TimedOut) => format!("gave no sample in {}; see the job's log", human(limit)),
        Err(error) => format!("gave no sample ({error}); check the port and the job's log"),
    };
    Err(TargetError::failed(format!("{address} {cause}")))
}
