//! The size and SHA-256 of a stream.

use std::io;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

/// Up to here a file is hashed in place, which costs less than a thread.
const SMALL_FILE: u64 = 512 << 10;
const QUEUED_CHUNKS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub bytes: u64,
    pub sha256: String,
}

/// Hashing is the slowest step of storing, so a large file's has its own thread, and a queue that keeps it busy.
pub struct Hasher {
    bytes: u64,
    context: Context,
    /// Once there is one, it has the state and `context` is stale.
    thread: Option<(mpsc::Sender<Bytes>, JoinHandle<Context>)>,
}

/// Reads `source` to its end, on this thread.
pub fn sha256_of(mut source: impl io::Read) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 64 << 10]);
    while let count @ 1.. = source.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(hex::encode(context.finish()))
}

impl Default for Hasher {
    fn default() -> Self {
        Self { bytes: 0, context: Context::new(&SHA256), thread: None }
    }
}

impl Hasher {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub async fn update(&mut self, chunk: Bytes) -> io::Result<()> {
        self.bytes += chunk.len() as u64;
        if self.bytes <= SMALL_FILE {
            self.context.update(&chunk);
            return Ok(());
        }
        let (queue, _) = self.thread.get_or_insert_with(|| {
            let ((queue, mut chunks), mut context) =
                (mpsc::channel::<Bytes>(QUEUED_CHUNKS), self.context.clone());
            let hash = move || {
                std::iter::from_fn(|| chunks.blocking_recv()).for_each(|chunk| context.update(&chunk));
                context
            };
            (queue, tokio::task::spawn_blocking(hash))
        });
        queue.send(chunk).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    pub async fn finish(&mut self) -> io::Result<Stored> {
        if let Some((queue, thread)) = self.thread.take() {
            drop(queue);
            self.context = thread.await?;
        }
        Ok(Stored { sha256: hex::encode(self.context.clone().finish()), bytes: self.bytes })
    }
}
