//! When `capture` records, and how often: the modes of PyTorch/XLA's `capture_profile.py`.

use std::io::Write;
use std::time::Duration;

use sliceprof_core::ApiError;
use sliceprof_core::time::human;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Stdin};
use tokio::time::sleep;

use crate::exit::Exit;
use crate::flags::parse_seconds;
use crate::interrupts::Interrupts;
use crate::terminal;

const MAX_ANSWER: u64 = 4096;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Series")]
pub struct SeriesFlags {
    /// Seconds to wait before the first capture
    #[arg(long, value_parser = parse_seconds, allow_negative_numbers = true, value_name = "SECS")]
    start_time: Option<Duration>,
    /// Capture when Enter is pressed; q leaves
    #[arg(long, value_name = "MODE", conflicts_with = "automatic")]
    interactive: Option<Interactive>,
    /// Capture COUNT times, waiting GAP_SECS from the end of one to the start of the next
    #[arg(long, num_args = 2, allow_negative_numbers = true, value_names = ["COUNT", "GAP_SECS"], action = clap::ArgAction::Set)]
    automatic: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Interactive {
    Once,
    Loop,
}

pub struct Series {
    delay: Duration,
    count: u64,
    gap: Duration,
    asks: bool,
}

impl SeriesFlags {
    pub fn checked(&self) -> Result<Series, ApiError> {
        let (count, gap) = match &self.automatic[..] {
            [count, gap] => count
                .parse()
                .ok()
                .filter(|count| *count > 0)
                .zip(parse_seconds(gap).ok())
                .ok_or_else(|| {
                    ApiError::invalid(format!(
                        "--automatic {count} {gap} is not a count from 1 and a gap in seconds, as in 10 60"
                    ))
                })?,
            _ => (if self.interactive == Some(Interactive::Loop) { u64::MAX } else { 1 }, Duration::ZERO),
        };
        Ok(Series {
            delay: self.start_time.unwrap_or_default(),
            count,
            gap,
            asks: self.interactive.is_some(),
        })
    }
}

impl Series {
    /// Goes on after a bad capture, and gives the worst result. Only a first request that is refused ends it.
    pub async fn run(
        &self,
        interrupts: &Interrupts,
        capture: impl AsyncFn() -> anyhow::Result<Exit>,
    ) -> anyhow::Result<Exit> {
        let (mut worst, mut answers) = (Exit::Success, BufReader::new(tokio::io::stdin()));
        for number in 0..self.count {
            let wait = if number == 0 { self.delay } else { self.gap };
            let turn = async {
                if !wait.is_zero() {
                    terminal::note(&format!(
                        "the {} capture starts in {}",
                        if number == 0 { "first" } else { "next" },
                        human(wait)
                    ));
                    sleep(wait).await;
                }
                !self.asks || confirmed(&mut answers).await
            };
            if interrupts.unless(1, turn).await != Some(true) {
                break;
            }
            worst = worst.max(match capture().await.unwrap_or_else(|error| Exit::after(&error)) {
                Exit::Refused if number == 0 => return Ok(Exit::Refused),
                // 2 promises that no profiler was touched.
                Exit::Refused => Exit::Failed,
                exit => exit,
            });
        }
        Ok(if interrupts.any() { Exit::Interrupted } else { worst })
    }
}

async fn confirmed(answers: &mut BufReader<Stdin>) -> bool {
    loop {
        let _ = write!(std::io::stderr(), "Press Enter to capture, or q to quit: ");
        let mut line = Vec::new();
        if !matches!(answers.take(MAX_ANSWER).read_until(b'\n', &mut line).await, Ok(1..)) {
            terminal::note("");
            return false;
        }
        match String::from_utf8_lossy(&line).trim().to_lowercase().as_str() {
            "" => return true,
            "q" | "quit" => return false,
            other => terminal::note(&format!("{other:?} is neither Enter nor q")),
        }
    }
}
