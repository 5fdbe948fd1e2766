//! Estimates how far another clock is from ours.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::nanos;
use crate::{HostInstant, RefInstant};

/// The frequency tolerance that NTP assumes of a clock.
const MAX_DRIFT: f64 = 15e-6;

/// One question to another clock. All four are Unix nanoseconds: the outer two on ours, the inner two on theirs.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub sent: i64,
    pub arrived: i64,
    pub left: i64,
    pub received: i64,
}

impl Exchange {
    /// No message arrives before it is sent, so the offset lies in here whatever the path's asymmetry.
    fn bounds(&self) -> (i128, i128) {
        let [sent, arrived, left, received] =
            [self.sent, self.arrived, self.left, self.received].map(i128::from);
        (left - received, arrived - sent)
    }
}

/// Their clock minus ours: positive when they run ahead. The true offset is within the uncertainty of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset {
    pub nanos: i64,
    pub uncertainty_nanos: i64,
}

impl ClockOffset {
    /// Intersects the exchanges' bounds, which keeps the quickest trip in each direction.
    ///
    /// Bounds that contradict the earlier ones mean that a clock was stepped, so only what follows counts.
    pub fn estimate(exchanges: &[Exchange]) -> Option<Self> {
        let (low, high) = exchanges.iter().map(Exchange::bounds).filter(|(low, high)| low <= high).reduce(
            |known, next| {
                let both = (known.0.max(next.0), known.1.min(next.1));
                if both.0 <= both.1 { both } else { next }
            },
        )?;
        Self::between(low, high)
    }

    fn between(low: i128, high: i128) -> Option<Self> {
        let uncertainty_nanos = ((high - low + 1) / 2).try_into().ok().filter(|_| low <= high)?;
        Some(Self { nanos: low.midpoint(high).try_into().ok()?, uncertainty_nanos })
    }

    /// What both measurements allow. `None` if they contradict each other.
    pub fn intersect(self, other: Self) -> Option<Self> {
        let bound = |one: Self, sign| i128::from(one.nanos) + sign * i128::from(one.uncertainty_nanos);
        Self::between(bound(self, -1).max(bound(other, -1)), bound(self, 1).min(bound(other, 1)))
    }

    /// The same measurement after `age`, in which the clocks may have drifted apart.
    pub fn aged(self, age: Duration) -> Self {
        Self {
            uncertainty_nanos: self.uncertainty_nanos.saturating_add(nanos(age.mul_f64(MAX_DRIFT))),
            ..self
        }
    }

    /// Whether the two clocks may well agree.
    pub fn may_be_zero(self) -> bool {
        self.nanos.saturating_abs() <= self.uncertainty_nanos
    }

    /// Trusts the host's clock where the measurement cannot fault it: NTP may be better than our estimate.
    pub fn or_trust_host(self) -> Self {
        if self.may_be_zero() {
            Self {
                nanos: 0,
                uncertainty_nanos: self.uncertainty_nanos.saturating_add(self.nanos.saturating_abs()),
            }
        } else {
            self
        }
    }

    /// The same measurement, seen from the other clock.
    pub fn reversed(self) -> Self {
        Self { nanos: self.nanos.saturating_neg(), ..self }
    }

    /// The offset across two hops.
    pub fn then(self, next: Self) -> Self {
        Self {
            nanos: self.nanos.saturating_add(next.nanos),
            uncertainty_nanos: self.uncertainty_nanos.saturating_add(next.uncertainty_nanos),
        }
    }

    pub fn to_host(self, at: RefInstant) -> HostInstant {
        HostInstant(at.0.saturating_add(self.nanos))
    }

    pub fn to_reference(self, at: HostInstant) -> RefInstant {
        RefInstant(at.0.saturating_sub(self.nanos))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn exchange(sent: i64, offset: i64, out: i64, back: i64) -> Exchange {
        let there = sent + out + offset;
        Exchange { sent, arrived: there, left: there + 5, received: sent + out + 5 + back }
    }

    #[test]
    fn the_quickest_trip_each_way_decides() {
        let estimate =
            ClockOffset::estimate(&[exchange(0, 40_000, 10, 900), exchange(5000, 40_000, 700, 10)]);
        assert_eq!(estimate, Some(ClockOffset { nanos: 40_000, uncertainty_nanos: 10 }));
    }

    #[test]
    fn exchanges_before_a_clock_step_are_forgotten() {
        let estimate = ClockOffset::estimate(&[exchange(0, 0, 1, 1), exchange(5000, 90_000, 20, 20)]);
        assert_eq!(estimate, Some(ClockOffset { nanos: 90_000, uncertainty_nanos: 20 }));
    }

    #[test]
    fn an_old_measurement_narrows_a_slow_one_unless_the_clock_has_moved() {
        let old = ClockOffset { nanos: 40_000, uncertainty_nanos: 10 }.aged(Duration::from_secs(1));
        let fresh = |offset| ClockOffset::estimate(&[exchange(0, offset, 900_000, 700_000)]).unwrap();
        assert_eq!(
            fresh(40_000).intersect(old),
            Some(ClockOffset { nanos: 40_000, uncertainty_nanos: 15_010 })
        );
        assert_eq!(fresh(5_000_000).intersect(old), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn the_true_offset_is_within_the_stated_uncertainty(
            offset in -1_000_000..1_000_000_i64,
            trips in prop::collection::vec((0..3_000_000_i64, 0..3_000_000_i64), 1..16),
        ) {
            let exchanges: Vec<_> = trips.iter().map(|&(out, back)| exchange(1 << 60, offset, out, back)).collect();
            let estimate = ClockOffset::estimate(&exchanges).unwrap().or_trust_host();
            prop_assert!((estimate.nanos - offset).abs() <= estimate.uncertainty_nanos);
        }
    }
}
