//! Decides how many clock exchanges are enough.

use std::time::Duration;

use sliceprof_core::{ClockOffset, Exchange};
use tokio::time::Instant;

const MIN_EXCHANGES: usize = 3;
const MAX_EXCHANGES: usize = 12;
const GOOD_ENOUGH_NANOS: i64 = 120_000;
/// Where thousands of hosts share one process's time, the last bit of precision would cost seconds.
const GOOD_ENOUGH_IN_A_CROWD_NANOS: i64 = 500_000;
/// On a slow or crowded path more exchanges delay the capture and add little.
const BUDGET: Duration = Duration::from_millis(60);
/// From this many targets on, clock exchanges would queue behind each other, and so measure the queue.
pub const CROWD: u32 = 128;

/// Collects exchanges with another clock until its offset is known well enough.
pub struct Sampler {
    exchanges: Vec<Exchange>,
    /// What was known before.
    prior: Option<ClockOffset>,
    good_enough_nanos: i64,
    began: Instant,
}

impl Sampler {
    pub fn new(is_in_a_crowd: bool, prior: Option<ClockOffset>) -> Self {
        let good_enough_nanos = if is_in_a_crowd { GOOD_ENOUGH_IN_A_CROWD_NANOS } else { GOOD_ENOUGH_NANOS };
        Self { exchanges: Vec::new(), prior, good_enough_nanos, began: Instant::now() }
    }

    pub fn add(&mut self, exchange: Exchange) {
        self.exchanges.push(exchange);
    }

    pub fn estimate(&self) -> Option<ClockOffset> {
        self.narrowed().or_else(|| ClockOffset::estimate(&self.exchanges))
    }

    /// `None` unless there is a prior, and the exchanges bear it out.
    fn narrowed(&self) -> Option<ClockOffset> {
        ClockOffset::estimate(&self.exchanges)?.intersect(self.prior?)
    }

    pub fn wants_more(&self) -> bool {
        let is_good =
            self.estimate().is_some_and(|offset| offset.uncertainty_nanos <= self.good_enough_nanos);
        let count = self.exchanges.len();
        let has_time = count < MAX_EXCHANGES && self.began.elapsed() < BUDGET;
        self.narrowed().is_none() && (count < MIN_EXCHANGES || has_time && !is_good)
    }

    /// The median, which the first exchange's set-up does not distort.
    pub fn round_trip(&self) -> Duration {
        let mut trips: Vec<_> =
            self.exchanges.iter().map(|one| one.received.saturating_sub(one.sent)).collect();
        trips.sort_unstable();
        Duration::from_nanos(trips.get(trips.len() / 2).map_or(0, |trip| trip.max(&0).unsigned_abs()))
    }
}
