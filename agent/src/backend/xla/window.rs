//! One window on a server that was found ready.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use sliceprof_core::Outcome;
use sliceprof_core::link::Assignment;
use sliceprof_core::spec::{FreezeRisk, Setting, Tracer};
use sliceprof_core::time::{human, millis};
use sliceprof_proto::xla::profile_options::{self, setting};
use sliceprof_proto::xla::{ProfileOptions, ProfileRequest, TerminateRequest};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::faults::{FREEZE_HINT, GIL_HINT, broken};
use super::handover::Handover;
use super::readers::Readers;
use super::rpc::{Body, Client, RpcError};
use super::{ANSWER_TIMEOUT, BUSY_RETRY, reply, request};
use crate::backend::{Profiler, RecordRequest, Recorded};
use crate::error::TargetError;

/// An export may take minutes, but its server goes on answering pings. One that stops is frozen or gone.
const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(40);
/// Leaves a device tracer that started late its whole window.
const OVERRUN_LIMIT: Duration = Duration::from_secs(3);
/// With this advanced setting a reply holds only the window's last seconds.
const CONTINUOUS: &str = "enable_continuous_profiling";

pub struct Server {
    /// The connection that was prepared. It is never reopened: a new one might lead to a restarted process.
    pub client: Client,
    pub handover: Option<Handover>,
    pub readers: Arc<Readers>,
    pub is_unmeasured: bool,
    pub freeze_risk: FreezeRisk,
}

#[async_trait::async_trait]
impl Profiler for Server {
    async fn record(
        self: Box<Self>,
        take: RecordRequest<'_>,
    ) -> Result<(Recorded, Vec<String>), TargetError> {
        let RecordRequest { assignment, start, starts, duration, stopped, spool, received, .. } = take;
        let (tracer, mut warnings) = self.adapt(&assignment.tracer);
        let options = ProfileOptions {
            start_timestamp_ns: start.0.max(0).unsigned_abs(),
            duration_ms: millis(duration),
            ..options(&tracer)
        };
        let request = request(options, self.handover.as_ref());
        let (address, ends) = (self.client.address(), starts.max(Instant::now()) + duration);
        let record = async {
            let (body, start_failure) = self.profile(request.clone(), starts, ends).await?;
            let read = async {
                match &self.handover {
                    None => reply::receive(body, spool.clone(), received.clone(), address).await,
                    Some(handover) => {
                        reply::pick_up(body, handover, spool.clone(), received.clone(), address).await
                    }
                }
            };
            Ok((self.readers.in_turn(&received, read).await?, start_failure))
        };
        let watch = async {
            tokio::select! {
                () = stopped => if !self.terminate(&request.session_id).await {
                    tracing::warn!("{address} did not confirm an early stop; it ends at the window's full length");
                },
                // The server times the window on its wall clock, which may have been set back.
                () = sleep_until(ends + OVERRUN_LIMIT) => {
                    self.terminate(&request.session_id).await;
                }
            }
            self.silence().await
        };
        let recorded = tokio::select! {
            recorded = record => recorded,
            error = watch => Err(error),
        };
        let is_empty = match &recorded {
            Ok((Recorded::Spooled { scanned: Some((facts, _)), .. }, _)) => facts.events == 0,
            other => other.as_ref().is_err_and(|error| error.outcome == Outcome::Empty),
        };
        let why_empty = recorded.as_ref().ok().and_then(|(_, start_failure)| start_failure.clone());
        if let Some(why) = why_empty.or(self.freeze_risk.why_empty()).filter(|_| is_empty) {
            return Err(TargetError::new(Outcome::Empty, why));
        }
        let (recorded, start_failure) = recorded?;
        warnings.extend(start_failure);
        Ok((recorded, warnings))
    }

    fn timeout_hint(&self, assignment: &Assignment) -> String {
        if !self.adapt(&assignment.tracer).0.needs_gil() {
            return String::new();
        }
        // The caller's word that the job is immune may have been wrong.
        let may_be_frozen = self.freeze_risk == FreezeRisk::Possible || assignment.tracer.freeze_immune;
        let hints = may_be_frozen.then_some(FREEZE_HINT).into_iter().chain([GIL_HINT]);
        hints.map(|hint| format!(". Or: {hint}")).collect()
    }
}

impl Server {
    /// What of `asked` this server can be given without harm, and the warnings that its trace then carries.
    fn adapt(&self, asked: &Tracer) -> (Tracer, Vec<String>) {
        let (mut tracer, mut warnings) = (asked.clone(), Vec::from_iter(self.freeze_risk.warning()));
        if self.freeze_risk == FreezeRisk::Likely {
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
    /// A call that fails at its start has recorded nothing, so asking again is still one attempt.
    async fn profile(
        &self,
        mut request: ProfileRequest,
        starts: Instant,
        ends: Instant,
    ) -> Result<(Body, Option<String>), TargetError> {
        let mut start_failure = None;
        loop {
            let error = match self.client.start("Profile", &request.encode_to_vec()).await {
                Ok(body) => return Ok((body, start_failure)),
                Err(error) => error,
            };
            let left = millis(ends.saturating_duration_since(Instant::now()));
            match &error {
                _ if error.is_busy() && Instant::now() < starts => sleep(BUSY_RETRY / 10).await,
                // The other tracers' events are still worth having.
                RpcError::Status { message, .. }
                    if start_failure.is_none() && left > 0 && !error.is_busy() && !error.is_empty_trace() =>
                {
                    start_failure = Some(format!(
                        "a tracer failed to start, so device events are probably missing: {message}; see the job's \
                         log, and check --advanced and the job's right to profile its devices"
                    ));
                    request.duration_ms = request.duration_ms.min(left);
                    let options = request.opts.get_or_insert_default();
                    (options.duration_ms, options.raise_error_on_start_failure) =
                        (request.duration_ms, false);
                }
                _ => return Err(broken(self.client.address(), &error)),
            }
        }
    }

    /// Ends the window and keeps its data. It does nothing to one that has ended.
    async fn terminate(&self, session_id: &str) -> bool {
        let request = TerminateRequest { session_id: session_id.into() }.encode_to_vec();
        matches!(timeout(ANSWER_TIMEOUT, self.client.call("Terminate", &request)).await, Ok(Ok(_)))
    }

    /// Completes if the server stops answering. Pings use new connections: gRPC hangs up on one that pings often.
    async fn silence(&self) -> TargetError {
        let address = self.client.address();
        let mut last_answer = Instant::now();
        while last_answer.elapsed() < SILENCE_LIMIT {
            sleep(PING_EVERY).await;
            if let Ok(true) = timeout(ANSWER_TIMEOUT, Client::ping(address)).await {
                last_answer = Instant::now();
            }
        }
        let silence = human(SILENCE_LIMIT);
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
