//! Calls to a coordinator that outlast its restarts and failovers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use sliceprof_core::capture::{Phase, View};
use sliceprof_core::{ApiError, ErrorCode, Spec};
use sliceprof_net::{Connection, Dialer};
use sliceprof_proto::v1::coordinator_client::CoordinatorClient;
use sliceprof_proto::{error_from_status, v1};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Response, Status};

use crate::progress::Progress;

/// Covers a failover, and still reports a wrong address soon.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// A coordinator that has answered is worth a longer wait: the capture goes on without it.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_REPLY: usize = 128 << 20;

pub type Stub = CoordinatorClient<Connection>;

pub struct Client {
    dialer: Dialer,
    /// The flags that reach the same coordinator again, for commands that we suggest. `None` in direct mode.
    pub flags: Option<String>,
    stub: Mutex<Option<Stub>>,
    has_answered: AtomicBool,
}

impl Client {
    pub fn new(dialer: Dialer, flags: Option<String>) -> Self {
        Self { dialer, flags, stub: Mutex::default(), has_answered: AtomicBool::new(false) }
    }

    /// Repeats `request`, which must be safe to repeat, for as long as the coordinator is merely unavailable.
    pub async fn call<R: Clone, T>(
        &self,
        method: impl AsyncFn(&mut Stub, R) -> Result<Response<T>, Status>,
        request: R,
    ) -> Result<T, ApiError> {
        let attempt = || async {
            let answer = async {
                let answer = method(&mut self.stub().await?, request.clone()).await;
                answer.map(Response::into_inner).map_err(error_from_status)
            };
            let silent = |_| Err(ApiError::unavailable("the coordinator does not answer"));
            let answer = timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(silent);
            match &answer {
                Err(error) if error.kind == ErrorCode::Unavailable => *self.stub.lock().await = None,
                _ => self.has_answered.store(true, Relaxed),
            }
            answer
        };
        let began = Instant::now();
        let limit = || if self.has_answered.load(Relaxed) { RECONNECT_TIMEOUT } else { CONNECT_TIMEOUT };
        let answer = attempt
            .retry(ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times())
            .when(|error| error.kind == ErrorCode::Unavailable && began.elapsed() <= limit())
            .notify(|error, _| {
                tracing::info!("{error}; trying again");
                self.dialer.move_on();
            });
        answer.await.map_err(|error| match error.kind {
            ErrorCode::Unavailable => ApiError::unavailable(format!(
                "{error}; check that it is running, and that --coordinator has its scheme and port"
            )),
            _ => error,
        })
    }

    async fn stub(&self) -> Result<Stub, ApiError> {
        let mut known = self.stub.lock().await;
        if let Some(stub) = &*known {
            return Ok(stub.clone());
        }
        let stub = Stub::new(self.dialer.connect().await?).max_decoding_message_size(MAX_REPLY);
        Ok(known.insert(stub).clone())
    }

    pub async fn create(&self, spec: &Spec, request_id: Option<&str>) -> Result<View, ApiError> {
        let request = v1::CreateCaptureRequest {
            request_id: request_id_or_new(request_id),
            spec: Some(spec.clone().into()),
        };
        self.call(Stub::create_capture, request).await?.try_into()
    }

    pub async fn check(&self, spec: &Spec) -> Result<View, ApiError> {
        let request = v1::CheckCaptureRequest { spec: Some(spec.clone().into()) };
        self.call(Stub::check_capture, request).await?.try_into()
    }

    pub async fn get(&self, id: &str) -> Result<View, ApiError> {
        self.call(Stub::get_capture, v1::GetCaptureRequest { id: id.into() }).await?.try_into()
    }

    pub async fn stop(&self, id: &str) -> Result<View, ApiError> {
        self.call(Stub::stop_capture, v1::StopCaptureRequest { id: id.into() }).await?.try_into()
    }

    pub async fn cancel(&self, id: &str) -> Result<View, ApiError> {
        self.call(Stub::cancel_capture, v1::CancelCaptureRequest { id: id.into() }).await?.try_into()
    }

    /// Follows a capture until it reaches `phase`.
    pub async fn until(&self, id: &str, phase: Phase, progress: &impl Progress) -> Result<View, ApiError> {
        let mut was_seen = false;
        let watch = self.watch(id, |view| {
            was_seen |= view.is_some();
            match view {
                Some(view) => progress.show(view),
                None => progress.say("lost the coordinator; the capture goes on, and we are reconnecting"),
            }
            view.is_some_and(|view| view.phase >= phase)
        });
        match watch.await {
            // No error of the request, which would mean that no profiler was touched.
            Err(error) if was_seen && error.kind == ErrorCode::NotFound => {
                Err(ApiError::unavailable(format!(
                    "the coordinator no longer knows capture {id}, so it has lost its state. Agents keep what they recorded: \
                 once they are back, `sliceprof fetch {id} --logdir DIR` recovers it"
                )))
            }
            view => view,
        }
    }

    /// Shows each update to `seen`, or `None` when the stream breaks, until `seen` returns true.
    pub async fn watch(
        &self,
        id: &str,
        mut seen: impl FnMut(Option<&View>) -> bool,
    ) -> Result<View, ApiError> {
        loop {
            let mut updates =
                self.call(Stub::watch_capture, v1::WatchCaptureRequest { id: id.into() }).await?;
            while let Ok(Some(update)) = updates.message().await {
                let view = update.try_into()?;
                if seen(Some(&view)) {
                    return Ok(view);
                }
            }
            seen(None);
            *self.stub.lock().await = None;
            sleep(RETRY_DELAY).await;
        }
    }
}

/// Every creation has a request id, so that a repeat after a lost answer still creates once.
pub fn request_id_or_new(given: Option<&str>) -> String {
    given.map_or_else(|| format!("cli-{:032x}", rand::random::<u128>()), String::from)
}
