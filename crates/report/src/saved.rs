//! Reads what `report --json` printed. The file may be anything, so its size and its figures are checked.

use std::io::{self, Read};

use serde::Deserialize;

use crate::profile::ScopeCost;
use crate::{Report, StacksReport};

/// Room for a report of over 20,000 hosts.
const MAX_MIB: u64 = 16;
const MAX_STEPS: usize = 100_000;
const MAX_OPS: usize = 2 * ScopeCost::MOST;
/// A nanosecond and a week, in milliseconds.
const TIMES_MS: std::ops::RangeInclusive<f64> = 1e-6..=7.0 * 24.0 * 3600e3;

#[derive(Debug, thiserror::Error)]
pub enum NotAReport {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("it is over the limit of {MAX_MIB} MiB")]
    TooLarge,
    #[error("it is a report of stacks, which have no steps to compare")]
    Stacks,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("it has format {0}, not {format}", format = Report::FORMAT)]
    Format(u32),
    #[error("`{0}` is over the limit of {1} entries")]
    TooMany(&'static str, usize),
    #[error("`{0}` holds a time of {1:e} ms, and a time is 0 or from 1 ns to a week")]
    Time(&'static str, f64),
}

impl Report {
    pub fn read(file: impl Read) -> Result<Self, NotAReport> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let mut bytes = Vec::new();
        if file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes)? as u64 > MAX_MIB << 20 {
            return Err(NotAReport::TooLarge);
        }
        let json = as_utf8(bytes);
        if StacksReport::is_json(&json) {
            return Err(NotAReport::Stacks);
        }
        match serde_json::from_slice::<Versioned>(&json)?.format {
            Self::FORMAT => serde_json::from_slice::<Self>(&json)?.checked(),
            other => Err(NotAReport::Format(other)),
        }
    }

    fn checked(self) -> Result<Self, NotAReport> {
        let lists = [
            ("step_periods_ms", self.step_periods_ms.len(), MAX_STEPS),
            ("interrupted_steps", self.interrupted_steps.len(), MAX_STEPS),
            ("top_ops", self.top_ops.len(), MAX_OPS),
            ("step_costs", self.step_costs.len(), MAX_OPS),
            ("scopes", self.scopes.len(), MAX_OPS),
        ];
        if let Some((list, _, most)) = lists.into_iter().find(|(_, length, most)| length > most) {
            return Err(NotAReport::TooMany(list, most));
        }
        let check = |field, times: &mut dyn Iterator<Item = f64>| {
            times
                .filter(|ms| *ms != 0.0)
                .find(|ms| !TIMES_MS.contains(ms))
                .map_or(Ok(()), |ms| Err(NotAReport::Time(field, ms)))
        };
        check("step_periods_ms", &mut self.step_periods_ms.iter().copied())?;
        check("step_time_ms", &mut self.step_time_ms.into_iter())?;
        check("hosts", &mut self.hosts.iter().filter_map(|host| host.parts_ms()).flatten())?;
        let costs = self.step_costs.iter().flat_map(|cost| [Some(cost.ms_per_step), cost.idle_ms_per_step]);
        check("step_costs", &mut costs.flatten())?;
        check("scopes", &mut self.scopes.iter().map(|cost| cost.ms_per_step))?;
        Ok(self)
    }
}

/// Editors and PowerShell's `>` begin a file with a byte order mark.
fn as_utf8(bytes: Vec<u8>) -> Vec<u8> {
    match &bytes[..] {
        [0xef, 0xbb, 0xbf, text @ ..] => text.into(),
        [0xff, 0xfe, text @ ..] => {
            let units: Vec<_> = text.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
            String::from_utf16_lossy(&units).into()
        }
        _ => bytes,
    }
}
