//! Who may use each profiler. A server holds one session at a time, and we never race ourselves for it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_core::Address;
use tokio::time::{Instant, sleep};

#[derive(Clone, Default)]
pub struct Leases(Arc<Mutex<HashMap<Address, String>>>);

/// Released when dropped.
pub struct Lease {
    leases: Leases,
    address: Address,
}

impl Leases {
    /// Gives the lease, or after `patience` the description of who holds it.
    pub async fn take(&self, address: &Address, holder: String, patience: Duration) -> Result<Lease, String> {
        let deadline = Instant::now() + patience;
        loop {
            match self.0.lock().entry(address.clone()) {
                Entry::Vacant(free) => {
                    free.insert(holder);
                    return Ok(Lease { leases: self.clone(), address: address.clone() });
                }
                Entry::Occupied(held) if Instant::now() >= deadline => return Err(held.get().clone()),
                Entry::Occupied(_) => {}
            }
            sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.0.lock().remove(&self.address);
    }
}
