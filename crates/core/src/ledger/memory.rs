//! Memory that keeps growing.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tuning::{MEMORY_HORIZON, MEMORY_SPANS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum MemoryKind {
    Host,
    Device,
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub used: u64,
    pub free: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leak {
    pub kind: MemoryKind,
    pub bytes_per_minute: u64,
    pub time_left: Duration,
}

#[derive(Clone, Debug, Default)]
pub(super) struct MemoryTrend {
    /// When each span began, and its lowest use: buffers that come and go do not move that.
    floors: VecDeque<(Duration, u64)>,
    free: u64,
}

impl MemoryTrend {
    pub fn add(&mut self, at: Duration, Memory { used, free }: Memory) {
        let (count, span) = MEMORY_SPANS;
        match self.floors.back_mut() {
            Some((began, floor)) if at.saturating_sub(*began) < span => *floor = used.min(*floor),
            _ => self.floors.push_back((at, used)),
        }
        self.floors.drain(..self.floors.len().saturating_sub(count));
        self.free = free;
    }

    pub fn leak(&self, kind: MemoryKind) -> Option<Leak> {
        let pairs = self.floors.iter().zip(self.floors.iter().skip(1));
        let rates = Vec::from_iter(pairs.map(|((then, before), (now, after))| {
            after.saturating_sub(*before) as f64 / now.saturating_sub(*then).as_secs_f64()
        }));
        let rate = rates.iter().sum::<f64>() / rates.len() as f64;
        // A buffer that fills, or one large allocation, does not keep its rate up.
        let is_steady = self.floors.len() == MEMORY_SPANS.0 && rates.iter().all(|one| *one > rate / 2.0);
        let time_left = Duration::try_from_secs_f64(self.free as f64 / rate).ok()?;
        let leak = Leak { kind, bytes_per_minute: (rate * 60.0) as u64, time_left };
        (is_steady && time_left < MEMORY_HORIZON).then_some(leak)
    }
}
