//! Logs, on stderr.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// error, warn, info or debug [default: info for coordinator and agent, otherwise error]
    #[arg(
        long,
        global = true,
        env = "SLICEPROF_LOG_LEVEL",
        value_name = "LEVEL",
        display_order = 900,
        hide_short_help = true
    )]
    log_level: Option<Level>,
    /// How log lines are written
    #[arg(
        long,
        global = true,
        env = "SLICEPROF_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        display_order = 901,
        hide_short_help = true
    )]
    log_format: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn install(&self, is_service: bool) {
        let level = self.log_level.unwrap_or(if is_service { Level::INFO } else { Level::ERROR });
        // Libraries stay at warnings: below that they print requests, and requests carry credentials.
        let filter = Targets::new()
            .with_default(level.min(Level::WARN))
            .with_target("sliceprof", level)
            .with_target("audit", if is_service { LevelFilter::INFO } else { LevelFilter::OFF });
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}
