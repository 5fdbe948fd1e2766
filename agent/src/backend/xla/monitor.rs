//! `Monitor`, which only the profiler of TensorFlow's Cloud TPU runtime implements.

use std::time::Duration;

use prost::Message;
use sliceprof_core::Address;
use sliceprof_core::time::{human, millis};
use sliceprof_proto::xla::{MonitorRequest, MonitorResponse};
use tokio::time::timeout;

use super::ANSWER_TIMEOUT;
use super::faults::{busy, not_listening, silent};
use super::rpc::{Client, RpcError};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const RECEIVE_WINDOW: u32 = 64 << 10;
const GRPC_PREFIX: usize = 5;

/// One sample of `duration`, as text for people. The error gives the cause and the remedy.
pub async fn monitor(
    address: &Address,
    duration: Duration,
    level: i32,
    timestamp: bool,
) -> Result<String, String> {
    let connected = timeout(ANSWER_TIMEOUT, Client::connect(address, RECEIVE_WINDOW)).await;
    let client = connected
        .map_err(|_| silent(address).message)?
        .map_err(|cause| not_listening(address, &cause).message)?;
    let request = MonitorRequest { duration_ms: millis(duration), monitoring_level: level, timestamp };
    let patience = duration.saturating_add(REPLY_TIMEOUT);
    match timeout(patience, client.call("Monitor", &request.encode_to_vec())).await {
        Ok(Ok(reply)) => MonitorResponse::decode(reply.get(GRPC_PREFIX..).unwrap_or_default())
            .map(|response| response.data)
            .map_err(|cause| format!("{address} sent a sample that cannot be read: {cause}")),
        Ok(Err(RpcError::Status { code: tonic::Code::Unimplemented, .. })) => Err(format!(
            "{address} does not implement Monitor, as no server of JAX, PyTorch/XLA or open-source TensorFlow \
             does; leave out --monitoring_level and capture a trace"
        )),
        Ok(Err(error)) if error.is_busy() => Err(busy(address).message),
        Ok(Err(error)) => {
            Err(format!("{address} gave no sample ({error}); check the port and the job's log"))
        }
        Err(_) => Err(format!("{address} gave no sample in {}; see the job's log", human(patience))),
    }
}
