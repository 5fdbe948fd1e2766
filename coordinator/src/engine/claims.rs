//! Which capture has each profiler, so that two of our own never compete for one.

use std::collections::HashMap;

use parking_lot::Mutex;
use sliceprof_core::Address;
use sliceprof_core::capture::Expected;

/// By agent and address: the capture's id.
#[derive(Default)]
pub struct Claims(Mutex<HashMap<(String, Address), String>>);

impl Claims {
    /// Claims all of `targets` or none. The error is the id of a capture that is in the way.
    pub fn take<'a>(&self, id: &str, targets: impl Iterator<Item = &'a Expected>) -> Result<(), String> {
        let present = targets.filter(|target| target.missing.is_none());
        let keys: Vec<_> = present
            .flat_map(|target| target.addresses.iter().map(|address| (target.agent.clone(), address.clone())))
            .collect();
        let mut claims = self.0.lock();
        if let Some(holder) = keys.iter().filter_map(|key| claims.get(key)).find(|holder| *holder != id) {
            return Err(holder.clone());
        }
        claims.extend(keys.into_iter().map(|key| (key, id.to_owned())));
        Ok(())
    }

    pub fn release(&self, id: &str) {
        self.0.lock().retain(|_, holder| holder != id);
    }
}
