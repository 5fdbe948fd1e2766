//! This host's clock against the coordinator's.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sliceprof_core::time::nanos;
use sliceprof_core::{ClockOffset, Exchange, HostInstant, RefInstant};
use sliceprof_proto::link::from_agent::Message;
use sliceprof_proto::link::{ClockQuery, ClockReply, FromAgent};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::link::Uplink;

const LEAST_EXCHANGES: usize = 3;
const MOST_EXCHANGES: usize = 12;
const GOOD_ENOUGH_NANOS: i64 = 120_000;
/// On a slow or crowded path more exchanges delay the capture and add little.
const BUDGET: Duration = Duration::from_millis(60);
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// Wall and monotonic time disagree by more than this only if the wall clock was stepped.
const STEP: Duration = Duration::from_millis(20);

pub fn host_now() -> HostInstant {
    SystemTime::now().into()
}

/// Collects exchanges with another clock until its offset is known well enough.
pub struct Sampler {
    exchanges: Vec<Exchange>,
    began: Instant,
}

impl Sampler {
    pub fn new() -> Self {
        Self { exchanges: Vec::new(), began: Instant::now() }
    }

    pub fn add(&mut self, exchange: Exchange) {
        self.exchanges.push(exchange);
    }

    pub fn estimate(&self) -> Option<ClockOffset> {
        ClockOffset::estimate(&self.exchanges)
    }

    pub fn wants_more(&self) -> bool {
        let is_good = self.estimate().is_some_and(|offset| offset.uncertainty_nanos <= GOOD_ENOUGH_NANOS);
        let count = self.exchanges.len();
        count < LEAST_EXCHANGES || (count < MOST_EXCHANGES && !is_good && self.began.elapsed() < BUDGET)
    }

    /// The median, which the first exchange's set-up does not distort.
    pub fn round_trip(&self) -> Duration {
        let mut trips: Vec<_> =
            self.exchanges.iter().map(|one| one.received.saturating_sub(one.sent)).collect();
        trips.sort_unstable();
        Duration::from_nanos(trips.get(trips.len() / 2).map_or(0, |trip| trip.max(&0).unsigned_abs()))
    }
}

/// Places the coordinator's instants on this host, as of one measurement.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    /// This host's clock minus the coordinator's.
    pub offset: ClockOffset,
    pub round_trip: Duration,
    anchor: (RefInstant, Instant),
}

impl Timeline {
    fn new(offset: ClockOffset, round_trip: Duration) -> Self {
        Self { offset, round_trip, anchor: (offset.to_reference(host_now()), Instant::now()) }
    }

    /// For a clock that is the coordinator's own, or where being a little off does no harm.
    pub fn unmeasured() -> Self {
        Self::new(ClockOffset::default(), Duration::ZERO)
    }

    /// On the monotonic clock, so that no timer is moved by a step of the wall clock.
    pub fn instant(&self, at: RefInstant) -> Instant {
        let (reference, instant) = self.anchor;
        (instant + at.since(reference)).checked_sub(reference.since(at)).unwrap_or(instant)
    }

    /// On the wall clock as it is now. Were a step missed, a profiler would sit locked until the wrong time.
    pub fn wall_time(&self, at: RefInstant) -> HostInstant {
        let expected = self.offset.to_host(self.anchor.0 + self.anchor.1.elapsed());
        let step = host_now().0.saturating_sub(expected.0);
        HostInstant(self.offset.to_host(at).0.saturating_add(if step.abs() > nanos(STEP) { step } else { 0 }))
    }
}

pub struct LinkClock {
    uplink: Arc<Uplink>,
    reply: watch::Sender<(ClockReply, i64)>,
    /// The last serial used. Holding it is the turn to measure.
    serial: Mutex<u64>,
}

impl LinkClock {
    pub fn new(uplink: Arc<Uplink>) -> Self {
        Self { uplink, reply: watch::Sender::default(), serial: Mutex::default() }
    }

    pub fn answered(&self, reply: ClockReply) {
        self.reply.send_replace((reply, host_now().0));
    }

    /// Waits for a link if there is none. The caller's order bounds that: it ends with its capture.
    pub async fn measure(&self) -> Timeline {
        let mut serial = self.serial.lock().await;
        loop {
            let mut sampler = Sampler::new();
            while sampler.wants_more() {
                *serial += 1;
                match timeout(REPLY_TIMEOUT, self.exchange(*serial)).await {
                    Ok(Some(exchange)) => sampler.add(exchange),
                    _ => sleep(Duration::from_millis(50)).await,
                }
            }
            if let Some(offset) = sampler.estimate() {
                return Timeline::new(offset.reversed().or_trust_host(), sampler.round_trip());
            }
        }
    }

    async fn exchange(&self, serial: u64) -> Option<Exchange> {
        let link = self.uplink.attached().await?;
        let permit = link.reserve().await.ok()?;
        let sent = host_now().0;
        permit.send(FromAgent { message: Some(Message::ClockQuery(ClockQuery { serial })) });
        let (reply, received) =
            *self.reply.subscribe().wait_for(|(reply, _)| reply.serial == serial).await.ok()?;
        Some(Exchange { sent, arrived: reply.now, left: reply.now, received })
    }
}
