//! One call to a hooked process's profiler server. A trace comes by file, and the job may cut its window short.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use sliceprof_core::check_name;
use sliceprof_logdir::private_temp_dir;
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest, TerminateRequest};
use sliceprof_trace::wire;
use sliceprof_trace::xspace::MAX_BYTES;
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::io::ReaderStream;
use tonic::Status;

use crate::backend::xla::{Body, Client, GRPC_PREFIX, NOWHERE, RpcError, XSPACE, probe_request};
use crate::hooks::hook::Hook;

const BUSY: &str = "Another profiling session active.";
const PATHWAYS: &str = "this is a Pathways client, whose own trace would show none of the job's devices; trace its \
                        workers with `sliceprof capture --logdir gs://…`, which takes no address";
const FOLDER: &str = ".sliceprof-handover-";
const HOST_NAME: &str = "trace";
const CHUNK_BYTES: usize = 256 << 10;
const FREE_POLL: Duration = Duration::from_millis(20);
// Fields of a ProfileRequest, and the last of its options.
const OPTIONS: u64 = 4;
const REPOSITORY_ROOT: u64 = 5;
const FILE_NAME: u64 = 7;
const EMIT_XSPACE: u64 = 9;
const OVERRIDE_HOSTNAME: u64 = 15;

pub struct Gateway {
    hook: Arc<Hook>,
    server: watch::Receiver<Option<Arc<Client>>>,
    /// Where traces go if `TMPDIR` has gone. It may be on a shared disk.
    state_dir: PathBuf,
    /// The server is from before `emit_xspace`.
    only_writes_files: AtomicBool,
}

pub struct Reply {
    /// Why the window ended early, if the job ended it.
    pub cut_by: Option<&'static str>,
    pub body: BoxStream<'static, Result<Bytes, Status>>,
}

impl Gateway {
    pub fn new(hook: Arc<Hook>, server: watch::Receiver<Option<Arc<Client>>>, state_dir: PathBuf) -> Self {
        Self { hook, server, state_dir, only_writes_files: AtomicBool::new(false) }
    }

    /// `left` completes if the caller gives up.
    pub async fn call(&self, method: &str, message: &[u8], left: impl Future) -> Result<Reply, Status> {
        let server = self.server.borrow().clone();
        let server = server.ok_or_else(|| match self.hook.has_server {
            true => Status::unavailable("the job's profiler server has not started"),
            false => Status::failed_precondition(
                "PyTorch has no profiler server; capture with --job, not by address",
            ),
        })?;
        if method == "Profile" && self.hook.is_pathways() {
            return Err(Status::failed_precondition(PATHWAYS));
        } else if method == "Profile" {
            return self.profile(&server, message, left).await;
        }
        tokio::select! {
            body = server.start(method, message) => Ok(Reply { cut_by: None, body: as_it_comes(body?) }),
            _ = left => Err(Status::cancelled("")),
        }
    }

    async fn profile(&self, server: &Client, message: &[u8], left: impl Future) -> Result<Reply, Status> {
        // gRPC gives no text either, when it cannot parse a request.
        let request = ProfileRequest::decode(message).map_err(|_| Status::internal(""))?;
        let in_use = self.hook.profiler.try_read().ok().filter(|_| !*self.hook.tracing.borrow());
        let _in_use = in_use.ok_or_else(|| Status::internal(BUSY))?;

        let (ends, cut_by) = (end_of_window(&request), OnceLock::new());
        let give_way = async {
            let cause = self.hook.wants_profiler().await;
            if SystemTime::now() < ends {
                cut_by.get_or_init(|| cause);
                let terminate = TerminateRequest { session_id: request.session_id.clone() };
                let _ = server.start("Terminate", &terminate.encode_to_vec()).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            body = self.record(server, &request, message) => return Ok(Reply { cut_by: cut_by.get().copied(), body: body? }),
            () = give_way => {}
            _ = left => {}
        }
        until_free(server).await;
        Err(Status::cancelled(""))
    }

    async fn record(
        &self,
        server: &Client,
        request: &ProfileRequest,
        message: &[u8],
    ) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
        if !request.emit_xspace {
            // The caller has the server write to a logdir, as XProf does.
            return server.start("Profile", message).await.map(as_it_comes);
        }
        // A session that records nothing measures the server's clock, and writing a file would blur that.
        if request.opts.as_ref().is_some_and(records_nothing)
            && !self.only_writes_files.load(Ordering::Relaxed)
        {
            let message = [message, &wire::delimited(REPOSITORY_ROOT, NOWHERE.as_bytes())].concat();
            match server.start("Profile", &message).await {
                Err(status) if status.message().contains(NOWHERE) => {
                    self.only_writes_files.store(true, Ordering::Relaxed)
                }
                body => return body.map(as_it_comes),
            }
        }
        by_file(server, &request.session_id, message, &self.state_dir).await
    }
}

fn records_nothing(options: &ProfileOptions) -> bool {
    options.version > 0 && options.duration_ms == 0 && !options.enable_hlo_proto
}

fn end_of_window(request: &ProfileRequest) -> SystemTime {
    let options = request.opts.clone().unwrap_or_default();
    let start = SystemTime::UNIX_EPOCH + Duration::from_nanos(options.start_timestamp_ns);
    let duration = Duration::from_millis(options.duration_ms.max(request.duration_ms).min(u32::MAX.into()));
    start.max(SystemTime::now()) + duration
}

fn as_it_comes(body: Body) -> BoxStream<'static, Result<Bytes, Status>> {
    stream::try_unfold(body, async |mut body| Ok(body.next().await?.map(|chunk| (chunk, body)))).boxed()
}

/// Has the server write its trace to a file, which it survives at any size, and replies as if it had sent it.
async fn by_file(
    server: &Client,
    session: &str,
    message: &[u8],
    state_dir: &Path,
) -> Result<BoxStream<'static, Result<Bytes, Status>>, Status> {
    if !session.is_empty() {
        check_name("session id", session).map_err(|error| Status::invalid_argument(error.message))?;
    }
    let no_file =
        |cause| Status::internal(format!("cannot take the trace through the job's TMPDIR: {cause}"));
    let folder =
        private_temp_dir(FOLDER).or_else(|_| TempDir::with_prefix_in(FOLDER, state_dir)).map_err(no_file)?;
    // In protobuf a later field replaces an earlier one, and those that we do not know stay as they are.
    let overrides = [
        wire::delimited(REPOSITORY_ROOT, folder.path().as_os_str().as_encoded_bytes()),
        wire::delimited(FILE_NAME, HOST_NAME.as_bytes()),
        wire::delimited(OPTIONS, &wire::delimited(OVERRIDE_HOSTNAME, b"")),
        wire::number(EMIT_XSPACE, 0),
    ];
    let reply = server.start("Profile", &[message, &overrides.concat()].concat()).await?.whole().await?;

    let path = folder.path().join(session).join(format!("{HOST_NAME}.xplane.pb"));
    let file = tokio::fs::File::open(path).await.map_err(no_file)?;
    let length = file.metadata().await.map_err(no_file)?.len();
    if !(1..=MAX_BYTES).contains(&length) {
        return Err(Status::resource_exhausted("the server could not write it"));
    }
    let fields = [reply.get(GRPC_PREFIX..).unwrap_or_default(), &wire::header(XSPACE, length)].concat();
    let head = [&[0][..], &((fields.len() as u64 + length) as u32).to_be_bytes(), &fields].concat();
    let trace = ReaderStream::with_capacity(file, CHUNK_BYTES).map_err(no_file);
    Ok(stream::iter([Ok(head.into())]).chain(trace).boxed())
}

/// A call that was cancelled keeps the profiler a little longer, and only another session can tell how long.
async fn until_free(server: &Client) {
    while let Err(status) = server.start("Profile", &probe_request().encode_to_vec()).await
        && matches!(status.into(), RpcError::Busy)
    {
        sleep(FREE_POLL).await;
    }
}
