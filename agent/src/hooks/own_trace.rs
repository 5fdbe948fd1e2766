//! Gives a process its profiler for a trace of its own, or as it exits. A capture that has it ends early.

use std::time::Duration;

use serde_json::json;
use sliceprof_core::Address;
use tokio::time::timeout;

use super::Hook;
use crate::agent::Agent;
use crate::injob;
use crate::leases::{Holder, Lease};

const LEASE_POLL: Duration = Duration::from_millis(20);
const NOTE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve_forever(agent: &Agent, hook: &Hook) {
    let (mut leased, mut noted) = (hook.tracing.subscribe(), hook.tracing.subscribe());
    let lend = async {
        let mut lease = None;
        while leased.changed().await.is_ok() {
            if !*leased.borrow_and_update() {
                lease = None;
                continue;
            }
            hook.tell("profiler", json!({ "is_free": false }));
            if let Some(address) = hook.address().filter(|_| lease.is_none()) {
                lease = take(agent, &address).await;
            }
            hook.tell("profiler", json!({ "is_free": true }));
        }
    };
    let note = async {
        while noted.changed().await.is_ok() {
            let is_tracing = *noted.borrow_and_update();
            if let Some(process) = hook.as_process(agent).filter(|_| hook.exit().is_none()) {
                let _ = timeout(NOTE_TIMEOUT, injob::note_tracing(agent, &process, is_tracing)).await;
            }
        }
    };
    tokio::join!(lend, note);
}

/// `None` if the job has it already, through the Python package.
async fn take(agent: &Agent, address: &Address) -> Option<Lease> {
    loop {
        match agent.leases.take(address, Holder::Job, LEASE_POLL).await {
            Ok(lease) => return Some(lease),
            Err(Holder::Job) => return None,
            Err(Holder::Capture(_) | Holder::Check) => {}
        }
    }
}
