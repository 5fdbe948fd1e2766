//! The rig's time: true time is tokio's paused clock, and each process has a wall clock of its own.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sliceprof_core::HostInstant;
use sliceprof_core::time::{WallClock, nanos};
use tokio::sync::watch;
use tokio::time::{Instant, advance, sleep, timeout};
use tracing_subscriber::fmt::format::Writer;

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(86_400);

thread_local! {
    /// One moment on both clocks. A rig has its thread to itself.
    static ORIGIN: std::cell::Cell<(SystemTime, Instant)> = (SystemTime::now(), Instant::now()).into();
}

/// Makes it the same date in every run. It lies in the past, so by the files' real times nothing in a spool is old.
pub fn fix_origin() {
    ORIGIN.set((SystemTime::UNIX_EPOCH + 20_000 * DAY, Instant::now()));
}

/// True time since the rig began.
pub fn elapsed() -> Duration {
    ORIGIN.get().1.elapsed()
}

/// Lets time pass, with every timer firing when it is due. An hour takes seconds of CPU.
pub async fn pass(duration: Duration) {
    sleep(duration).await;
}

/// Like [`pass`] for the first half minute. The rest goes by in one leap, as if every process had been paused.
pub async fn skip(duration: Duration) {
    let lived = duration.min(MINUTE / 2);
    sleep(lived).await;
    advance(duration - lived).await;
}

#[derive(Clone)]
pub struct Clock {
    origin: (SystemTime, Instant),
    /// In nanoseconds, against true time.
    error: Arc<watch::Sender<i64>>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { origin: ORIGIN.get(), error: Arc::default() }
    }
}

impl Clock {
    pub fn step_ahead(&self, by: Duration) {
        self.error.send_modify(|error| *error += nanos(by));
    }

    pub fn step_back(&self, by: Duration) {
        self.error.send_modify(|error| *error -= nanos(by));
    }

    fn read(&self) -> SystemTime {
        let (truly, error) = (self.origin.0 + self.origin.1.elapsed(), *self.error.borrow());
        let size = Duration::from_nanos(error.unsigned_abs());
        if error < 0 { truly - size } else { truly + size }
    }

    pub fn now(&self) -> HostInstant {
        self.read().into()
    }

    pub fn wall(&self) -> WallClock {
        let clock = self.clone();
        WallClock::new(move || clock.read())
    }

    /// Waits until this clock reads `at`, whatever steps it takes.
    pub async fn reads(&self, at: HostInstant) {
        let mut steps = self.error.subscribe();
        while let Ok(left @ 1..) = u64::try_from(at.0 - self.now().0) {
            let _ = timeout(Duration::from_nanos(left), steps.changed()).await;
        }
    }
}

pub fn log_if_asked() {
    if let Ok(level) = std::env::var("RIG_LOG") {
        let stamp: fn(&mut Writer) -> std::fmt::Result = |out| write!(out, "{:9.3}", elapsed().as_secs_f64());
        let logs = tracing_subscriber::fmt().with_env_filter(format!("sliceprof={level}")).with_timer(stamp);
        let _ = logs.with_test_writer().try_init();
    }
}
