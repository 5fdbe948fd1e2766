//! Decides how many clock exchanges are enough.

use std::time::Duration;

use sliceprof_core::{ClockOffset, Exchange};
use tokio::time::Instant;

const MIN_EXCHANGES: usize = 3;
const MAX_EXCHANGES: usize = 12;
const GOOD_ENOUGH_NANOS: i64 = 120_000;
/// On a slow or crowded path more exchanges delay the capture and add little.
const BUDGET: Duration = Duration::from_millis(60);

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
        count < MIN_EXCHANGES || (count < MAX_EXCHANGES && !is_good && self.began.elapsed() < BUDGET)
    }

    /// The median, which the first exchange's set-up does not distort.
    pub fn round_trip(&self) -> Duration {
        let mut trips: Vec<_> =
            self.exchanges.iter().map(|one| one.received.saturating_sub(one.sent)).collect();
        trips.sort_unstable();
        Duration::from_nanos(trips.get(trips.len() / 2).map_or(0, |trip| trip.max(&0).unsigned_abs()))
    }
}
