//! Logs, on stderr.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use sliceprof_core::printable;
use tracing::Level;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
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
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines
                .fmt_fields(PrintableFields)
                .with_ansi(io::stderr().is_terminal())
                .with_writer(io::stderr)
                .boxed(),
            Format::Json => lines.json().flatten_event(true).with_writer(|| PrintableLines).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}

/// Escapes an event's message and fields, and leaves the colours around them.
struct PrintableFields;

impl<'writer> FormatFields<'writer> for PrintableFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'writer>, fields: R) -> fmt::Result {
        let mut text = String::new();
        DefaultFields::new().format_fields(Writer::new(&mut text), fields)?;
        writer.write_str(&printable(&text))
    }
}

/// Stderr, for lines of JSON. The subscriber writes each line whole.
struct PrintableLines;

impl Write for PrintableLines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let shown = format!("{}\n", printable(String::from_utf8_lossy(line).trim_end()));
        io::stderr().write_all(shown.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
