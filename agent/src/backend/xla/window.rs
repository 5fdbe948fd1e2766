//! One window on a server that was found ready.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::FutureExt;
use prost::Message;
use sliceprof_core::Outcome;
use sliceprof_core::link::Assignment;
use sliceprof_core::spec::{Setting, Tracer, freeze};
use sliceprof_core::time::{human, millis};
use sliceprof_proto::xla::profile_options::{self, setting};
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest, TerminateRequest};
use tokio::time::{Instant, sleep, sleep_until};

use super::errors::{CRASH_HINT, FREEZE_HINT, GIL_HINT, call_failed};
use super::rate::{self, Bound};
use super::readers::Readers;
use super::rpc::{Body, Client, RpcError};
use super::transfer::Transfer;
use super::{reply, request};
use crate::backend::{Profiler, REPLY_TIMEOUT, RecordRequest, Recorded, Result};
use crate::error::TargetError;
use crate::spool::Spool;

const WHILE_BUSY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(5)).without_max_times();
/// An export may take minutes, but its server goes on answering pings. One that stops is frozen or gone.
const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(40);
/// Leaves a device tracer that started late its whole window.
const MAX_OVERRUN: Duration = Duration::from_secs(3);
/// With this advanced setting a reply holds only the window's last seconds.
const CONTINUOUS: &str = "enable_continuous_profiling";

pub struct Server {
    /// The connection that was prepared. It is never reopened: a new one might lead to a restarted process.
    pub client: Client,
    pub transfer: Option<Transfer>,
    pub readers: Arc<Readers>,
    pub is_unmeasured: bool,
    pub may_freeze: bool,
    pub bound: Option<Bound>,
}

#[async_trait::async_trait]
impl Profiler for Server {
    async fn record(self: Box<Self>, request: RecordRequest<'_>) -> Result<(Recorded, Vec<String>)> {
        let RecordRequest { assignment, start, starts, duration, stopped, cut_by, spool, received, .. } =
            request;
        let bound = self.bound.filter(|bound| bound.longest < duration);
        let duration = bound.map_or(duration, |bound| bound.longest);
        let (tracer, mut warnings) = self.adapt(&assignment.tracer);
        let options = ProfileOptions {
            start_timestamp_ns: start.0.max(0).unsigned_abs(),
            duration_ms: millis(duration),
            ..options(&tracer)
        };
        let request = request::request(options, self.transfer.as_ref());
        let (address, ends) = (&self.client.address, starts.max(Instant::now()) + duration);
        let is_stopped = AtomicBool::new(false);
        let watch = async {
            tokio::select! {
                () = stopped => is_stopped.store(true, Ordering::Relaxed),
                // The server times the window on its wall clock, which may have been set back.
                () = sleep_until(ends + MAX_OVERRUN) => {}
            }
            // This ends the window and keeps its data. It does nothing to one that has ended.
            let terminate = TerminateRequest { session_id: request.session_id.clone() }.encode_to_vec();
            if let Err(error) = self.client.call("Terminate", &terminate, REPLY_TIMEOUT).await {
                tracing::warn!("{address} did not confirm the window's end, and may record on: {error}");
            }
            self.until_silent(&received).await
        };
        let record = async {
            let (body, start_failure) = tokio::select! {
                reply = self.profile(request.clone(), starts, ends, &is_stopped).boxed() => reply?,
                error = watch.boxed() => return Err(error),
            };
            if let Some(cause) = body.cut_by.clone().or(bound.map(Bound::cause)) {
                cut_by.get_or_init(|| cause);
            }
            // A server that waits for our turn is not asked whether it lives: thousands may.
            let read = async { self.read(body, spool.clone(), &received).boxed().await };
            Ok((self.readers.in_turn(&received, read).await?, start_failure))
        };
        let recorded = record.await;
        let is_empty = match &recorded {
            Ok((Recorded::Spooled { scanned: Some((facts, _)), .. }, _)) => facts.events == 0,
            other => other.as_ref().is_err_and(|error| error.outcome == Outcome::Empty),
        };
        let why_empty = recorded.as_ref().ok().and_then(|(_, start_failure)| start_failure.clone());
        if let Some(why) = why_empty.or(self.may_freeze.then(freeze::why_empty)).filter(|_| is_empty) {
            return Err(TargetError::new(Outcome::Empty, why));
        }
        let (recorded, start_failure) = recorded.map_err(|mut error| {
            if error.outcome == Outcome::Lost && self.may_harm(&assignment.tracer) {
                error.message += &format!(". Or: {CRASH_HINT}");
            }
            error
        })?;
        warnings.extend(start_failure);
        Ok((recorded, warnings))
    }

    fn timeout_hint(&self, assignment: &Assignment) -> String {
        if !self.adapt(&assignment.tracer).0.needs_gil() {
            return String::new();
        }
        let hints = self.may_harm(&assignment.tracer).then_some(FREEZE_HINT).into_iter().chain([GIL_HINT]);
        hints.map(|hint| format!(". Or: {hint}")).collect()
    }
}

impl Server {
    /// Call for a server that is to reply with its trace.
    pub async fn measure_bound(&mut self, tracer: &Tracer, window: Duration) -> Result<()> {
        self.bound = rate::bound(&self.client, options(&self.adapt(tracer).0), window).await?;
        Ok(())
    }

    /// The caller may have been wrong that the job is immune.
    fn may_harm(&self, tracer: &Tracer) -> bool {
        self.adapt(tracer).0.needs_gil() && tracer.freeze_immune
    }

    /// What of `asked` this server can be given without harm, and the warnings that its trace then carries.
    fn adapt(&self, asked: &Tracer) -> (Tracer, Vec<String>) {
        let (mut tracer, mut warnings) = (asked.clone(), Vec::new());
        if self.may_freeze {
            warnings.push(freeze::WARNING.into());
            (tracer.host_level, tracer.python_level) = (Some(0), Some(0));
        }
        if tracer.advanced.remove(CONTINUOUS).is_some_and(|setting| setting != Setting::Bool(false)) {
            warnings
                .push(format!("{CONTINUOUS} is left off: with it only the window's last seconds come back"));
        }
        if self.is_unmeasured {
            warnings.push(
                "the server does not tell its time, so the host's clock is trusted and the skew may be wrong"
                    .into(),
            );
        }
        (tracer, warnings)
    }

    /// Waits for the reply to begin. Also gives a warning if a tracer would not start.
    ///
    /// A call that fails inside its window failed to start and has recorded nothing, so asking again is still one
    /// attempt. After a stop it may be the export that failed, and nobody would stop a second window.
    async fn profile(
        &self,
        mut request: ProfileRequest,
        starts: Instant,
        ends: Instant,
        is_stopped: &AtomicBool,
    ) -> Result<(Body, Option<String>)> {
        let (mut reply, mut warning) = (self.start(&request.encode_to_vec(), starts).await, None);
        let left = millis(ends.saturating_duration_since(Instant::now()));
        let is_open = left > 0 && !is_stopped.load(Ordering::Relaxed);
        if is_open && let Err(RpcError::Failed(cause)) = &reply {
            warning = Some(format!(
                "a tracer failed to start, so device events are probably missing: {cause}; see the job's log, and \
                 check --advanced and the job's right to profile its devices"
            ));
            // The other tracers' events are still worth having.
            request.duration_ms = request.duration_ms.min(left);
            let options = request.opts.get_or_insert_default();
            (options.duration_ms, options.raise_error_on_start_failure) = (request.duration_ms, false);
            reply = self.start(&request.encode_to_vec(), starts).await;
        }
        Ok((reply.map_err(|error| call_failed(&self.client.address, error))?, warning))
    }

    /// A profiler that is busy is asked again until the window opens.
    async fn start(&self, request: &[u8], starts: Instant) -> Result<Body, RpcError> {
        let call = (|| async { Ok(self.client.start("Profile", request).await?) }).retry(WHILE_BUSY);
        call.when(|error| matches!(error, RpcError::Busy) && Instant::now() < starts).await
    }

    async fn read(&self, body: Body, spool: Spool, received: &Arc<AtomicU64>) -> Result<Recorded> {
        let (address, counter) = (&self.client.address, received.clone());
        self.client.begin_reading();
        let read = async {
            match &self.transfer {
                None => reply::receive(body, spool, counter, address.clone()).await,
                Some(transfer) => reply::receive_file(body, transfer, spool, counter, address).await,
            }
        };
        tokio::select! {
            read = read => read,
            error = self.until_silent(received) => Err(error),
        }
    }

    /// Completes if the server stops sending and answering.
    async fn until_silent(&self, received: &AtomicU64) -> TargetError {
        let (address, mut last_answer) = (&self.client.address, Instant::now());
        while last_answer.elapsed() < SILENCE_TIMEOUT {
            let before = received.load(Ordering::Relaxed);
            sleep(PING_EVERY).await;
            if received.load(Ordering::Relaxed) > before || self.client.is_alive(REPLY_TIMEOUT).await {
                last_answer = Instant::now();
            }
        }
        let silence = human(SILENCE_TIMEOUT);
        let message = format!(
            "{address} gave no trace and has not answered for {silence}; its process is frozen or its host is cut off"
        );
        TargetError::new(Outcome::TimedOut, message)
    }
}

fn options(tracer: &Tracer) -> ProfileOptions {
    let setting = |(key, setting): (&String, &Setting)| {
        let value = match setting {
            Setting::Text(text) => setting::Value::StringValue(text.clone()),
            Setting::Bool(flag) => setting::Value::BoolValue(*flag),
            Setting::Int(number) => setting::Value::Int64Value(*number),
        };
        (key.clone(), profile_options::Setting { value: Some(value) })
    };
    ProfileOptions {
        version: 1,
        host_tracer_level: tracer.host_level(),
        device_tracer_level: tracer.device_level(),
        python_tracer_level: tracer.python_level(),
        enable_hlo_proto: tracer.hlo_protos(),
        include_dataset_ops: tracer.dataset_ops(),
        advanced_configuration: tracer.advanced.iter().map(setting).collect(),
        raise_error_on_start_failure: true,
        ..ProfileOptions::default()
    }
}
