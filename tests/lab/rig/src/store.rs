//! A state store in memory, fenced as etcd's is: once a new term has opened it, an old term's writes are void.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sliceprof_coordinator::rig::{Change, Store};
use sliceprof_core::ApiError;
use sliceprof_core::capture::Record;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::health::{Health, Switch};

#[derive(Clone)]
pub struct StateStore {
    pub health: Switch,
    /// Told the moment a commit has landed, which is before the coordinator knows.
    pub landed: Arc<Notify>,
    latency: Duration,
    contents: Arc<Mutex<Contents>>,
}

#[derive(Default)]
struct Contents {
    term: u64,
    values: BTreeMap<String, Vec<u8>>,
}

impl StateStore {
    pub fn new(latency: Duration) -> Self {
        Self { health: Switch::default(), landed: Arc::default(), latency, contents: Arc::default() }
    }

    pub fn open(&self, ended: CancellationToken) -> Arc<dyn Store> {
        let mut contents = self.contents.lock();
        contents.term += 1;
        Arc::new(Opened { store: self.clone(), term: contents.term, ended })
    }

    pub fn wipe(&self) {
        let mut contents = self.contents.lock();
        *contents = Contents { term: contents.term + 1, values: BTreeMap::new() };
    }

    /// The captures as they are stored.
    pub fn records(&self) -> Vec<Record> {
        #[derive(serde::Deserialize)]
        struct Head {
            record: Record,
        }
        let heads = self.under("captures/");
        heads.iter().map(|(_, head)| serde_json::from_slice::<Head>(head).unwrap().record).collect()
    }

    fn under(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let values = &self.contents.lock().values;
        values
            .iter()
            .filter(|(key, _)| key.starts_with(prefix))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    async fn write(self, term: u64, changes: Vec<Change>) -> Result<(), ApiError> {
        tokio::time::sleep(self.latency).await;
        let health = self.health.not_stalled().await;
        {
            let mut contents = self.contents.lock();
            if matches!(health, Health::Failing | Health::Full) || contents.term != term {
                return Err(failure(health));
            }
            for change in changes {
                match change {
                    Change::Put(key, value) => drop(contents.values.insert(key, value)),
                    Change::Delete(key) => drop(contents.values.remove(&key)),
                    Change::DeletePrefix(prefix) => {
                        contents.values.retain(|key, _| !key.starts_with(&prefix))
                    }
                }
            }
        }
        self.landed.notify_waiters();
        tokio::time::sleep(self.latency).await;
        if health == Health::Unanswered { Err(failure(health)) } else { Ok(()) }
    }
}

fn failure(health: Health) -> ApiError {
    ApiError::unavailable(format!("the store is {health:?}"))
}

struct Opened {
    store: StateStore,
    term: u64,
    ended: CancellationToken,
}

impl Opened {
    /// The tasks of a killed coordinator get no further.
    async fn while_alive<T>(&self, work: impl Future<Output = T>) -> T {
        match self.ended.run_until_cancelled(work).await.filter(|_| !self.ended.is_cancelled()) {
            Some(done) => done,
            None => std::future::pending().await,
        }
    }
}

#[async_trait::async_trait]
impl Store for Opened {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
        Ok(self.list(key).await?.into_iter().find(|(found, _)| found == key).map(|(_, value)| value))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        match self.while_alive(self.store.health.not_stalled()).await {
            Health::Failing => Err(failure(Health::Failing)),
            _ => Ok(self.store.under(prefix)),
        }
    }

    async fn commit(&self, changes: Vec<Change>) -> Result<(), ApiError> {
        // A commit that has been sent goes on without its sender.
        self.while_alive(async { tokio::spawn(self.store.clone().write(self.term, changes)).await.unwrap() })
            .await
    }
}
