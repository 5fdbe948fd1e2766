//! Blocking, seekable readers of a trace: on disk or in a bucket, plain or gzipped.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sliceprof_trace::events::ReadSeek;
use sliceprof_trace::xspace::MAX_BYTES;

use super::path::StorePath;
use crate::Error;

const BUCKET_READ: u64 = 4 << 20;
/// No protobuf message starts so.
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Traces shrink about tenfold. Beyond a small size, one that unpacks to this many times its own is not read.
const MAX_GZIP_RATIO: u64 = 100;
const ALWAYS_UNPACKED: u64 = 32 << 20;

/// The file as it is, and whether it is gzipped.
fn packed(path: &StorePath, bytes: u64) -> io::Result<(Box<dyn ReadSeek>, bool)> {
    let mut file: Box<dyn ReadSeek> = match path {
        StorePath::Disk(path) => Box::new(File::open(path)?),
        StorePath::Bucket { store, key, .. } => Box::new(BucketReader {
            runtime: tokio::runtime::Handle::try_current().map_err(io::Error::other)?,
            store: store.clone(),
            key: key.clone(),
            bytes,
            position: 0,
            held: (0, Bytes::new()),
        }),
    };
    let mut magic = Vec::new();
    file.by_ref().take(2).read_to_end(&mut magic)?;
    file.rewind()?;
    Ok((file, magic == GZIP_MAGIC))
}

/// For a format that is read once, in order, and so needs no unpacked copy.
pub(super) fn stream(path: &StorePath, bytes: u64) -> io::Result<Box<dyn Read>> {
    Ok(match packed(path, bytes)? {
        (file, true) => Box::new(Unpacking { file: MultiGzDecoder::new(file), left: most_unpacked(bytes) }),
        (file, false) => Box::new(file),
    })
}

pub(super) fn open(path: &StorePath, bytes: u64) -> io::Result<Box<dyn ReadSeek>> {
    let (file, is_gzipped) = packed(path, bytes)?;
    if !is_gzipped {
        return Ok(file);
    }
    let explain = |cause| {
        let folder = std::env::temp_dir();
        io::Error::other(format!("it is gzipped, and unpacking it into {} failed: {cause}", folder.display()))
    };
    Ok(Box::new(gunzip(file, bytes).map_err(explain)?))
}

/// Readers jump about in a trace, so it is unpacked into a file that has no name and goes when closed.
fn gunzip(packed: impl Read, bytes: u64) -> io::Result<File> {
    let mut file = io::BufWriter::with_capacity(256 << 10, tempfile::tempfile()?);
    let limit = most_unpacked(bytes).min(MAX_BYTES);
    if io::copy(&mut MultiGzDecoder::new(packed).take(limit + 1), &mut file)? > limit {
        return Err(io::Error::other(match limit {
            MAX_BYTES => "it holds over 2 GiB, which no trace can".into(),
            _ => too_packed(),
        }));
    }
    let mut file = file.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn most_unpacked(bytes: u64) -> u64 {
    bytes.saturating_mul(MAX_GZIP_RATIO).max(ALWAYS_UNPACKED)
}

fn too_packed() -> String {
    format!("it holds over {MAX_GZIP_RATIO} times its size; if it is a trace, unpack it with gunzip")
}

struct Unpacking<R> {
    file: MultiGzDecoder<R>,
    left: u64,
}

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let explain = |cause| io::Error::other(format!("it is gzipped, and unpacking it failed: {cause}"));
        let count = self.file.read(buffer).map_err(|cause| explain(cause.to_string()))?;
        self.left = self.left.checked_sub(count as u64).ok_or_else(|| explain(too_packed()))?;
        Ok(count)
    }
}

/// `object_store`'s own reader drops its buffer at every seek, and a trace is read in many short jumps.
struct BucketReader {
    runtime: tokio::runtime::Handle,
    store: Arc<dyn ObjectStore>,
    key: Path,
    bytes: u64,
    position: u64,
    /// The last range fetched, and where it starts.
    held: (u64, Bytes),
}

impl Read for BucketReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.bytes {
            return Ok(0);
        }
        if !(self.held.0..self.held.0 + self.held.1.len() as u64).contains(&self.position) {
            let range = self.position..self.bytes.min(self.position + BUCKET_READ);
            let fetched = self.runtime.block_on(self.store.get_range(&self.key, range));
            self.held =
                (self.position, fetched.map_err(|e| io::Error::other(Error::store("read", &self.key, &e)))?);
        }
        let count = (&self.held.1[(self.position - self.held.0) as usize..]).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for BucketReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.bytes.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
