//! This host's clock against the coordinator's.

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::time::{WallClock, nanos};
use sliceprof_core::{ClockOffset, Exchange, HostInstant, RefInstant};
use sliceprof_proto::link::from_agent::Message;
use sliceprof_proto::link::{ClockQuery, ClockReply, FromAgent};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::sampler::Sampler;
use crate::uplink::Uplink;

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// Places the coordinator's instants on this host, as of one measurement.
#[derive(Clone)]
pub struct ClockMap {
    /// This host's clock minus the coordinator's.
    pub offset: ClockOffset,
    pub round_trip: Duration,
    anchor: (RefInstant, Instant),
    wall: WallClock,
}

impl ClockMap {
    fn new(offset: ClockOffset, round_trip: Duration, wall: WallClock) -> Self {
        Self { offset, round_trip, anchor: (offset.to_reference(wall.now().into()), Instant::now()), wall }
    }

    /// On the monotonic clock, so that no timer is moved by a step of the wall clock.
    pub fn instant(&self, at: RefInstant) -> Instant {
        let (reference, instant) = self.anchor;
        (instant + at.since(reference)).checked_sub(reference.since(at)).unwrap_or(instant)
    }

    /// On the wall clock as it is now. Were a step missed, a profiler would sit locked until the wrong time.
    pub fn wall_time(&self, at: RefInstant) -> HostInstant {
        HostInstant(self.offset.to_host(at).0.saturating_add(self.step()))
    }

    /// By how many nanoseconds the wall clock has been stepped since the measurement.
    pub fn step(&self) -> i64 {
        let (before, wall, after) = (self.anchor.1.elapsed(), self.wall.now(), self.anchor.1.elapsed());
        let (earliest, latest) = (self.anchor.0 + before, self.anchor.0 + after);
        let wall = self.offset.to_reference(wall.into());
        let step = wall.0.saturating_sub(wall.clamp(earliest, latest).0);
        if step.saturating_abs() > nanos(WallClock::MIN_STEP) { step } else { 0 }
    }
}

pub struct LinkClock {
    uplink: Arc<Uplink>,
    pub wall: WallClock,
    is_in_process: bool,
    reply: watch::Sender<(ClockReply, i64)>,
    /// The last serial used. Holding it is the turn to measure.
    serial: Mutex<u64>,
}

impl LinkClock {
    pub fn new(uplink: Arc<Uplink>, wall: WallClock, is_in_process: bool) -> Self {
        Self { uplink, wall, is_in_process, reply: watch::Sender::default(), serial: Mutex::default() }
    }

    fn now(&self) -> i64 {
        HostInstant::from(self.wall.now()).0
    }

    pub fn answered(&self, reply: ClockReply) {
        self.reply.send_replace((reply, self.now()));
    }

    /// Waits for a link if there is none. The caller's assignment bounds that: it ends with its capture.
    pub async fn measure(&self) -> ClockMap {
        let mut serial = self.serial.lock().await;
        loop {
            let unmeasured = ClockMap::new(ClockOffset::default(), Duration::ZERO, self.wall.clone());
            let mut sampler = Sampler::new();
            while sampler.wants_more() {
                *serial += 1;
                match timeout(REPLY_TIMEOUT, self.exchange(*serial)).await {
                    Ok(Some(exchange)) => sampler.add(exchange),
                    _ => sleep(Duration::from_millis(50)).await,
                }
            }
            if let Some(offset) = sampler.estimate().filter(|_| unmeasured.step() == 0) {
                let offset = offset.reversed().or_trust_host();
                // In one process the two differ only by a step that the coordinator is sitting out.
                return match self.is_in_process {
                    true if offset.nanos == 0 => unmeasured,
                    true => ClockMap::new(offset, Duration::ZERO, unmeasured.wall),
                    false => ClockMap::new(offset, sampler.round_trip(), unmeasured.wall),
                };
            }
        }
    }

    async fn exchange(&self, serial: u64) -> Option<Exchange> {
        let link = self.uplink.attached().await?;
        let permit = link.reserve().await.ok()?;
        let sent = self.now();
        permit.send(FromAgent { message: Some(Message::ClockQuery(ClockQuery { serial })) });
        let (reply, received) =
            *self.reply.subscribe().wait_for(|(reply, _)| reply.serial == serial).await.ok()?;
        Some(Exchange { sent, arrived: reply.now, left: reply.now, received })
    }
}
