//! A job's step time over the last week, in bounded space: the older the samples, the fewer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RefInstant;
use crate::time::nanos;

/// Up to each age in seconds, one sample is kept for every so many seconds: about 900 in all.
const SPACING: [(u64, u64); 4] = [(600, 2), (2 * 3600, 30), (24 * 3600, 300), (7 * 24 * 3600, 3600)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    pub time: RefInstant,
    pub step: i64,
    pub step_time: Duration,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(Vec<Sample>);

impl History {
    /// A job that does not step leaves a gap.
    pub fn add(&mut self, sample: Sample) {
        let now = sample.time;
        let bucket = |sample: &Sample| {
            let (_, spacing) = SPACING.iter().find(|(age, _)| now.since(sample.time).as_secs() < *age)?;
            Some((spacing, sample.time.0 / nanos(Duration::from_secs(*spacing))))
        };
        if self.0.last().is_none_or(|last| last.step != sample.step && bucket(last) != bucket(&sample)) {
            self.0.push(sample);
            // A sample from the future is one from before the clock was set back.
            self.0.retain(|sample| sample.time <= now && bucket(sample).is_some());
            self.0.dedup_by_key(|sample| bucket(sample));
        }
    }

    pub fn since(&self, since: RefInstant) -> Vec<Sample> {
        self.0.iter().filter(|sample| sample.time >= since).copied().collect()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
