//! A zero-length session with every tracer off. It shows that the profiler is free, and carries its clock.

use std::io::BufReader;
use std::time::{Duration, SystemTime};

use backon::{ConstantBuilder, Retryable};
use prost::Message;
use sliceprof_core::{Exchange, HostInstant, Outcome};
use sliceprof_trace::xspace;
use tokio::time::timeout;

use super::errors::call_failed;
use super::reply;
use super::request::{probe_options, request};
use super::rpc::{Client, RpcError};
use super::transfer::{Transfer, TransferError};
use crate::backend::{REPLY_TIMEOUT, Result};
use crate::error::TargetError;

/// A session that we have just cancelled, or another client's preflight, releases the profiler within these tries.
const WHILE_BUSY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(5);

pub enum Preflight {
    /// Some servers do not tell their time.
    Free(Option<Exchange>),
    /// The server writes its trace to a file, and that file did not reach us.
    NoFile(TransferError),
}

pub async fn preflight(client: &Client, transfer: Option<&Transfer>) -> Result<Preflight> {
    let (address, now) = (&client.address, || HostInstant::from(SystemTime::now()).0);
    let call = || async {
        let (request, sent) = (request(probe_options(), transfer).encode_to_vec(), now());
        client.call("Profile", &request, REPLY_TIMEOUT).await.map(|reply| (sent, reply, now()))
    };
    let answered = call.retry(WHILE_BUSY).when(|error| matches!(error, RpcError::Busy)).await;
    let (sent, reply, received) = match answered {
        Ok(answered) => answered,
        Err(RpcError::NoEvents) => return Ok(Preflight::Free(None)),
        Err(error @ RpcError::WritesFiles) => return Ok(Preflight::NoFile(error.into())),
        Err(error @ (RpcError::Failed(_) | RpcError::TimedOut)) if transfer.is_some() => {
            return Ok(Preflight::NoFile(error.into()));
        }
        Err(error @ (RpcError::Disconnected(_) | RpcError::Unimplemented)) => {
            let message = format!(
                "{address} answers, but not as a profiler server ({error}); check the port, or for a Pathways job \
                 use --backend pathways"
            );
            return Err(TargetError::new(Outcome::Unreachable, message));
        }
        Err(error) => return Err(call_failed(address, error)),
    };
    let facts = match transfer {
        None => reply::read(&reply[..], |body, length| xspace::scan(body, length)).unwrap_or_default().0,
        Some(transfer) => {
            let read = transfer.read(|file, length| xspace::scan(BufReader::new(file), length));
            match timeout(REPLY_TIMEOUT, read).await.map_err(Into::into).flatten().flatten() {
                Ok((facts, _)) => facts,
                Err(cause) => return Ok(Preflight::NoFile(TransferError::Unreadable(cause))),
            }
        }
    };
    let Some(HostInstant(arrived)) = facts.start else { return Ok(Preflight::Free(None)) };
    let left = facts.stop.map_or(arrived, |stop| stop.0);
    Ok(Preflight::Free(Some(Exchange { sent, arrived, left, received })))
}
