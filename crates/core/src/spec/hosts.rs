//! Which of a job's targets to record, and how many must succeed.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::Setting;
use crate::ApiError;
use crate::capture::ExpectedTarget;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum HostChoice {
    #[default]
    All,
    First,
    FirstPerSlice,
    /// So many targets, evenly spread over the ranks; the same ones every time, so that captures compare.
    Sample(u32),
    /// Sorted, and none overlaps another.
    Ranks(Vec<RangeInclusive<u32>>),
}

impl HostChoice {
    /// Among an assignment's tracer settings: how many worker hosts a Pathways client should trace. Absent for all.
    pub const PATHWAYS_SETTING: &str = "max_num_hosts";

    /// A Pathways job's only target is its client, which takes a number of workers and no other choice.
    pub fn for_pathways(&self) -> Option<(String, Setting)> {
        let hosts = match self {
            Self::All => return None,
            Self::First => Setting::Int(1),
            Self::Sample(count) => Setting::Int((*count).into()),
            other => Setting::Text(other.to_string()),
        };
        Some((Self::PATHWAYS_SETTING.into(), hosts))
    }

    /// Chooses among `targets`, which are sorted by rank.
    pub fn apply(&self, mut targets: Vec<ExpectedTarget>) -> Result<Vec<ExpectedTarget>, ApiError> {
        match self {
            Self::All => {}
            Self::First => targets.truncate(1),
            Self::FirstPerSlice => {
                let mut seen = HashSet::new();
                targets.retain(|target| seen.insert(target.slice));
            }
            Self::Sample(count) => {
                let total = targets.len();
                let count = total.min(*count as usize);
                targets = (0..count).map(|n| targets[n * total / count].clone()).collect();
            }
            Self::Ranks(ranges) => {
                let last = targets.last().map_or(0, |target| target.rank);
                if let Some(beyond) = ranges.iter().map(|range| *range.end()).find(|rank| *rank > last) {
                    return Err(ApiError::invalid(format!(
                        "the job has no rank {beyond}; choose from 0 to {last}"
                    )));
                }
                let holding = |rank| ranges.get(ranges.partition_point(|range| *range.end() < rank));
                targets
                    .retain(|target| holding(target.rank).is_some_and(|range| range.contains(&target.rank)));
            }
        }
        Ok(targets)
    }
}

impl FromStr for HostChoice {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let plain = text.trim().to_ascii_lowercase().replace('_', "-");
        let choice = match (plain.as_str(), plain.strip_prefix("sample:")) {
            ("all", _) => Some(Self::All),
            ("first", _) => Some(Self::First),
            ("first-per-slice", _) => Some(Self::FirstPerSlice),
            (_, Some(count)) => count.trim().parse().ok().filter(|count| *count > 0).map(Self::Sample),
            (list, None) => parse_ranks(list).map(Self::Ranks),
        };
        choice.ok_or_else(|| {
            ApiError::invalid(format!(
                "{text:?} is not a choice of hosts; use all, first, first-per-slice, sample:N, or ranks such as 0,4-7"
            ))
        })
    }
}

fn parse_ranks(list: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<RangeInclusive<u32>>> =
        list.split(',').filter(|item| !item.trim().is_empty()).map(range).collect();
    let mut ranges = ranges.filter(|ranges| !ranges.is_empty())?;
    ranges.sort_unstable_by_key(|range| *range.start());
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start() <= kept.end();
        if overlaps {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        overlaps
    });
    Some(ranges)
}

impl fmt::Display for HostChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::First => f.write_str("first"),
            Self::FirstPerSlice => f.write_str("first-per-slice"),
            Self::Sample(count) => write!(f, "sample:{count}"),
            Self::Ranks(ranges) => {
                let text = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
                    (first, last) if first == last => first.to_string(),
                    (first, last) => format!("{first}-{last}"),
                };
                f.write_str(&ranges.iter().map(text).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinHosts {
    Count(u32),
    Percent(f64),
}

impl MinHosts {
    pub fn of(self, expected: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => ((expected as f64 * percent / 100.0).ceil() as usize).max(1),
        }
    }
}

impl FromStr for MinHosts {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(percent) => {
                percent.trim().parse().ok().filter(|p| *p > 0.0 && *p <= 100.0).map(Self::Percent)
            }
            None => text.trim().parse().ok().filter(|count| *count > 0).map(Self::Count),
        };
        parsed.ok_or_else(|| {
            ApiError::invalid(format!(
                "{text:?} is not a least number of hosts; give a count from 1, or a share up to 100%"
            ))
        })
    }
}

impl fmt::Display for MinHosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}
