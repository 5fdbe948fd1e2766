//! An agent and its coordinator must speak the same version of the link.
//!
//! The version travels in a header of `Attach`, so that it can be read whatever becomes of the messages.

use std::cmp::Ordering;

use sliceprof_core::ApiError;
use tonic::metadata::MetadataMap;

/// Raise this with any change to `link.proto`, `job.proto`, a ledger's report or a trace's summary.
const VERSION: u32 = 3;
/// sliceprof 0.1.0 sent no header.
const UNSTAMPED: u32 = 1;
const HEADER: &str = "sliceprof-link";

/// The other end.
#[derive(Clone, Copy)]
pub enum Peer {
    Agent,
    Coordinator,
}

pub fn stamp(headers: &mut MetadataMap) {
    headers.insert(HEADER, VERSION.into());
}

pub fn check(headers: &MetadataMap, peer: Peer) -> Result<(), ApiError> {
    let theirs = headers.get(HEADER).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(UNSTAMPED);
    let (agent, coordinator) = match peer {
        Peer::Agent => (theirs, VERSION),
        Peer::Coordinator => (VERSION, theirs),
    };
    let older = match agent.cmp(&coordinator) {
        Ordering::Equal => return Ok(()),
        Ordering::Less => "the agent, which under `sliceprof run` is the job's sliceprof,",
        Ordering::Greater => "the coordinator",
    };
    Err(ApiError::precondition(format!(
        "the agent speaks version {agent} of the link, and the coordinator version {coordinator}; \
         upgrade {older} to the other's release"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(version: u32) -> MetadataMap {
        let mut headers = MetadataMap::new();
        headers.insert(HEADER, version.into());
        headers
    }

    #[test]
    fn the_older_side_is_the_one_to_upgrade() {
        let refusal = |headers, peer| check(&headers, peer).unwrap_err().message;
        assert!(check(&headers(VERSION), Peer::Agent).is_ok());
        assert!(refusal(MetadataMap::new(), Peer::Agent).contains("upgrade the agent"));
        assert!(refusal(MetadataMap::new(), Peer::Coordinator).contains("upgrade the coordinator"));
        assert!(refusal(headers(VERSION + 1), Peer::Agent).contains("upgrade the coordinator"));
        assert!(refusal(headers(VERSION + 1), Peer::Coordinator).contains("upgrade the agent"));
    }
}
