//! A zero-length session with every tracer off. It shows that the profiler is free, and carries its clock.

use std::io::BufReader;
use std::time::{Duration, SystemTime};

use prost::Message;
use sliceprof_core::{Exchange, HostInstant, Outcome};
use sliceprof_proto::xla::ProfileOptions;
use sliceprof_proto::xla::profile_options::DeviceType;
use sliceprof_trace::xspace;
use tokio::time::{Instant, sleep, timeout};

use super::faults::{busy, silent};
use super::handover::Handover;
use super::rpc::{Client, RpcError};
use super::{ANSWER_TIMEOUT, BUSY_RETRY, NOWHERE, reply, request};
use crate::error::TargetError;

/// A session that we have just cancelled, or another client's clock probe, lets go within this.
const BUSY_TIMEOUT: Duration = Duration::from_millis(250);

pub enum Probed {
    /// Some servers do not tell their time.
    Free(Option<Exchange>),
    /// The server writes its trace to a file, and for this reason that file did not reach us.
    NotHandedOver(String),
}

pub fn options() -> ProfileOptions {
    ProfileOptions { version: 1, device_type: DeviceType::Cpu.into(), ..ProfileOptions::default() }
}

pub async fn probe(client: &Client, handover: Option<&Handover>) -> Result<Probed, TargetError> {
    let (address, give_up) = (client.address(), Instant::now() + BUSY_TIMEOUT);
    loop {
        let request = request(options(), handover).encode_to_vec();
        let sent = HostInstant::from(SystemTime::now()).0;
        let answer = timeout(ANSWER_TIMEOUT, client.call("Profile", &request)).await;
        let received = HostInstant::from(SystemTime::now()).0;
        let (start, stop) = match (answer, handover) {
            (Err(_), None) => return Err(silent(address)),
            (Err(_), Some(_)) => return Ok(Probed::NotHandedOver("it hangs when it writes there".into())),
            (Ok(Ok(body)), None) => reply::times(&body),
            (Ok(Ok(_)), Some(handover)) => {
                let scan = |file, length| xspace::scan(BufReader::new(file), length);
                let read = timeout(ANSWER_TIMEOUT, handover.read(scan)).await;
                match read.map_err(Into::into).flatten().flatten() {
                    Ok((facts, _)) => (facts.start, facts.stop),
                    Err(cause) => {
                        return Ok(Probed::NotHandedOver(format!("we cannot read its file: {cause}")));
                    }
                }
            }
            (Ok(Err(error)), _) if error.is_busy() && Instant::now() < give_up => {
                sleep(BUSY_RETRY).await;
                continue;
            }
            (Ok(Err(error)), _) if error.is_busy() => return Err(busy(address)),
            // Older servers report a session with no events as an error.
            (Ok(Err(RpcError::Status { code: tonic::Code::Unavailable, .. })), _) => (None, None),
            (Ok(Err(RpcError::Status { message, .. })), _)
                if handover.is_some() || message.contains(NOWHERE) =>
            {
                return Ok(Probed::NotHandedOver(format!("it cannot write there: {message}")));
            }
            (Ok(Err(RpcError::Status { code, message })), _) if code != tonic::Code::Unimplemented => {
                return Err(TargetError::failed(format!(
                    "the profiler at {address} refused a session: {message}; see the job's log"
                )));
            }
            (Ok(Err(error)), _) => {
                let message = format!(
                    "{address} answers, but not as a profiler server ({error}); check the port, or for a Pathways \
                     job use --backend pathways"
                );
                return Err(TargetError::new(Outcome::Unreachable, message));
            }
        };
        let exchange =
            start.map(|start| Exchange { sent, arrived: start.0, left: stop.unwrap_or(start).0, received });
        return Ok(Probed::Free(exchange));
    }
}
