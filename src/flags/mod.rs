//! Groups of flags that several commands share, each turned into a plain value at the edge.

pub mod addresses;
pub mod backends;
pub mod connection;
mod host_list;
pub mod injob;
pub mod kubernetes;
pub mod spec;
pub mod target;
pub mod tpu_vm;

use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum BadNumber {
    #[error("give seconds, from 0 to a year, as in 1.5")]
    Seconds,
    #[error("give a size such as 512MiB or 8GiB")]
    Size,
}

/// A shell leaves the `~` of `--logdir=~/logs` and of `@~/hosts` as it is.
pub fn expand_home(text: &str) -> String {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest).to_string_lossy().into(),
        None => text.into(),
    }
}

/// Seconds with a fraction, as the tools that we replace take them.
pub fn parse_seconds(text: &str) -> Result<Duration, BadNumber> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|wait| wait.as_secs() < 365 * 86_400).ok_or(BadNumber::Seconds)
}

/// `512MiB`, `8G` or a number of bytes. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, BadNumber> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| unit.trim_end_matches('b').trim_end_matches('i') == *prefix);
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.zip(power).map(|(number, power)| (number * 1024_f64.powi(power as i32)) as u64);
    bytes.ok_or(BadNumber::Size)
}
