//! The key-value store through which a job's ranks met. python/sliceprof/hook/rendezvous.py is the other end.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

const MAX_REPLY: u64 = 1 << 20;
/// The job may keep the GIL for long while it starts.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);

/// The hook's thread for it ends when this is dropped.
pub struct Rendezvous {
    /// As the rendezvous counts them. A process's devices may give it another rank.
    pub rank: u32,
    pub size: u32,
    /// Where the store is, as this process was told.
    pub host: String,
    /// Unset once the process has ended, or has left the job.
    hook: Mutex<Option<BufReader<UnixStream>>>,
}

impl Rendezvous {
    pub(super) fn new(rank: u32, size: u32, host: String, hook: UnixStream) -> Self {
        let host = host.trim_matches(['[', ']']).into();
        Self { rank, size, host, hook: Mutex::new(Some(BufReader::new(hook))) }
    }

    /// How long another rank's key may take. All leave the rendezvous together, and rank 0 then reads one for each.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(20) + Duration::from_millis(50) * self.size
    }

    pub fn is_open(&self) -> bool {
        self.hook.try_lock().ok().is_none_or(|hook| hook.is_some())
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<(), String> {
        self.ask(json!({ "put": key, "value": value })).await
    }

    /// Waits for none of them.
    pub async fn get(&self, keys: Vec<String>) -> Result<Vec<Option<String>>, String> {
        self.ask(json!({ "get": keys })).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: Value) -> Result<T, String> {
        let mut hook = self.hook.lock().await;
        let exchange = async {
            let (hook, mut line) = (hook.as_mut()?, String::new());
            hook.write_all(format!("{request}\n").as_bytes()).await.ok()?;
            hook.take(MAX_REPLY).read_line(&mut line).await.ok()?;
            serde_json::from_str::<Value>(&line).ok()
        };
        let Some(mut answer) = timeout(REPLY_TIMEOUT, exchange).await.map_err(|_| "it does not answer")?
        else {
            *hook = None;
            return Err("the process has ended".into());
        };
        match answer["error"].as_str() {
            Some(error) => Err(error.into()),
            None => serde_json::from_value(answer["reply"].take()).map_err(|cause| cause.to_string()),
        }
    }
}
