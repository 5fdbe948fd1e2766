//! Reads a ProfileResponse as it arrives: the XSpace inside goes to the spool, and is checked on the way.
//!
//! An `io::Error` here either wraps a [`TargetError`], which has come through a `Read`, or is damage to the trace.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use bytes::{Buf, Bytes};
use sliceprof_core::artifact::Format;
use sliceprof_core::{Address, Outcome};
use sliceprof_trace::wire::{self, Header, Stream};
use sliceprof_trace::xspace::{self, MAX_BYTES};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::errors::{call_failed, too_large};
use super::rpc::Body;
use super::transfer::Transfer;
use crate::backend::{NO_EVENTS, Recorded, Result, task_failed};
use crate::error::TargetError;
use crate::spool::{self, Spool};

const EMPTY_TRACE: u64 = 7;
pub const XSPACE: u64 = 8;
const WRITES_QUEUED: usize = 4;
const BUFFER: usize = 256 << 10;
/// Room under protobuf's limit for our own edits.
const EDIT_ROOM: u64 = 1 << 20;

pub async fn receive(
    body: Body,
    spool: Spool,
    received: Arc<AtomicU64>,
    address: Address,
) -> Result<Recorded> {
    let (runtime, abandoned) = (Handle::current(), CancellationToken::new());
    let _on_drop = abandoned.clone().drop_guard();
    let source = BodyReader { body, chunk: Bytes::new(), runtime, abandoned, received, address };
    let receive = move || read(source, |xspace, length| into_spool(xspace, length, &spool));
    tokio::task::spawn_blocking(receive).await.map_err(task_failed)?.map_err(target_error)
}

/// The same for a server that writes a file. Its reply says only that it is done.
pub async fn receive_file(
    mut body: Body,
    transfer: &Transfer,
    spool: Spool,
    received: Arc<AtomicU64>,
    address: &Address,
) -> Result<Recorded> {
    while body.next().await.map_err(|error| call_failed(address, error.into()))?.is_some() {}
    let admit = move |length| {
        received.store(length, Ordering::Relaxed);
        if length == 0 {
            Err(io::Error::other(too_large("the server could not write it")))
        } else {
            check_size(length)
        }
    };
    if let Some(draft) = transfer.move_into(spool.clone()).await {
        let check = move || {
            admit(draft.file.as_file().metadata()?.len())?;
            let scanned = spool::scan(draft.file.path(), Format::XSpace)?;
            Ok(Recorded::Spooled { draft, format: Format::XSpace, scanned })
        };
        return tokio::task::spawn_blocking(check).await.map_err(task_failed)?.map_err(target_error);
    }
    let copy = move |file, length| admit(length).and_then(|()| into_spool(file, length, &spool));
    let copied = transfer.read(copy).await.map_err(|cause| {
        TargetError::failed(format!(
            "{address} wrote a trace that we cannot read: {cause}; check --shared-dir"
        ))
    });
    copied?.map_err(target_error)
}

fn into_spool(xspace: impl Read, length: u64, spool: &Spool) -> io::Result<Recorded> {
    let mut draft = spool.draft(length).map_err(io::Error::other)?;
    // Writing takes about as long as checking, so it has a thread of its own.
    let (copies, to_write) = mpsc::sync_channel::<Vec<u8>>(WRITES_QUEUED);
    let (scanned, written) = thread::scope(|scope| {
        let write = || to_write.into_iter().try_for_each(|bytes| draft.file.write_all(&bytes));
        let writer = thread::Builder::new().spawn_scoped(scope, write);
        let copy = BufReader::with_capacity(BUFFER, Tee { source: xspace, copies });
        let scanned = xspace::scan(copy, length);
        (scanned, writer.and_then(|writer| writer.join().map_err(|_| io::Error::other("its writer failed"))?))
    });
    written.map_err(|cause| io::Error::other(spool.unwritable(&cause)))?;
    let (facts, layout) = scanned?;
    Ok(Recorded::Spooled { draft, format: Format::XSpace, scanned: Some((facts, layout)) })
}

fn target_error(error: io::Error) -> TargetError {
    error.downcast().unwrap_or_else(|damage| {
        TargetError::failed(format!(
            "the trace is corrupt: {damage}. Traces near protobuf's limit of 2 GiB come back broken; try a shorter window"
        ))
    })
}

fn check_size(bytes: u64) -> io::Result<()> {
    match bytes > MAX_BYTES - EDIT_ROOM {
        true => Err(io::Error::other(too_large(&format!("it has {bytes} bytes")))),
        false => Ok(()),
    }
}

/// Reads one gRPC message to the stream's end, and hands its XSpace to `take`, which must read all of it.
pub fn read<R: BufRead, T>(
    mut source: R,
    mut take: impl FnMut(io::Take<&mut &mut R>, u64) -> io::Result<T>,
) -> io::Result<T> {
    let mut prefix = [0; 5];
    source.read_exact(&mut prefix)?;
    let [is_compressed, length @ ..] = prefix;
    let end = u64::from(u32::from_be_bytes(length));
    if is_compressed != 0 {
        return Err(wire::malformed("it is compressed, which we did not ask for"));
    }
    check_size(end)?;
    let (mut message, mut taken, mut is_empty) = (Stream::new(&mut source), None, false);
    while let Some(field) = message.field(end)? {
        match field {
            (EMPTY_TRACE, Header::Varint(1)) => is_empty = true,
            (XSPACE, Header::Delimited(length)) => taken = Some(take(message.body(length), length)?),
            (_, Header::Delimited(length)) => message.skip(length)?,
            _ => {}
        }
    }
    // This also reads the call's status. A length that wrapped around at 4 GiB shows here as surplus.
    if !source.fill_buf()?.is_empty() {
        return Err(wire::malformed("it is longer than it says"));
    }
    taken.ok_or_else(|| match is_empty {
        true => io::Error::other(TargetError::new(Outcome::Empty, NO_EVENTS)),
        false => io::Error::other(TargetError::failed(
            "the reply holds no trace, as when one passes protobuf's limit of 2 GiB; use a shorter window or lower \
             tracer levels",
        )),
    })
}

/// The reply's body, for a blocking thread.
struct BodyReader {
    body: Body,
    chunk: Bytes,
    runtime: Handle,
    abandoned: CancellationToken,
    received: Arc<AtomicU64>,
    address: Address,
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.chunk.is_empty() {
            match self.runtime.block_on(self.abandoned.run_until_cancelled(self.body.next())) {
                Some(Ok(Some(chunk))) => self.chunk = chunk,
                Some(Ok(None)) => break,
                Some(Err(error)) => return Err(io::Error::other(call_failed(&self.address, error.into()))),
                None => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
            self.received.fetch_add(self.chunk.len() as u64, Ordering::Relaxed);
        }
        Ok(&self.chunk)
    }

    fn consume(&mut self, count: usize) {
        self.chunk.advance(count);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Passes on what it reads, and sends a copy elsewhere.
struct Tee<R> {
    source: R,
    copies: mpsc::SyncSender<Vec<u8>>,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Servers send small frames, and a write for each would cost more than the copy.
        let mut filled = 0;
        while filled < buffer.len()
            && let count @ 1.. = self.source.read(&mut buffer[filled..])?
        {
            filled += count;
        }
        self.copies
            .send(buffer[..filled].into())
            .map(|()| filled)
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
