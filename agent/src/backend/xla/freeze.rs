//! Tells the servers that the host tracer can freeze from the others, without running that tracer.
//!
//! No server states its version. But each rejects a malformed field only if it knows that field, which dates it.
//!
//! | Server | Parses `GetSnapshot` | Replies with its trace | Knows option 11 |
//! |---|---|---|---|
//! | JAX 0.9 and later | yes | | |
//! | JAX 0.7.2 to 0.8 | no | yes | |
//! | JAX 0.4.38 to 0.6.2, PyTorch/XLA 2.9 | no | no | yes |
//! | JAX 0.4.30 | no | no | no |
//!
//! The names of its compiled programs then tell JAX from the rest. Nothing tells JAX 0.4.38 from 0.5.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use prost::Message;
use sliceprof_core::Address;
use sliceprof_proto::xla::ProfileOptions;
use sliceprof_trace::wire::{self, Header, Stream};
use tokio::time::timeout;

use super::request::{probe_options, probe_request, request};
use super::rpc::{Client, RpcError};
use super::transfer::Transfer;
use crate::backend::{REPLY_TIMEOUT, Result, no_answer};

/// A string with a length that never ends. A well-formed `GetSnapshot` would take somebody's continuous recording.
const MALFORMED: &[u8] = b"\x0a\xff";
const REQUEST_OPTIONS: u64 = 4;
const TRACE_OPTIONS: u64 = 11;
const JAX_PROGRAMS: [&[u8]; 2] = [b"jit_", b"pmap_"];
/// A program's name begins within this many bytes of its entry's start.
const ENTRY_HEAD: usize = 48;

/// The processes that have said that they are immune.
#[derive(Default)]
pub struct Immune(Mutex<HashMap<Address, Weak<()>>>);

impl Immune {
    /// The declaration holds until what this returns is dropped.
    pub fn declare(&self, address: Address) -> Arc<()> {
        let mut all = self.0.lock();
        all.retain(|_, declared| declared.strong_count() > 0);
        let declaration = all.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(address, Arc::downgrade(&declaration));
        declaration
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.0.lock().get(address).is_some_and(|declared| declared.strong_count() > 0)
    }
}

/// `transfer` is set for a server that cannot reply with its trace.
pub async fn may_freeze(client: &Client, transfer: Option<&Transfer>) -> Result<bool> {
    if !matches!(rejection(client, "GetSnapshot", MALFORMED).await?, Some(RpcError::Unimplemented)) {
        return Ok(false);
    }
    let Some(transfer) = transfer else { return Ok(true) };
    // If the programs cannot be read, err on the side of the job.
    Ok(knows_option(client, TRACE_OPTIONS).await?
        && programs(client, transfer).await != Some(Programs::Others))
}

async fn rejection(client: &Client, method: &str, message: &[u8]) -> Result<Option<RpcError>> {
    match client.call(method, message, REPLY_TIMEOUT).await {
        Err(RpcError::TimedOut) => Err(no_answer(&client.address)),
        other => Ok(other.err()),
    }
}

/// To a server that does not know the option, this is one more zero-length session.
async fn knows_option(client: &Client, number: u64) -> Result<bool> {
    let mut message = probe_request().encode_to_vec();
    message.extend(wire::delimited(REQUEST_OPTIONS, &wire::delimited(number, MALFORMED)));
    Ok(matches!(rejection(client, "Profile", &message).await?, Some(RpcError::Unparsed)))
}

#[derive(Debug, PartialEq)]
enum Programs {
    None,
    Others,
    Jax,
}

/// A zero-length session with every tracer off still lists the compiled programs, if it is asked to.
async fn programs(client: &Client, transfer: &Transfer) -> Option<Programs> {
    let request = request(ProfileOptions { enable_hlo_proto: true, ..probe_options() }, Some(transfer));
    client.call("Profile", &request.encode_to_vec(), REPLY_TIMEOUT).await.ok()?;
    let read = transfer.read(|file, length| programs_in(BufReader::new(file), length));
    timeout(REPLY_TIMEOUT, read).await.ok()?.flatten().ok()
}

/// With no tracer on, the only event metadata in an XSpace is that of its programs.
fn programs_in(xspace: impl BufRead, length: u64) -> io::Result<Programs> {
    let (mut stream, mut found) = (Stream::new(xspace), Programs::None);
    while let Some(field) = stream.field(length)? {
        let plane_end = match field {
            (1, Header::Delimited(plane)) => stream.position() + plane,
            (_, Header::Delimited(other)) => stream.skip(other).map(|()| 0)?,
            _ => continue,
        };
        while let Some((number, value)) = stream.field(plane_end)? {
            let Header::Delimited(length) = value else { continue };
            let mut head = Vec::<u8>::new();
            stream.pass(length, |piece| head.extend(piece.iter().take(ENTRY_HEAD - head.len())))?;
            let has = |prefix: &&[u8]| head.windows(prefix.len()).any(|bytes| bytes == *prefix);
            match number {
                4 if JAX_PROGRAMS.iter().any(has) => return Ok(Programs::Jax),
                4 => found = Programs::Others,
                _ => {}
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use sliceprof_trace::xspace::build;

    use super::*;

    #[test]
    fn jax_is_known_by_the_names_of_its_programs() {
        let found = |names: &[&str]| {
            let plane = build::plane("/host:metadata", &[], names, &["Hlo Proto"]);
            let xspace = [build::hostname("jit_host"), plane, build::task_environment(1, 2)].concat();
            programs_in(&xspace[..], xspace.len() as u64).unwrap()
        };
        assert_eq!(found(&["main(1)", "jit_train_step(5)"]), Programs::Jax);
        assert_eq!(found(&["SyncTensorsGraph.5(1)"]), Programs::Others);
        assert_eq!(found(&[]), Programs::None);
    }
}
