//! The store of a job's own coordinator. It cannot fail, so a full disk ends no term; its owner saves it.

use std::collections::BTreeMap;

use bytes::Bytes;
use sliceprof_core::ApiError;
use tokio::sync::watch;

use super::{Change, Store, check_limits};

#[derive(Default)]
pub struct Memory(watch::Sender<BTreeMap<String, Bytes>>);

impl Memory {
    pub fn new(entries: BTreeMap<String, Bytes>) -> Self {
        Self(watch::Sender::new(entries))
    }

    /// Every entry, as of the latest commit.
    pub fn entries(&self) -> watch::Receiver<BTreeMap<String, Bytes>> {
        self.0.subscribe()
    }
}

#[async_trait::async_trait]
impl Store for Memory {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
        Ok(self.0.borrow().get(key).map(|value| value.to_vec()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        let entries = self.0.borrow();
        let under = entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(under.map(|(key, value)| (key.clone(), value.to_vec())).collect())
    }

    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError> {
        check_limits(&changes)?;
        self.0.send_modify(|entries| {
            for change in changes {
                match change {
                    Change::Put(key, value) => drop(entries.insert(key, value.into_boxed_slice().into())),
                    Change::Delete(key) => drop(entries.remove(&key)),
                    Change::DeletePrefix(prefix) => entries.retain(|key, _| !key.starts_with(&prefix)),
                }
            }
        });
        Ok(())
    }
}
