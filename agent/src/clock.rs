//! This host's clock against the coordinator's.

use std::sync::Arc;
use std::time::Duration;

use sliceprof_core::time::{WallClock, nanos};
use sliceprof_core::{ClockOffset, Exchange, HostInstant, RefInstant};
use sliceprof_proto::link::from_agent::Message;
use sliceprof_proto::link::{ClockQuery, ClockReply, FromAgent};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::sampler::{CROWD, Sampler};
use crate::uplink::Uplink;

const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// Clocks that drift apart may agree with an estimate for several exchanges before they contradict it again.
const DOUBT: Duration = Duration::from_secs(60);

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

    pub fn now(&self) -> RefInstant {
        self.anchor.0 + self.anchor.1.elapsed()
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

/// An estimate that is kept up between captures, when the link is quiet.
struct Standing {
    offset: ClockOffset,
    taken: ClockMap,
    /// When an exchange last showed that the clocks move apart faster than an estimate allows for.
    contradicted: Option<Instant>,
}

impl Standing {
    fn renewed(last: Option<Self>, fresh: ClockOffset, taken: ClockMap) -> Self {
        let Some(last) = last else { return Self { offset: fresh, taken, contradicted: None } };
        match fresh.intersect(last.aged()) {
            Some(offset) => Self { offset, taken, ..last },
            None => Self { offset: fresh, taken, contradicted: Some(Instant::now()) },
        }
    }

    fn aged(&self) -> ClockOffset {
        self.offset.aged(self.taken.anchor.1.elapsed())
    }

    fn now(&self) -> Option<ClockOffset> {
        let is_trusted = self.contradicted.is_none_or(|at| at.elapsed() > DOUBT);
        (is_trusted && self.taken.step() == 0).then(|| self.aged())
    }
}

pub struct LinkClock {
    uplink: Arc<Uplink>,
    pub wall: WallClock,
    is_in_process: bool,
    reply: watch::Sender<(ClockReply, i64)>,
    /// The last serial used. Holding it is the turn to measure.
    serial: Mutex<u64>,
    standing: parking_lot::Mutex<Option<Standing>>,
}

impl LinkClock {
    pub fn new(uplink: Arc<Uplink>, wall: WallClock, is_in_process: bool) -> Self {
        Self {
            uplink,
            wall,
            is_in_process,
            reply: watch::Sender::default(),
            serial: Mutex::default(),
            standing: Default::default(),
        }
    }

    fn now(&self) -> i64 {
        HostInstant::from(self.wall.now()).0
    }

    pub fn answered(&self, reply: ClockReply) {
        self.reply.send_replace((reply, self.now()));
    }

    /// Waits for a link if there is none. The caller's assignment bounds that: it ends with its capture.
    /// In a large job one exchange is enough, to show that the standing estimate still holds.
    pub async fn measure(&self, job_size: u32) -> ClockMap {
        let mut serial = self.serial.lock().await;
        let is_in_a_crowd = job_size >= CROWD && !self.is_in_process;
        loop {
            let unmeasured = ClockMap::new(ClockOffset::default(), Duration::ZERO, self.wall.clone());
            let standing = self.standing.lock().as_ref().filter(|_| is_in_a_crowd).and_then(Standing::now);
            let sampler = self.sample(&mut serial, Sampler::new(is_in_a_crowd, standing)).await;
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

    /// Keeps a standing estimate for as long as one link lasts: the next may lead to another coordinator's clock.
    ///
    /// Each exchange comes just before a ping would, so neither end sends one.
    pub async fn keep_estimate<Never>(&self, ping_interval: Duration) -> Never {
        let _with_the_link = scopeguard::guard((), |()| *self.standing.lock() = None);
        sleep(ping_interval.mul_f64(rand::random())).await;
        loop {
            let mut serial = self.serial.lock().await;
            let taken = ClockMap::new(ClockOffset::default(), Duration::ZERO, self.wall.clone());
            if let Some(fresh) = ClockOffset::estimate(self.exchange(&mut serial).await.as_slice()) {
                let mut standing = self.standing.lock();
                *standing = Some(Standing::renewed(standing.take(), fresh, taken));
            }
            drop(serial);
            sleep(ping_interval.mul_f64(rand::random_range(0.8..0.95))).await;
        }
    }

    async fn sample(&self, serial: &mut u64, mut sampler: Sampler) -> Sampler {
        while sampler.wants_more() {
            match self.exchange(serial).await {
                Some(exchange) => sampler.add(exchange),
                None => sleep(Duration::from_millis(50)).await,
            }
        }
        sampler
    }

    async fn exchange(&self, serial: &mut u64) -> Option<Exchange> {
        *serial += 1;
        let serial = *serial;
        let exchange = async {
            let link = self.uplink.attached().await?;
            let permit = link.reserve().await.ok()?;
            let sent = self.now();
            permit.send(FromAgent { message: Some(Message::ClockQuery(ClockQuery { serial })) });
            let (reply, received) =
                *self.reply.subscribe().wait_for(|(reply, _)| reply.serial == serial).await.ok()?;
            Some(Exchange { sent, arrived: reply.now, left: reply.now, received })
        };
        timeout(REPLY_TIMEOUT, exchange).await.ok()?
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    /// The standing estimate's error and uncertainty after each of 50 exchanges, of which every third is slow.
    async fn follow(drift: f64) -> Vec<Option<(i64, i64)>> {
        let (began, mut standing, mut seen) = (Instant::now(), None, Vec::new());
        let wall = WallClock::new(move || UNIX_EPOCH + began.elapsed());
        let truth = || nanos(began.elapsed().mul_f64(drift));
        for round in 0..50 {
            let uncertainty_nanos = if round % 3 == 2 { 50_000_000 } else { 150_000 };
            let taken = ClockMap::new(ClockOffset::default(), Duration::ZERO, wall.clone());
            let fresh = ClockOffset { nanos: truth(), uncertainty_nanos };
            let renewed = Standing::renewed(standing.take(), fresh, taken);
            sleep(Duration::from_secs(4)).await;
            seen.push(renewed.now().map(|offset| ((offset.nanos - truth()).abs(), offset.uncertainty_nanos)));
            standing = Some(renewed);
        }
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn single_exchanges_keep_a_close_estimate_unless_the_clocks_drift_apart() {
        let is_close = |&(error, uncertainty): &(i64, i64)| error <= uncertainty && uncertainty < 300_000;
        assert!(follow(10e-6).await.iter().all(|seen| seen.as_ref().is_some_and(is_close)));
        assert!(follow(50e-6).await[5..].iter().all(Option::is_none));
    }
}
