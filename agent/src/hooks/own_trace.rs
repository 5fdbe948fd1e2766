//! Gives a process its profiler for a trace of its own, or as it exits. A capture that has it ends early.

use std::time::Duration;

use sliceprof_core::Address;
use sliceprof_proto::link::Process;
use tokio::time::timeout;

use super::{Ask, Hook};
use crate::agent::Agent;
use crate::injob;
use crate::leases::{Holder, Lease};

const LEASE_POLL: Duration = Duration::from_millis(20);
const NOTE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve_forever(agent: &Agent, hook: &Hook) {
    let (mut leased, mut noted) = (hook.tracing.subscribe(), hook.tracing.subscribe());
    // The job's trace may have begun already.
    leased.mark_changed();
    noted.mark_changed();
    let lend = async {
        let (mut lease, mut closed_to_calls) = (None, None);
        while leased.changed().await.is_ok() {
            if !*leased.borrow_and_update() {
                (lease, closed_to_calls) = (None, None);
                continue;
            }
            hook.tell(Ask::Profiler { is_free: false });
            if let Some(address) = hook.address().filter(|_| lease.is_none()) {
                lease = take(agent, &address).await;
            }
            if closed_to_calls.is_none() {
                closed_to_calls = Some(hook.profiler.write().await);
            }
            hook.tell(Ask::Profiler { is_free: true });
        }
    };
    let note = async {
        while noted.changed().await.is_ok() {
            let is_tracing = *noted.borrow_and_update();
            if let Some(process) = as_process(agent, hook).filter(|_| hook.exit().is_none()) {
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

/// How the coordinator knows the hook's process, if it does.
fn as_process(agent: &Agent, hook: &Hook) -> Option<Process> {
    let declared = hook.address().filter(|_| hook.is_target() && agent.uplink.is_attached())?.to_string();
    Some(Process { agent: agent.config.name.clone(), declared, ..Process::default() })
}
