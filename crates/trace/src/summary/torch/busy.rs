//! When a device was busy, in bounded memory.

use crate::summary::track::Running;

const MAX_STRETCHES: usize = 1 << 15;

#[derive(Default)]
pub(super) struct Busy {
    stretches: Vec<(i64, i64)>,
    /// Gaps up to this count as busy. It doubles whenever room runs out.
    ignored_gap_ns: i64,
}

impl Busy {
    pub fn add(&mut self, start_ns: i64, end_ns: i64) {
        match self.stretches.last_mut() {
            Some((from, until))
                if (*from..=until.saturating_add(self.ignored_gap_ns)).contains(&start_ns) =>
            {
                *until = end_ns.max(*until);
            }
            _ => self.stretches.push((start_ns, end_ns)),
        }
        if self.stretches.len() >= MAX_STRETCHES {
            self.stretches.sort_unstable();
            while self.stretches.len() > MAX_STRETCHES / 2 {
                self.ignored_gap_ns = self.ignored_gap_ns.saturating_mul(2).max(1000);
                self.stretches.dedup_by(|next, kept| {
                    let joins = next.0 <= kept.1.saturating_add(self.ignored_gap_ns);
                    kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
                    joins
                });
            }
        }
    }

    pub fn running(self) -> Running {
        Running::of(self.stretches.into_iter())
    }
}
