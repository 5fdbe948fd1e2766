//! How much of a trace is held in memory, whatever a file or a server says. Real traces lie far below these.

use crate::Error;

/// Planes and lines, which are devices, threads and streams. A scan also counts each large constant.
pub(crate) const MAX_PARTS: usize = 200_000;

/// What is left of each limit while a file is mapped.
pub(crate) struct Allowances {
    pub planes: Allowance,
    pub lines: Allowance,
    /// Entries of the planes' metadata.
    pub names: Allowance,
    /// The bytes that a reader keeps of them, and of the planes' and lines' own names and stats.
    pub text: Allowance,
}

impl Default for Allowances {
    fn default() -> Self {
        Self {
            planes: Allowance(4096, "4,096 planes"),
            lines: Allowance(MAX_PARTS as u64, "200,000 lines"),
            names: Allowance(1_000_000, "1,000,000 names of events and stats"),
            text: Allowance(96 << 20, "96 MiB of names"),
        }
    }
}

/// What is left, and the whole in words.
pub(crate) struct Allowance(u64, &'static str);

impl Allowance {
    pub fn take(&mut self, amount: u64) -> Result<(), Error> {
        self.0 = self.0.checked_sub(amount).ok_or(Error::TooLarge(self.1))?;
        Ok(())
    }
}
