//! Reads a ProfileResponse as it arrives: the XSpace inside goes to the spool, and is checked on the way.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use bytes::{Buf, Bytes};
use sliceprof_core::artifact::Format;
use sliceprof_core::{Address, HostInstant, Outcome};
use sliceprof_trace::wire::{self, Header, Stream};
use sliceprof_trace::xspace::{self, MAX_BYTES};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::faults::broken;
use super::handover::Handover;
use super::rpc::{Body, RpcError};
use crate::backend::{NO_EVENTS, Recorded};
use crate::error::TargetError;
use crate::spool::Spool;

const EMPTY_TRACE: u64 = 7;
const XSPACE: u64 = 8;
const WRITES_QUEUED: usize = 4;
const BUFFER: u64 = 256 << 10;
/// Room under protobuf's limit for our own edits.
const EDIT_ROOM: u64 = 1 << 20;

/// The start and stop in the reply to a zero-length session.
pub fn times(reply: &[u8]) -> (Option<HostInstant>, Option<HostInstant>) {
    match read(reply, |body, length| xspace::scan(body, length)) {
        Ok(Content::XSpace((facts, _))) => (facts.start, facts.stop),
        _ => (None, None),
    }
}

pub async fn receive(
    body: Body,
    spool: Spool,
    received: Arc<AtomicU64>,
    address: &Address,
) -> Result<Recorded, TargetError> {
    let abandoned = CancellationToken::new();
    let _on_drop = abandoned.clone().drop_guard();
    let mut source =
        Arriving { body, chunk: Bytes::new(), runtime: Handle::current(), abandoned, received, error: None };
    let address = address.clone();
    let receive = move || {
        let mut spool_fault = None;
        let content = read(&mut source, |body, length| into_spool(body, length, &spool, &mut spool_fault));
        match (content, spool_fault, source.error) {
            (_, Some(error), _) => Err(error),
            (_, _, Some(error)) => Err(broken(&address, &error)),
            (Ok(Content::XSpace(recorded)), ..) => Ok(recorded),
            (Ok(Content::Empty), ..) => Err(TargetError::new(Outcome::Empty, NO_EVENTS)),
            (Ok(Content::TooLarge(bytes)), ..) => Err(too_large(&format!("it has {bytes} bytes"))),
            (Ok(Content::Nothing), ..) => Err(TargetError::failed(
                "the reply holds no trace, as when one passes protobuf's limit of 2 GiB; use a shorter window or \
                 lower tracer levels",
            )),
            (Err(damage), ..) => Err(corrupt(&damage)),
        }
    };
    tokio::task::spawn_blocking(receive)
        .await
        .unwrap_or_else(|cause| Err(TargetError::failed(cause.to_string())))
}

/// The same for a server that writes a file. Its reply says only that it is done.
pub async fn pick_up(
    mut body: Body,
    handover: &Handover,
    spool: Spool,
    received: Arc<AtomicU64>,
    address: &Address,
) -> Result<Recorded, TargetError> {
    while body.next().await.map_err(|error| broken(address, &error))?.is_some() {}
    let copy = move |file, length| {
        if length > MAX_BYTES - EDIT_ROOM {
            return Err(too_large(&format!("it has {length} bytes")));
        }
        received.store(length, Ordering::Relaxed);
        let mut spool_fault = None;
        into_spool(file, length, &spool, &mut spool_fault)
            .map_err(|damage| spool_fault.unwrap_or_else(|| corrupt(&damage)))
    };
    handover.read(copy).await.map_err(|cause| {
        TargetError::failed(format!(
            "{address} wrote its trace, but we cannot read it: {cause}; check --shared-dir"
        ))
    })?
}

/// An error that is the spool's, and not the trace's, is also left in `spool_fault`.
fn into_spool(
    xspace: impl Read,
    length: u64,
    spool: &Spool,
    spool_fault: &mut Option<TargetError>,
) -> io::Result<Recorded> {
    let mut refuse = |error: TargetError| io::Error::other(spool_fault.insert(error).message.clone());
    let mut draft = spool.draft(length).map_err(&mut refuse)?;
    // Writing takes about as long as checking, so it has a thread of its own.
    let (copies, to_write) = mpsc::sync_channel::<Vec<u8>>(WRITES_QUEUED);
    let (scanned, written) = thread::scope(|scope| {
        let write = || to_write.into_iter().try_for_each(|bytes| draft.file.write_all(&bytes));
        let writer = thread::Builder::new().spawn_scoped(scope, write);
        let copy = BufReader::with_capacity(BUFFER.min(length) as usize, Copying { source: xspace, copies });
        let scanned = xspace::scan(copy, length);
        (scanned, writer.and_then(|writer| writer.join().map_err(|_| io::Error::other("its writer failed"))?))
    });
    written.map_err(|cause| refuse(spool.unwritable(&cause)))?;
    let (facts, layout) = scanned?;
    Ok(Recorded::Spooled { draft, format: Format::XSpace, scanned: Some((facts, layout)) })
}

fn corrupt(damage: &io::Error) -> TargetError {
    TargetError::failed(format!(
        "the trace is corrupt: {damage}. Traces near protobuf's limit of 2 GiB come back broken; try a shorter window"
    ))
}

pub fn too_large(evidence: &str) -> TargetError {
    TargetError::failed(format!(
        "the trace passes protobuf's limit of 2 GiB ({evidence}); use a shorter window or lower tracer levels"
    ))
}

enum Content<T> {
    XSpace(T),
    Empty,
    TooLarge(u64),
    Nothing,
}

/// Reads one gRPC message to the stream's end, and hands its XSpace to `take`, which must read all of it.
fn read<R: BufRead, T>(
    mut source: R,
    mut take: impl FnMut(io::Take<&mut &mut R>, u64) -> io::Result<T>,
) -> io::Result<Content<T>> {
    let mut prefix = [0; 5];
    source.read_exact(&mut prefix)?;
    let [is_compressed, length @ ..] = prefix;
    let end = u64::from(u32::from_be_bytes(length));
    if is_compressed != 0 {
        return Err(wire::malformed("it is compressed, which we did not ask for"));
    } else if end > MAX_BYTES - EDIT_ROOM {
        return Ok(Content::TooLarge(end));
    }
    let mut content = Content::Nothing;
    let mut message = Stream::new(&mut source);
    while let Some(field) = message.field(end)? {
        match field {
            (EMPTY_TRACE, Header::Varint(1)) if matches!(content, Content::Nothing) => {
                content = Content::Empty
            }
            (XSPACE, Header::Delimited(length)) => {
                content = Content::XSpace(take(message.body(length), length)?)
            }
            (_, Header::Delimited(length)) => message.skip(length)?,
            _ => {}
        }
    }
    // This also reads the call's status. A length that wrapped around at 4 GiB shows here as surplus.
    if source.fill_buf()?.is_empty() {
        Ok(content)
    } else {
        Err(wire::malformed("it is longer than it says"))
    }
}

/// The reply's body, for a blocking thread.
struct Arriving {
    body: Body,
    chunk: Bytes,
    runtime: Handle,
    abandoned: CancellationToken,
    received: Arc<AtomicU64>,
    error: Option<RpcError>,
}

impl BufRead for Arriving {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.chunk.is_empty() {
            match self.runtime.block_on(self.abandoned.run_until_cancelled(self.body.next())) {
                Some(Ok(Some(chunk))) => self.chunk = chunk,
                Some(Ok(None)) => break,
                Some(Err(error)) => return Err(io::Error::other(self.error.insert(error).to_string())),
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

impl Read for Arriving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Passes on what it reads, and sends a copy elsewhere.
struct Copying<R> {
    source: R,
    copies: mpsc::SyncSender<Vec<u8>>,
}

impl<R: Read> Read for Copying<R> {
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
