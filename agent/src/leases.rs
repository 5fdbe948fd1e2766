//! Who may use each profiler. A server holds one session at a time, and we never race ourselves for it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::Address;
use tokio::time::{Instant, sleep};

/// A check lets go within this, even of a profiler that does not answer it.
const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Clone, Default)]
pub struct Leases(Arc<Mutex<HashMap<Address, Holder>>>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Capture(String),
    /// `doctor`, which holds a profiler only while it probes it.
    Check,
    Job,
}

/// Released when dropped.
pub struct Lease {
    leases: Leases,
    address: Address,
}

impl Leases {
    /// Gives the lease, or after `patience` who holds it. All but the job, which is waiting, outwait a check.
    pub async fn take(&self, address: &Address, taker: Holder, patience: Duration) -> Result<Lease, Holder> {
        let began = Instant::now();
        loop {
            match self.0.lock().entry(address.clone()) {
                Entry::Vacant(free) => {
                    free.insert(taker);
                    return Ok(Lease { leases: self.clone(), address: address.clone() });
                }
                Entry::Occupied(held) => {
                    let outwaits = *held.get() == Holder::Check && taker != Holder::Job;
                    if began.elapsed() >= if outwaits { CHECK_TIMEOUT } else { patience } {
                        return Err(held.get().clone());
                    }
                }
            }
            sleep(Duration::from_millis(5)).await;
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Capture(id) => write!(f, "capture {id}"),
            Self::Check => f.write_str("a check by `sliceprof doctor`"),
            Self::Job => f.write_str("the job's own Profiler"),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.0.lock().remove(&self.address);
    }
}
